"""Lays sequences end to end, with no padding and each shared prompt once, and attends over that layout.

The model's own modules run unchanged. Only the attention function is ours, through `transformers`' interface.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

Ids = tuple[int, ...]
# (layer, query, key, value, scale) -> output.
# The inputs are [batch, heads, tokens, dim], and the output is [batch, tokens, heads, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]

ATTENTION = "longthink"
_WIDEST_FLASH_HEAD = 256


class _Unsupported(Exception):
    pass


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    if "attend" not in extra or any(extra.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")):
        raise _Unsupported
    return extra["attend"](module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(ATTENTION, _attention)


class Packed:
    """`rows` are (prompt, continuation) pairs. `places[i]` holds where row i's tokens lie in the packed sequence."""

    def __init__(self, rows: Sequence[tuple[Ids, Ids]], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []

        def append(tokens: Ids, first_position: int) -> Tensor:
            ids.extend(tokens)
            positions.extend(range(first_position, first_position + len(tokens)))
            return torch.arange(len(ids) - len(tokens), len(ids))

        prompts: dict[Ids, Tensor] = {}
        distinct: dict[tuple[Ids, Ids], Tensor] = {}
        for prompt, continuation in rows:
            if prompt not in prompts:
                prompts[prompt] = append(prompt, 0)
            if (prompt, continuation) not in distinct:
                distinct[prompt, continuation] = torch.cat([prompts[prompt], append(continuation, len(prompt))])
        self.places = [distinct[row] for row in rows]
        self.ids = torch.tensor([ids], device=device)
        self.positions = torch.tensor([positions], device=device)
        self._prompts, self._distinct = prompts, distinct

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if query.is_cuda:  # CUDA's memory-saving kernels want a key head for each query head
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        if query.is_cuda and value.dtype != torch.float32 and value.shape[3] == query.shape[3] <= _WIDEST_FLASH_HEAD:
            return self._attend_in_runs(query, key, value, scale)
        rectangles, source = self._rectangles
        outputs = []
        for rectangle in rectangles:
            q, k, v = (
                _at(packed, rectangle.flatten()).unflatten(0, rectangle.shape).transpose(1, 2)
                for packed in (query, key, value)
            )
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=not q.is_cuda)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, source)[None]

    @cached_property
    def _rectangles(self) -> tuple[list[Tensor], Tensor]:
        """Rows of like length side by side, and where each token ends up. Causality hides their padding."""
        rectangles, source, offset = [], torch.empty(self.ids.shape[1], dtype=torch.long), 0
        for similar in _by_length(list(self._distinct.values())):
            rectangles.append(torch.nn.utils.rnn.pad_sequence(similar, batch_first=True).to(self.ids.device))
            for places in similar:
                source[places] = torch.arange(offset, offset + len(places))
                offset += len(similar[0])
        return rectangles, source.to(self.ids.device)

    def _attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Flash attention aligns a run of queries with the end of its keys, so a shared prompt attends only once."""
        from torch.nn.attention.varlen import varlen_attn

        seen, bounds = self._runs
        queries = query[0, :, : self.ids.shape[1]].transpose(0, 1).to(value.dtype).contiguous()
        keys, values = _at(key, seen).to(value.dtype), _at(value, seen)
        output: Any = varlen_attn(queries, keys, values, *bounds, scale=scale, window_size=(-1, 0))
        return output[None]

    @cached_property
    def _runs(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """The places that each prompt and continuation sees, and the bounds of those runs of queries and keys."""
        runs = [(len(places), places) for places in self._prompts.values()]
        runs += [(len(continuation), places) for (_, continuation), places in self._distinct.items() if continuation]
        runs.sort(key=lambda run: int(run[1][-1]))
        queries, keys = [count for count, _ in runs], [len(places) for _, places in runs]
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=self.ids.device)
            for counts in (queries, keys)
        )
        seen = torch.cat([places for _, places in runs]).to(self.ids.device)
        return seen, (query_ends, key_ends, max(queries), max(keys))


def _at(packed: Tensor, places: Tensor) -> Tensor:
    """From [1, heads, tokens, dim] to [places, heads, dim]."""
    return packed.squeeze(0).transpose(0, 1).index_select(0, places)


def _by_length(rows: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    for row in sorted(rows, key=len, reverse=True):
        if not groups or len(row) + 16 < 0.8 * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(row)
    return groups


def hidden_states(model: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last layer's states, from a model on which `enable_packing` succeeded."""
    return model.base_model(input_ids=ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state


@torch.no_grad()
def enable_packing(model: Any) -> bool:
    """Switch to our attention, if that reproduces the model's own logits. Otherwise leave the model as it was.

    This rules out linear, recurrent and windowed layers, and heads that do more than one matmul.
    """
    config, head = model.config, model.get_output_embeddings()
    kinds = getattr(config, "layer_types", None)
    windowed = set(kinds) != {"full_attention"} if kinds else bool(getattr(config, "sliding_window", None))
    capped = getattr(config, "final_logit_softcapping", None)
    if (
        windowed
        or capped
        or not model.is_backend_compatible()
        or type(head) is not torch.nn.Linear
        or head.bias is not None
    ):
        return False

    rows = [((5, 9, 4), (7, 3, 8, 2)), ((5, 9, 4), (11, 6))]
    expected = model(input_ids=torch.tensor([rows[1][0] + rows[1][1]], device=model.device), use_cache=False).logits[0]
    original, config._attn_implementation = config._attn_implementation, ATTENTION
    packed = Packed(rows, model.device)
    try:
        logits = head(hidden_states(model, packed.ids, packed.positions, packed.attend)[0, packed.places[1]])
        tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
        if (logits - expected).float().norm() <= tolerance * expected.float().norm():
            return True
    except _Unsupported:
        pass
    config._attn_implementation = original
    return False
