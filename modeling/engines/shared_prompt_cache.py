"""A KV cache for a CPU that holds each prompt once, and reads it once a step for all the sequences that share it."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..attention import Attend, Layer, joined
from ..cpu_attention import Partial, attend_partly, can_attend_in_parts
from ..packing import Ids, Packed, hidden_states
from .base import Request
from .kv_cache import KVCache, grouped_queries

_WORTH_A_PROMPT = 25_000  # key elements that a CPU reads in the time of one prompt's attention call
_CALLS_TO_MERGE = 4  # sorting the queries and merging the results take as long as this many such calls


@torch.no_grad()
def can_share_prompts(model: Any) -> bool:
    """Say whether every layer of a model that packs can attend to a prompt apart from the rest."""
    packed, answers = Packed([((0, 0), ())], model.device), []

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        answers.append(can_attend_in_parts(layer, query, value))
        return packed.attend(layer, query, key, value)

    hidden_states(model, packed.ids, packed.positions, attend)
    return all(answers)


def is_worth_sharing(requests: Sequence[Request], key_width: int) -> bool:
    """Say whether reading these requests' prompts only once saves more time than the further calls take."""
    members = Counter(request.prompt_ids for request in requests)
    saved_tokens = sum(len(prompt) * (count - 1) for prompt, count in members.items())
    return saved_tokens * key_width > _WORTH_A_PROMPT * (len(members) + _CALLS_TO_MERGE)


class _Prompt:
    """One prompt's keys and values by layer, each [1, heads, tokens, dim]."""

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}


class SharedPromptCache(KVCache):
    """Its slots hold only responses. A prompt is freed with the last sequence that has it."""

    def __init__(self, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity)
        self._prompts: list[_Prompt] = []  # of each live slot

    @staticmethod
    def tokens_in_slot(request: Request) -> int:
        return request.most_tokens - len(request.prompt_ids)

    def prefill(self, packed: Packed, first_slot: int) -> Attend:
        known = {prompt.ids: prompt for prompt in self._prompts}
        new: dict[_Prompt, Tensor] = {}  # with their places
        for ids, places in zip(packed.prompts, packed.places, strict=True):
            if ids not in known:
                known[ids] = _Prompt(ids)
                new[known[ids]] = places[: len(ids)]
            self._prompts.append(known[ids])
        responses = [places[len(ids) :] for ids, places in zip(packed.prompts, packed.places, strict=True)]
        attend_and_store_responses = self._storing(packed, responses, first_slot)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for prompt, places in new.items():
                prompt.layers[layer.number] = key.index_select(2, places), value.index_select(2, places)
            return attend_and_store_responses(layer, query, key, value)

        return attend

    def decode(self, positions: Tensor, longest: int, dtype: torch.dtype) -> Attend:
        in_slots = positions - torch.tensor([len(prompt.ids) for prompt in self._prompts])
        store = self._appending(in_slots, int(in_slots.max()) + 1, dtype)
        members: dict[_Prompt, list[int]] = {}
        for slot, prompt in enumerate(self._prompts):
            members.setdefault(prompt, []).append(slot)
        by_prompt = torch.tensor([slot for slots in members.values() for slot in slots])
        by_slot = by_prompt.argsort()
        bounds = list(pairwise([0, *accumulate(map(len, members.values()))]))

        def attend_to_prompts(layer: Layer, grouped: Tensor) -> Partial:
            """Treat the queries of all of a prompt's sequences as those of one sequence."""
            live, _, each, _ = grouped.shape
            queries = grouped.transpose(0, 1).index_select(1, by_prompt).flatten(1, 2)[None]
            parts = [
                attend_partly(queries[:, :, start * each : end * each], *prompt.layers[layer.number], layer.scale)
                for prompt, (start, end) in zip(members, bounds, strict=True)
            ]
            wholes = (joined(tensors, 2)[0].unflatten(1, (live, each)) for tensors in zip(*parts, strict=True))
            return Partial(*(whole.transpose(0, 1).index_select(0, by_slot) for whole in wholes))

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            grouped = grouped_queries(query, key)
            parts = [
                attend_partly(grouped[rows], keys, values, layer.scale, mask)
                for rows, keys, values, mask in store(layer, key, value)
            ]
            own = Partial(*map(joined, zip(*parts, strict=True)))
            return own.merged_with(attend_to_prompts(layer, grouped)).output.reshape(len(query), 1, query.shape[1], -1)

        return attend

    def compact(self, sources: list[int], targets: list[int], lengths: list[int], live: int) -> None:
        in_slots = [length - len(self._prompts[source].ids) for source, length in zip(sources, lengths, strict=True)]
        super().compact(sources, targets, in_slots, live)
        for source, target in zip(sources, targets, strict=True):
            self._prompts[target] = self._prompts[source]
        del self._prompts[live:]
