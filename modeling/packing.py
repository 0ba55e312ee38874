"""Lays sequences end to end, with no padding and each shared prompt once, and attends over that layout.

The model's own modules run unchanged. Only the attention function is ours, through `transformers`' interface.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from .attention import Attend, Layer, causal_attention, joined
from .cpu_attention import Block, attend_in_blocks, can_attend_in_parts

Ids = tuple[int, ...]
Tokens = Sequence[int] | np.ndarray  # an array costs no Python per token

ATTENTION = "longthink"
_WIDEST_FLASH_HEAD = 256
_WORTH_A_BLOCK = 16_000  # query elements; shorter rows do better stacked in one call, though that repeats their prompt
# torch 2.11, which CUDA images still carry, lets query heads share a key head without being asked.
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
_NO_ROUTES = np.empty(0)


def as_array(tokens: Tokens) -> np.ndarray:
    """Return token ids in the dtype that torch indexes with."""
    return np.asarray(tokens, np.int64)


class _Unsupported(Exception):
    """The model asks its attention for something that ours does not do."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    if "attend" not in extra or extra.get("softcap") is not None:
        raise _Unsupported
    layer = Layer(module.layer_idx, scaling or query.shape[3] ** -0.5, extra.get("sliding_window"), extra.get("s_aux"))
    return extra["attend"](layer, query, key, value), None


AttentionInterface.register(ATTENTION, _attention)


class _Prompt(NamedTuple):
    ids: Ids
    routes: bytes


class Packed:
    """Lays (prompt, continuation) rows end to end. `places[i]` holds where row i's tokens lie in that sequence.

    With `routes`, an array for each row with an entry for each of its tokens, rows share only what was routed alike.
    """

    def __init__(
        self, rows: Sequence[tuple[Ids, Tokens]], device: torch.device, routes: Sequence[np.ndarray] | None = None
    ) -> None:
        ids: list[np.ndarray] = []
        positions: list[np.ndarray] = []
        length = 0

        def append(tokens: np.ndarray, first_position: int) -> Tensor:
            nonlocal length
            ids.append(tokens)
            positions.append(np.arange(first_position, first_position + len(tokens)))
            length += len(tokens)
            return torch.arange(length - len(tokens), length)

        self._prompts: dict[_Prompt, Tensor] = {}
        self._distinct: dict[tuple[_Prompt, bytes], Tensor] = {}  # equal rows are laid out once
        self.places: list[Tensor] = []
        self.prompts = [prompt_ids for prompt_ids, _ in rows]
        for number, (prompt_ids, continuation) in enumerate(rows):
            own_routes = routes[number] if routes else _NO_ROUTES
            prompt = _Prompt(prompt_ids, own_routes[: len(prompt_ids)].tobytes())
            if prompt not in self._prompts:
                self._prompts[prompt] = append(as_array(prompt_ids), 0)
            tokens = as_array(continuation)
            row = (prompt, tokens.tobytes() + own_routes[len(prompt_ids) :].tobytes())
            if row not in self._distinct:
                self._distinct[row] = torch.cat([self._prompts[prompt], append(tokens, len(prompt_ids))])
            self.places.append(self._distinct[row])
        self.ids = torch.from_numpy(np.concatenate(ids))[None].to(device)
        self.positions = torch.from_numpy(np.concatenate(positions))[None].to(device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend causally within each row. This is an `Attend`."""
        suits_flash = value.dtype != torch.float32 and value.shape[3] == query.shape[3] <= _WIDEST_FLASH_HEAD
        if query.is_cuda and suits_flash and layer.window is None and layer.sinks is None:
            return self._attend_in_runs(query, key, value, layer.scale)
        if can_attend_in_parts(layer, query, value) and query.numel() >= _WORTH_A_BLOCK * len(self._blocks):
            return attend_in_blocks(query, key, value, layer.scale, self._blocks)
        if query.is_cuda:  # CUDA's other memory-saving kernel wants a key head for each query head
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        rectangles, source = self._rectangles
        outputs = []
        for rectangle in rectangles:
            q, k, v = (
                _at(packed, rectangle.flatten()).unflatten(0, rectangle.shape).transpose(1, 2)
                for packed in (query, key, value)
            )
            outputs.append(causal_attention(layer, q, k, v).transpose(1, 2).flatten(0, 1))
        return joined(outputs).index_select(0, source)[None]

    @cached_property
    def _blocks(self) -> list[Block]:
        """List each prompt and continuation against itself, and then each run of continuations against its prompt."""
        spans = {prompt: _span(places) for prompt, places in self._prompts.items()}
        causal = [Block(span, span) for span in spans.values()]
        shared: list[Block] = []
        for (prompt, _), places in self._distinct.items():
            if len(places) == len(prompt.ids):
                continue
            span = _span(places[len(prompt.ids) :])
            causal.append(Block(span, span))
            if shared and shared[-1].keys == spans[prompt] and shared[-1].queries.stop == span.start:
                span = slice(shared.pop().queries.start, span.stop)
            shared.append(Block(span, spans[prompt]))
        return causal + shared

    @cached_property
    def _rectangles(self) -> tuple[list[Tensor], Tensor]:
        """Stack rows of like length, and note where each token ends up. Causality hides their padding."""
        rectangles = []
        source = torch.empty(self.ids.shape[1], dtype=torch.long)
        offset = 0
        for similar in _by_length(list(self._distinct.values())):
            rectangles.append(torch.nn.utils.rnn.pad_sequence(similar, batch_first=True).to(self.ids.device))
            for places in similar:
                source[places] = torch.arange(offset, offset + len(places))
                offset += len(similar[0])
        return rectangles, source.to(self.ids.device)

    def _attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend with flash attention.

        It aligns a run of queries with the end of its keys, so a shared prompt attends only once.
        """
        from torch.nn.attention.varlen import varlen_attn

        seen, bounds = self._runs
        queries = query[0, :, : self.ids.shape[1]].transpose(0, 1).to(value.dtype).contiguous()
        keys, values = _at(key, seen).to(value.dtype), _at(value, seen)
        output: Any = varlen_attn(queries, keys, values, *bounds, scale=scale, window_size=(-1, 0), **_GROUPED_HEADS)
        return output[None]

    @cached_property
    def _runs(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """List the places that each prompt and continuation sees, and the bounds of their queries and keys."""
        runs = [(len(places), places) for places in self._prompts.values()]
        for (prompt, continuation), places in self._distinct.items():
            if continuation:
                runs.append((len(places) - len(prompt.ids), places))
        runs.sort(key=lambda run: int(run[1][-1]))
        queries, keys = [count for count, _ in runs], [len(places) for _, places in runs]
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=self.ids.device)
            for counts in (queries, keys)
        )
        seen = torch.cat([places for _, places in runs]).to(self.ids.device)
        return seen, (query_ends, key_ends, max(queries), max(keys))


