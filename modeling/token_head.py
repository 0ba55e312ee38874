"""Log-probabilities and entropy from hidden states, in chunks, so memory does not grow with length × vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.resources import HEAD_CHUNK
from .matmul import linear, weight_gradient


def _log_softmax(states: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = linear(states.to(weight.dtype), weight).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def _chunks(states: Tensor, weight: Tensor) -> list[slice]:
    rows = max(HEAD_CHUNK[states.device.type] // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, len(states), rows)]


class _TokenScores(torch.autograd.Function):
    """Keeps no logits: the backward pass computes each chunk again."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, temperature: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (states.new_empty(len(states), dtype=torch.float32) for _ in range(2))
        cast = weight.to(dtype)
        for rows in _chunks(states, weight):
            every = _log_softmax(states[rows], cast, temperature)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -every.exp().mul_(every).sum(-1)
        ctx.save_for_backward(states, weight, targets, entropy)
        ctx.temperature, ctx.dtype = temperature, dtype
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, targets, entropy = ctx.saved_tensors
        logprob_grad, entropy_grad = (grad[:, None] / ctx.temperature for grad in grads)
        cast, entropy_matters = weight.to(ctx.dtype), bool(entropy_grad.any())
        states_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _chunks(states, weight):
            every = _log_softmax(states[rows], cast, ctx.temperature)
            # d logp / dz = onehot − p, and dH / dz = −p (log p + H).
            factor = logprob_grad[rows]
            if entropy_matters:
                factor = factor + entropy_grad[rows] * (every + entropy[rows, None])
            logits_grad = (
                every.exp_().mul_(-factor).scatter_add_(1, targets[rows, None], logprob_grad[rows]).to(ctx.dtype)
            )
            states_grad[rows] = linear(logits_grad, cast.T)
            if weight_grad is not None:
                weight_grad += weight_gradient(logits_grad, states[rows].to(ctx.dtype))
        return states_grad, weight_grad, None, None, None


class TokenHead(nn.Module):
    """Shares the model's output weight. It is a module so that ZeRO-3 gathers that weight around both passes."""

    def __init__(self, weight: nn.Parameter, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.dtype = weight, dtype

    def forward(self, states: Tensor, targets: Tensor, temperature: float) -> Any:
        return _TokenScores.apply(states, self.weight, targets, temperature, self.dtype)
