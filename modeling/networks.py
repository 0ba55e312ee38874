"""The policy and the critic as they are trained: sequences in, one value per response token out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.resources import Resources, zero_stage
from ..core.routes import RoutedExample
from .backends.ulysses import SequenceGroup
from .chunked_logprobs import TokenHead
from .fused_layers import recompute_elementwise, use_liger_if_installed
from .hardware import Hardware
from .onednn import train_through_onednn
from .packing import Ids, Packed, Tokens, as_array, enable_packing, has_plain_head, hidden_states
from .routers import RouterReplay

Example = tuple[Ids, Tokens] | RoutedExample  # prompt and response
Head = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def _response_tokens(examples: Sequence[Example], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([as_array(response) for _, response in examples])).to(device)


def _routes_of(examples: Sequence[Example]) -> list[np.ndarray] | None:
    """Return the route of each token that is fed, with zeros where it is unknown, or None if no example has any."""
    known = [example.routes.array() if isinstance(example, RoutedExample) else None for example in examples]
    like = next((routes for routes in known if routes is not None), None)
    if like is None:
        return None
    rows = [np.zeros((len(prompt) + len(response) - 1, *like.shape[1:]), like.dtype) for prompt, response in examples]
    for row, routes in zip(rows, known, strict=True):
        if routes is not None:
            row[: len(routes)] = routes[: len(row)]
    return rows


def _laid_out(routes: list[np.ndarray], places: Sequence[Any], tokens: int) -> np.ndarray:
    """Put each example's routes at its places among a batch's tokens."""
    whole = np.zeros((tokens, *routes[0].shape[1:]), routes[0].dtype)
    for own, own_places in zip(routes, places, strict=True):
        whole[np.asarray(own_places)] = own
    return whole


class _Network(nn.Module):
    """A model set up for training: packed where it can be, with the kernels that suit the hardware."""

    FILLER: Example = ((0,), (0, 0))  # for a rank that has run out of examples but must still join the micro-batch

    def __init__(self, model: Any, hardware: Hardware, resources: Resources) -> None:
        super().__init__()
        self.model, self.hardware = model, hardware
        self.packs = enable_packing(model)
        self.chunks_head = self.packs or has_plain_head(model)
        self.replay = RouterReplay(model)
        shared_by = resources.sequence_parallel
        self.sequence_group = SequenceGroup(shared_by, model, self.packs) if shared_by > 1 else None
        if hardware.dtype == torch.float32 and not zero_stage(resources):
            train_through_onednn(model)
        if hardware.device.type == "cuda":
            use_liger_if_installed(model)
        elif zero_stage(resources) != 3:
            recompute_elementwise(model)
        if resources.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            for module in model.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    module.training = True  # a layer recomputes only in this mode; its children keep dropout off

    def train(self, mode: bool = True) -> Any:
        """Does nothing, since dropout would make the old and the new log-probabilities differ."""
        return self

    def per_token(self, examples: Sequence[Example], head: Head) -> tuple[Tensor, ...]:
        """Apply `head` to the last layer's state just before each response token, and to that token's id."""
        device = self.hardware.device
        targets = _response_tokens(examples, device)
        if not self.packs:
            inputs, before_response = self.padded(examples)
            with self.hardware.autocast():
                states = self.model.base_model(**inputs).last_hidden_state[before_response]
            return head(states, targets)
        packed = self.packed(examples)
        starts = [len(prompt) - 1 for prompt, _ in examples]
        wanted = torch.cat([places[start:] for places, start in zip(packed.places, starts, strict=True)]).to(device)
        if group := self.sequence_group:
            with self.hardware.autocast():
                states, own = group.states(self.model, packed, wanted)
            return tuple(group.join(output, own, len(wanted)) for output in head(states, targets[own]))
        with self.hardware.autocast():
            states = hidden_states(self.model, packed.ids, packed.positions, packed.attend)
        return head(states.squeeze(0).index_select(0, wanted), targets)

    def packed(self, examples: Sequence[Example]) -> Packed:
        """Return a packed batch, and set the routes that its pass replays."""
        device, routes = self.hardware.device, _routes_of(examples)
        packed = Packed([(prompt, response[:-1]) for prompt, response in examples], device, routes)
        whole = _laid_out(routes, packed.places, packed.ids.shape[1]) if routes else None
        if whole is not None and self.sequence_group:
            whole = self.sequence_group.own_slice(whole)
        self.replay.use(whole, device)
        return packed

    def padded(self, examples: Sequence[Example]) -> tuple[dict[str, Any], Tensor]:
        """Return a padded batch and a mask of the places that predict a response token, and set the routes to replay.

        Masks come from lengths, as the pad token may be the EOS.
        """
        device = self.hardware.device
        rows = [np.concatenate([as_array(prompt), as_array(response[:-1])]) for prompt, response in examples]
        ids = nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True).to(device)
        routes = _routes_of(examples)
        places = [np.arange(len(row)) + number * ids.shape[1] for number, row in enumerate(rows)] if routes else []
        self.replay.use(_laid_out(routes, places, ids.numel()) if routes else None, device)
        columns = torch.arange(ids.shape[1], device=device)
        real = columns < torch.tensor([[len(row)] for row in rows], device=device)
        before_response = real & (columns >= torch.tensor([[len(prompt) - 1] for prompt, _ in examples], device=device))
        return {"input_ids": ids, "attention_mask": real.long(), "use_cache": False}, before_response


class PolicyNetwork(_Network):
    """A language model that scores the tokens of given responses."""

    def __init__(self, model: Any, hardware: Hardware, resources: Resources, fp32_head: bool = False) -> None:
        super().__init__(model, hardware, resources)
        output = model.get_output_embeddings()
        if self.chunks_head:
            self.head = TokenHead(output.weight, torch.float32 if fp32_head else hardware.dtype)
        elif fp32_head:
            output.forward = _without_autocast(output.forward, hardware)

    def forward(
        self,
        examples: Sequence[Example],
        temperature: float = 1.0,
        project: Tensor | None = None,
        with_entropy: bool = True,
    ) -> tuple[Tensor, ...]:
        """Return each response token's log-probability, and the entropy of the distribution that it came from.

        Without `with_entropy` there is only the first, which saves two passes over the logits.
        With `project`, a [width, k] matrix, the one output is instead the hidden states times that matrix.
        """
        if project is not None:
            return self.per_token(examples, lambda states, _: (states.float() @ project.to(states.device),))
        if self.chunks_head:
            return self.per_token(
                examples, lambda states, targets: self.head(states, targets, temperature, with_entropy)
            )
        targets = _response_tokens(examples, self.hardware.device)
        inputs, before_response = self.padded(examples)
        with self.hardware.autocast():
            logits = self.model(**inputs).logits[before_response]
        every = (logits.float() / temperature).log_softmax(-1)
        logprobs = every.gather(1, targets[:, None])[:, 0]
        return (logprobs, -(every.exp() * every).sum(-1)) if with_entropy else (logprobs,)


def _without_autocast(forward: Any, hardware: Hardware) -> Any:
    def in_float32(states: Tensor) -> Tensor:
        with torch.autocast(hardware.device.type, enabled=False):
            return forward(states.float())

    return in_float32


class ValueNetwork(_Network):
    """Several value heads on one backbone. They start apart, or their spread would be zero."""

    def __init__(self, model: Any, hardware: Hardware, resources: Resources, heads: int, seed: int) -> None:
        super().__init__(model, hardware, resources)
        width = model.get_output_embeddings().weight.shape[1]
        model.set_output_embeddings(nn.Identity())
        self.heads = nn.Linear(width, heads, device=hardware.device)
        with torch.no_grad():
            noise = torch.randn(heads, width, generator=torch.Generator().manual_seed(seed))
            self.heads.weight.copy_(0.1 * noise / width**0.5)
            self.heads.bias.zero_()

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, ...]:
        """Return values as [response tokens, heads], each read before its token."""
        return self.per_token(examples, lambda states, _: (self.heads(states.float()),))
