"""Keys and values, allocated once and written in place. Live sequences fill the first slots with no gap."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..packing import Attend, Packed


class KVCache:
    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, each [slots, heads, capacity, dim]

    def _of(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            keys, values = (
                new.new_zeros(self.slots, new.shape[1], self.capacity, new.shape[3]) for new in (key, value)
            )
            self._layers[layer] = keys, values
        return self._layers[layer]

    def prefill(self, packed: Packed, first_slot: int) -> Attend:
        """Attention over `packed` that also stores its rows in the slots from `first_slot` on."""
        device = packed.ids.device
        sources = torch.cat(packed.places).to(device)
        slots = torch.cat([torch.full_like(places, first_slot + row) for row, places in enumerate(packed.places)])
        slots, positions = slots.to(device), packed.positions[0, sources]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            for stored, new in zip(self._of(layer, key, value), (key, value), strict=True):
                stored[slots, :, positions] = new[0].transpose(0, 1)[sources]
            return packed.attend(layer, query, key, value, scale)

        return attend

    def decode(self, positions: Tensor, longest: int, dtype: torch.dtype) -> Attend:
        """Attention for one new token per live slot, at `positions`, which are all below `longest`."""
        live = len(positions)
        slots = torch.arange(live, device=positions.device)
        unseen = torch.arange(longest, device=positions.device) > positions[:, None]
        mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[:, None, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = self._of(layer, key, value)
            keys[slots, :, positions] = key[:, :, 0]
            values[slots, :, positions] = value[:, :, 0]
            # Query heads that share a key head pose as several queries, so that its keys are read only once.
            grouped = query.reshape(live, key.shape[1], -1, query.shape[3])
            output = F.scaled_dot_product_attention(
                grouped, keys[:live, :, :longest], values[:live, :, :longest], attn_mask=mask, scale=scale
            )
            return output.reshape(live, 1, query.shape[1], -1)

        return attend

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        for pair in self._layers.values():
            for stored in pair:
                stored[targets, :, :length] = stored[sources, :, :length]