def _span(places: Tensor) -> slice:
    return slice(int(places[0]), int(places[-1]) + 1)


def _at(packed: Tensor, places: Tensor) -> Tensor:
    """Pick places out of [1, heads, tokens, dim], as [places, heads, dim]."""
    return packed.squeeze(0).transpose(0, 1).index_select(0, places)


def _by_length(rows: list[Tensor]) -> list[list[Tensor]]:
    """Group rows that can be padded to one length with little waste."""
    groups: list[list[Tensor]] = []
    for row in sorted(rows, key=len, reverse=True):
        if not groups or len(row) + 16 < 0.8 * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(row)
    return groups


def hidden_states(model: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Compute the last layer's states, with a model on which `enable_packing` succeeded."""
    return model.base_model(input_ids=ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Say whether a model's logits are its last layer's states times the output weight, as the chunked head assumes."""
    head = model.get_output_embeddings()
    capped = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    if capped or type(head) is not torch.nn.Linear or head.bias is not None:
        return False
    inputs = {"input_ids": torch.tensor([[5, 9, 4]], device=model.device), "use_cache": False}
    return _agree(head(model.base_model(**inputs).last_hidden_state), model(**inputs).logits, model.dtype)


@torch.no_grad()
def enable_packing(model: Any) -> bool:
    """Switch to our attention, if that reproduces the model's own logits. Otherwise leave the model as it was.

    This rules out linear and recurrent layers, whose state would leak from one sequence into the next, and heads that
    do more than one matmul.
    """
    config = model.config
    windows = _windows(config.get_text_config())
    if windows is None or not model.is_backend_compatible() or not has_plain_head(model):
        return False

    rows = [((5, 9, 4), (7, 3, 8, 2)), ((5, 9, 4), (11, 6))]
    packed = Packed(rows, model.device)

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window != windows[layer.number]:  # the model puts it in a mask, and these rows are too short to show
            raise _Unsupported
        return packed.attend(layer, query, key, value)

    ids = torch.tensor([rows[1][0] + rows[1][1]], device=model.device)
    expected = model(input_ids=ids, use_cache=False).logits[0]
    original, config._attn_implementation = config._attn_implementation, ATTENTION
    try:
        states = hidden_states(model, packed.ids, packed.positions, attend)[0, packed.places[1]]
        if _agree(model.get_output_embeddings()(states), expected, model.dtype):
            return True
    except _Unsupported:
        pass
    config._attn_implementation = original
    return False


def _windows(config: Any) -> defaultdict[int, int | None] | None:
    """Return each layer's sliding window by its number, or None if some layer is not softmax attention."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or []
    if not set(kinds) <= {"full_attention", "sliding_attention"}:
        return None
    return defaultdict(lambda: window, {number: None for number, kind in enumerate(kinds) if kind == "full_attention"})


def _agree(ours: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    return bool((ours - expected).float().norm() <= tolerance * expected.float().norm())
