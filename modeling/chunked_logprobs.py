"""Log-probabilities and entropy from hidden states, in chunks, so memory does not grow with length × vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.resources import HEAD_CHUNK, HEAD_KEPT
from .onednn import linear, weight_gradient

_ALIGNED = 64  # matmul kernels are slower on ragged widths


def _slices(states: Tensor, weight: Tensor) -> list[slice]:
    """Split the vocabulary into chunks. Unlike chunks of tokens, they read each weight only once."""
    width = max(HEAD_CHUNK[states.device.type] // max(len(states), 1) // _ALIGNED, 1) * _ALIGNED
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _logits(states: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = linear(states, weight).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _columns(targets: Tensor, part: slice, width: int) -> tuple[Tensor, Tensor]:
    """Return each target's column in this part of the vocabulary, and whether it lies in that part at all."""
    columns = targets[:, None] - part.start
    clamped = columns.clamp(0, width - 1)
    return clamped, clamped == columns


class _TokenScores(torch.autograd.Function):
    """Computes each target's log-probability, and its entropy if asked.

    It keeps at most `most_kept` logits, and the backward pass computes the others again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        dtype: torch.dtype,
        with_entropy: bool,
        most_kept: int,
    ) -> tuple[Tensor, ...]:
        # Over the parts so far, with z the logits less their `peak`: `total` is Σ exp z, and `moment` Σ z exp z.
        cast = states.to(dtype)
        chosen, total, moment = states.new_zeros(3, len(states), 1, dtype=torch.float32)
        peak, buffer = None, chosen.new_empty(0)
        ctx.kept = {}  # by the start of their part: logits less a peak, and that peak
        for part in _slices(states, weight):
            logits = _logits(cast, weight[part].to(dtype), temperature)
            columns, inside = _columns(targets, part, logits.shape[1])
            chosen = torch.where(inside, logits.gather(1, columns), chosen)
            highest = logits.amax(1, keepdim=True)
            if peak is not None:
                highest = highest.maximum(peak)
                drop = peak - highest
                moment = (moment + drop * total) * drop.exp()
                total = total * drop.exp()
            peak = highest
            logits.sub_(peak)
            is_kept = len(states) * (part.start + logits.shape[1]) <= most_kept
            if is_kept:
                ctx.kept[part.start] = logits, peak
            # One buffer serves every part, as malloc would not use the holes between kept logits again.
            masses = torch.exp(logits, out=buffer.resize_(logits.shape)) if with_entropy or is_kept else logits.exp_()
            total = total + masses.sum(1, keepdim=True)
            if with_entropy:
                moment = moment + masses.mul_(logits).sum(1, keepdim=True)
        assert peak is not None
        entropy = total.log() - moment / total
        ctx.save_for_backward(states, weight, targets, peak + total.log(), entropy)
        ctx.temperature, ctx.dtype = temperature, dtype
        logprobs = (chosen - peak - total.log())[:, 0]
        return (logprobs, entropy[:, 0].clone()) if with_entropy else (logprobs,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, targets, normaliser, entropy = ctx.saved_tensors
        logprob_grad, *entropy_grads = (grad[:, None] / ctx.temperature for grad in grads)
        cast = states.to(ctx.dtype)
        entropy_matters = any(grad.any() for grad in entropy_grads)
        states_grad = torch.zeros_like(states, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for part in _slices(states, weight):
            own = weight[part].to(ctx.dtype)
            logits, peak = ctx.kept.pop(part.start, None) or (_logits(cast, own, ctx.temperature), 0)
            logprobs = logits.sub_(normaliser - peak)
            # d logp / dz = onehot − p, and dH / dz = −p (log p + H).
            factor = logprob_grad + entropy_grads[0] * (logprobs + entropy) if entropy_matters else logprob_grad
            columns, inside = _columns(targets, part, len(own))
            logits_grad = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, logprob_grad * inside).to(ctx.dtype)
            states_grad += linear(logits_grad, own.T)
            if weight_grad is not None:
                weight_grad[part] = weight_gradient(logits_grad, cast)
        return states_grad.to(states.dtype), weight_grad, None, None, None, None, None


class TokenHead(nn.Module):
    """Scores tokens with the model's output weight.

    It is a module so that ZeRO-3 gathers that weight for the forward and the backward pass.
    """

    def __init__(self, weight: nn.Parameter, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.dtype = weight, dtype

    def forward(self, states: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Any:
        most_kept = HEAD_KEPT[states.device.type] if torch.is_grad_enabled() else 0
        return _TokenScores.apply(states, self.weight, targets, temperature, self.dtype, with_entropy, most_kept)
