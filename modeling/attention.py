"""Causal attention with sliding windows and sinks, in memory that grows with the length and not with its square.

`transformers` gives a window a mask of length × length, and computes gpt-oss's sinks from every score at once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SINK_DIMENSIONS = 8  # one is needed, and the fused kernels want a multiple of eight


class Layer(NamedTuple):
    """What one layer asks of its attention."""

    number: int
    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    sinks: Tensor | None = None  # [heads], a score that joins each softmax and has no value


# (layer, query, key, value) -> output.
# The inputs are [batch, heads, tokens, dim], and the output is [batch, tokens, heads, dim].
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


def causal_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within each row. The inputs and the output are [rows, heads, tokens, dim]."""
    tokens, window = query.shape[2], layer.window
    if window is None or tokens <= window:
        return _attend(layer, query, key, value)
    first = _attend(layer, query[:, :, :window], key[:, :, :window], value[:, :, :window])

    # Cut the rows into blocks of one window. Each block after the first sees only itself and the block before it.
    def blocks(tensor: Tensor) -> Tensor:  # [rows, blocks, heads, window, dim]
        return F.pad(tensor, (0, 0, 0, -tokens % window)).unflatten(2, (-1, window)).transpose(1, 2)

    def pairs(tensor: Tensor) -> Tensor:  # [rows × later blocks, heads, 2 × window, dim]
        return torch.cat([tensor[:, :-1], tensor[:, 1:]], dim=3).flatten(0, 1)

    visible = torch.ones(window, 2 * window, dtype=torch.bool, device=query.device).triu(1).tril(window)
    later = _attend(layer, blocks(query)[:, 1:].flatten(0, 1), pairs(blocks(key)), pairs(blocks(value)), visible)
    later = later.unflatten(0, (len(query), -1)).transpose(1, 2).flatten(2, 3)
    return torch.cat([first, later[:, :, : tokens - window]], dim=2)


def _attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """Call the fused kernel, causally unless a [queries, keys] mask is given."""

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=layer.scale, enable_gqa=grouped
        )

    if layer.sinks is None:
        return kernel(query, key, value, visible)

    # The sink becomes a first key with a value of zero. Its score comes from a new dimension, in which that key is 1,
    # the other keys are 0, and every query holds its head's sink.
    width = value.shape[3]
    sinks = F.pad((layer.sinks / layer.scale).to(query.dtype)[:, None, None], (_SINK_DIMENSIONS - 1, 0))
    query = torch.cat([query, sinks.expand(*query.shape[:3], -1)], dim=3)
    key, value = (F.pad(tensor, (0, _SINK_DIMENSIONS, 1, 0)) for tensor in (key, value))
    key[:, :, 0, -1] = 1
    if visible is not None:
        return kernel(query, key, value, F.pad(visible, (1, 0), value=True))[..., :width]
    return kernel(F.pad(query, (0, 0, 1, 0)), key, value, None)[:, :, 1:, :width]  # a spare query keeps it square


def attend_one_token(layer: Layer, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend from each row's one new token. `query` is [rows, key heads, query heads of each, dim].

    `mask` is added to the scores.
    """
    if layer.sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale)
    scores = (query @ keys.transpose(2, 3)).float() * layer.scale + mask
    sinks = layer.sinks.float().view(*query.shape[1:3], 1).expand(len(query), -1, -1, -1)
    weights = torch.cat([scores, sinks], dim=3).softmax(3)[..., :-1]
    return weights.to(values.dtype) @ values


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, with no copy where there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
