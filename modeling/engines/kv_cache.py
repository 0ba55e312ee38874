"""Keys and values, allocated once and written in place. Live sequences fill the first slots with no gap.

A layer with a sliding window keeps only that many tokens, each new one in the place of the oldest.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..attention import Attend, Layer, attend_one_token, joined
from ..packing import Packed
from .base import Request

_WORTH_A_CALL = 100_000  # key elements that a CPU reads in the time that one more attention call costs

Span = tuple[slice, Tensor, Tensor, Tensor]  # some slots, with their keys, values and mask


def spans_of(lengths: list[int], key_width: int) -> list[tuple[slice, int]]:
    """Split the slots into runs that attend separately, each with its longest length.

    Older sequences tend to lie first, so the lengths tend to fall.
    """
    longest_from = list(accumulate(reversed(lengths), max))[::-1]
    starts = [0]
    for slot, longest in enumerate(longest_from):
        if (longest_from[starts[-1]] - longest) * (len(lengths) - slot) * key_width > _WORTH_A_CALL:
            starts.append(slot)
    return [(slice(start, end), longest_from[start]) for start, end in pairwise([*starts, len(lengths)])]


def grouped_queries(query: Tensor, key: Tensor) -> Tensor:
    """Let the query heads that share a key head pose as several queries, so that its keys are read only once."""
    return query.reshape(len(query), key.shape[1], -1, query.shape[3])


def _columns(layer: Layer, positions: Tensor) -> Tensor:
    return positions % layer.window if layer.window else positions


class KVCache:
    """Room for `slots` sequences of `capacity` tokens each."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, each [slots, heads, capacity, dim]
        self._windows: dict[int, int | None] = {}

    @staticmethod
    def tokens_in_slot(request: Request) -> int:
        """Count the most tokens of a request that its slot has to hold."""
        return request.most_tokens

    def _of(self, layer: Layer, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer.number not in self._layers:
            self._windows[layer.number] = layer.window
            self._allocate(layer.number, key, value)
        return self._layers[layer.number]

    def _allocate(self, number: int, key: Tensor, value: Tensor) -> None:
        tokens = min(self.capacity, self._windows[number] or self.capacity)
        keys, values = (like.new_zeros(self.slots, like.shape[1], tokens, like.shape[3]) for like in (key, value))
        self._layers[number] = keys, values

    def prefill(self, packed: Packed, first_slot: int) -> Attend:
        """Return an attention over `packed` that also stores its rows in the slots from `first_slot` on."""
        return self._storing(packed, packed.places, first_slot)

    def _storing(self, packed: Packed, rows: list[Tensor], first_slot: int) -> Attend:
        """Return an attention over `packed` that stores the tokens at each row's places from the start of a slot."""
        device = packed.ids.device
        sources = torch.cat(rows).to(device)
        slots = torch.cat([torch.full_like(places, first_slot + row) for row, places in enumerate(rows)]).to(device)
        positions = torch.cat([torch.arange(len(places)) for places in rows]).to(device)
        from_the_end = torch.cat([torch.arange(len(places), 0, -1) for places in rows]).to(device)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            kept = from_the_end <= layer.window if layer.window else slice(None)
            columns = _columns(layer, positions[kept])
            for stored, new in zip(self._of(layer, key, value), (key, value), strict=True):
                stored[slots[kept], :, columns] = new[0].transpose(0, 1)[sources[kept]]
            return packed.attend(layer, query, key, value)

        return attend

    def decode(self, positions: Tensor, longest: int, dtype: torch.dtype) -> Attend:
        """Return the attention for one new token per live slot, at `positions`, which are all below `longest`."""
        store = self._appending(positions, longest, dtype)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            grouped = grouped_queries(query, key)
            outputs = [attend_one_token(layer, grouped[rows], *seen) for rows, *seen in store(layer, key, value)]
            return joined(outputs).reshape(len(query), 1, query.shape[1], -1)

        return attend

    def _appending(
        self, positions: Tensor, longest: int, dtype: torch.dtype
    ) -> Callable[[Layer, Tensor, Tensor], list[Span]]:
        """Return a function that stores a layer's new keys and values at `positions`, and lists what the slots see."""
        live = len(positions)
        slots = torch.arange(live, device=positions.device)
        unseen = torch.arange(longest, device=positions.device) > positions[:, None]
        mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[:, None, None]
        spans = [(slice(live), longest)]
        if positions.device.type == "cpu":  # there a masked key costs as much as any, and a new sequence has few
            some_keys = next(iter(self._layers.values()))[0]
            spans = spans_of((positions + 1).tolist(), some_keys.shape[1] * some_keys.shape[3])

        def store(layer: Layer, key: Tensor, value: Tensor) -> list[Span]:
            keys, values = self._of(layer, key, value)
            columns = _columns(layer, positions)
            keys[slots, :, columns] = key[:, :, 0]
            values[slots, :, columns] = value[:, :, 0]
            seen = mask[..., : keys.shape[2]]
            return [(rows, keys[rows, :, :end], values[rows, :, :end], seen[rows, ..., :end]) for rows, end in spans]

        return store

    def reshape(self, slots: int, capacity: int) -> None:
        """Change the shape, keeping what fits. It goes layer by layer, so that the memory is not needed twice."""
        kept = (slice(min(slots, self.slots)), slice(None), slice(min(capacity, self.capacity)))
        self.slots, self.capacity = slots, capacity
        for number in list(self._layers):
            before = self._layers.pop(number)
            self._allocate(number, *before)
            for stored, old in zip(self._layers[number], before, strict=True):
                stored[kept] = old[kept]

    def compact(self, sources: list[int], targets: list[int], lengths: list[int], live: int) -> None:
        """Move sequences of these lengths to other slots, after which only the first `live` slots are in use."""
        if not sources:
            return
        length = max(lengths)
        for pair in self._layers.values():
            for stored in pair:
                stored[targets, :, :length] = stored[sources, :, :length]
