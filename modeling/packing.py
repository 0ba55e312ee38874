"""Lays sequences end to end, with no padding and each shared prompt once, and attends over that layout.

The model's own modules run unchanged. Only the attention function is ours, through `transformers`' interface.
"""

from collections.abc import Callable, Sequence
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

        # Attention runs on rectangles of rows of like length. Causality keeps their padding from any real token.
        self._rectangles: list[Tensor] = []
        source, offset = torch.empty(len(ids), dtype=torch.long), 0
        for similar in _by_length(list(distinct.values())):
            self._rectangles.append(torch.nn.utils.rnn.pad_sequence(similar, batch_first=True).to(device))
            for places in similar:
                source[places] = torch.arange(offset, offset + len(places))
                offset += len(similar[0])
        self._source = source.to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = []
        for rectangle in self._rectangles:
            q, k, v = (
                packed.squeeze(0)
                .transpose(0, 1)
                .index_select(0, rectangle.flatten())
                .unflatten(0, rectangle.shape)
                .transpose(1, 2)
                for packed in (query, key, value)
            )
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._source)[None]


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
