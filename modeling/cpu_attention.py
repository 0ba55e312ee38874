"""Attention on a CPU in two parts, over a shared prompt and over a row's own tokens, so that no row repeats the prompt.

A softmax over two sets of keys is a weighted mean of the two softmaxes. The weights come from each one's log-sum-exp,
which only torch's CPU kernel returns, and not `scaled_dot_product_attention`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import Layer

_forward: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Partial(NamedTuple):
    """Attention over some of the keys."""

    output: Tensor  # [..., queries, dim]
    logsumexp: Tensor  # [..., queries]

    def merged_with(self, other: "Partial") -> "Partial":
        """Return the attention over both sets of keys."""
        others_share = (other.logsumexp - self.logsumexp).sigmoid()[..., None].to(self.output.dtype)
        return Partial(self.output.lerp(other.output, others_share), self.logsumexp.logaddexp(other.logsumexp))


class Block(NamedTuple):
    """A run of queries that attends to a run of keys: causally to itself, or else to all of an earlier run."""

    queries: slice
    keys: slice

    @property
    def is_causal(self) -> bool:
        return self.queries == self.keys


def can_attend_in_parts(layer: Layer, query: Tensor, value: Tensor) -> bool:
    return query.is_cpu and layer.window is None and layer.sinks is None and query.shape[3] == value.shape[3]


def attend_partly(query: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None = None) -> Partial:
    """Attend with no gradient. The inputs are [batch, heads, tokens, dim], and `mask` is added to the scores."""
    return Partial(*_forward(query, keys, values, attn_mask=mask, scale=scale))


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: list[Block]) -> Tensor:
    """Attend within a packed sequence. The inputs are [1, heads, tokens, dim] and the output [1, tokens, heads, dim].

    Every token lies in one causal block, and those blocks come first. Padding after the last one is left out.
    """
    return _BlockAttention.apply(query.to(value.dtype), key.to(value.dtype), value, scale, blocks)  # pyright: ignore[reportReturnType]


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """View [1, heads, tokens, dim] as [key heads, query heads of each, tokens, dim]."""
    return tensor[0].unflatten(0, (key_heads, -1))


def _for_kernel(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each query head a view of its key head. The kernel's threads then divide the former, which are more."""
    query = _by_key_head(query, key.shape[1])
    key, value = (tensor.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
    return query, key, value


class _BlockAttention(torch.autograd.Function):
    """Calls the kernel on views of the packed tensors, so that it pads nothing and saves no copy."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: list[Block]) -> Tensor:
        query, key, value = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key, value))
        q, k, v = _for_kernel(query, key, value)
        tokens = max(block.queries.stop for block in blocks)
        result = query.new_zeros(1, tokens, query.shape[1], query.shape[3])
        output = _by_key_head(result.transpose(1, 2), len(q))
        logsumexp = output.new_zeros(output.shape[:3], dtype=torch.float32)
        for block in blocks:
            rows, columns = (slice(None), slice(None), block.queries), (slice(None), slice(None), block.keys)
            part = Partial(*_forward(q[rows], k[columns], v[columns], is_causal=block.is_causal, scale=scale))
            if not block.is_causal:
                part = part.merged_with(Partial(output[rows], logsumexp[rows]))
            output[rows], logsumexp[rows] = part
        ctx.save_for_backward(query, key, value, result, logsumexp)
        ctx.scale, ctx.blocks = scale, blocks
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, logsumexp = ctx.saved_tensors
        q, k, v = _for_kernel(query, key, value)
        output, output_grad = (_by_key_head(each.transpose(1, 2), len(q)) for each in (result, grads[0]))
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
        for block in ctx.blocks:
            rows, columns = (slice(None), slice(None), block.queries), (slice(None), slice(None), block.keys)
            # Given the whole softmax's output and log-sum-exp, the kernel returns this block's share of its gradient.
            inputs = (q[rows], k[columns], v[columns], output[rows], logsumexp[rows])
            for_query, for_key, for_value = _backward(output_grad[rows], *inputs, 0.0, block.is_causal, scale=ctx.scale)
            _by_key_head(query_grad, len(q))[rows].add_(for_query)
            key_grad[0, :, block.keys].add_(for_key.sum(1))
            value_grad[0, :, block.keys].add_(for_value.sum(1))
        return query_grad, key_grad, value_grad, None, None
