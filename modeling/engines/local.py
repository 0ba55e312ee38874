"""The in-process decoders, on the model's own `transformers` modules."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ...core.reporter import Reporter
from ...core.resources import Resources
from ...infra.model_size import count_parameters
from ..hardware import choose_hardware, return_freed_memory
from ..model_folder import load_model
from ..onednn import FrozenLinear
from ..packing import Packed, enable_packing, hidden_states
from ..routers import RouteRecorder
from .base import Capacity, Completion, Request, Weights
from .cuda_graphs import DecodeGraphs, capture_stream
from .kv_cache import KVCache
from .sampler import extend
from .shared_prompt_cache import SharedPromptCache, can_share_prompts, is_worth_sharing


def open_decoder(folder: Path, resources: Resources, report: Reporter, *, fp32_head: bool = False) -> "Decoder":
    """Load a model, and choose the fastest decoder that can serve it."""
    hardware = choose_hardware(resources, count_parameters(folder))
    model = load_model(folder, hardware.dtype).to(hardware.device).requires_grad_(False)
    if enable_packing(model):
        return ContinuousDecoder(model, resources, fp32_head)
    report.note(f"The fast engine cannot serve `{model.config.model_type}` models, so this one runs on `generate`.")
    return GenerateDecoder(model, resources, fp32_head)


class Decoder(ABC):
    """One copy of a model in this process, which completes the requests that it is given."""

    def __init__(self, model: Any, resources: Resources, fp32_head: bool) -> None:
        self.model, self.resources = model, resources
        self.device, self.dtype = model.device, model.dtype
        self.waiting: deque[Completion] = deque()
        self.live: list[Completion] = []  # begun and not ended, by cache slot
        self._tickets = itertools.count()
        self._frozen: dict[str, list[FrozenLinear]] = {}
        self._dropped: set[str] = set()  # names of the weights that are freed
        self.recorder = RouteRecorder(model)

        config = model.config.get_text_config()
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.key_width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
        bytes_per_token = 2 * config.num_hidden_layers * self.key_width * self.dtype.itemsize
        cache_tokens = int(resources.kv_cache_gb * 2**30) // bytes_per_token
        self.capacity = Capacity(cache_tokens, resources.max_sequences, preallocates=True)

        # A tied weight goes by its first name, under which new weights arrive.
        self._name_of = {id(parameter): name for name, parameter in model.named_parameters()}
        head = model.get_output_embeddings()
        model.set_output_embeddings(self._freeze(head, torch.float32 if fp32_head else self.dtype))

    def _freeze(self, layer: nn.Linear, dtype: torch.dtype) -> FrozenLinear:
        if layer.bias is not None:
            layer.bias.data = layer.bias.data.to(dtype)
        frozen = FrozenLinear(layer.weight, layer.bias, dtype)
        self._frozen.setdefault(self._name_of[id(layer.weight)], []).append(frozen)
        return frozen

    def _sequences_that_fit(self, tokens_each: int) -> int:
        return max(1, min(self.capacity.sequences, self.capacity.tokens // tokens_each))

    def submit(self, requests: Sequence[Request]) -> list[int]:
        if requests and self._dropped:
            raise RuntimeError(f"The weight `{min(self._dropped)}` was dropped, and has not been loaded again.")
        if self.device.type == "cuda":  # a new thread starts on GPU 0, whatever the rank
            torch.cuda.set_device(self.device)
        completions = [Completion(next(self._tickets), request) for request in requests]
        self.waiting.extend(completions)
        return [completion.ticket for completion in completions]

    @abstractmethod
    def poll(self) -> list[Completion]:
        """Decode some tokens, and return the completions that ended."""

    def abort(self, tickets: Iterable[int]) -> None:
        gone = set(tickets)
        self.waiting = deque(completion for completion in self.waiting if completion.ticket not in gone)

    def drop_weights(self) -> None:
        """Free the matrices until the next `load_weights`."""
        for name, layers in self._frozen.items():
            self._dropped.add(name)
            for layer in layers:
                layer.drop_weight()
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1:
                self._dropped.add(name)
                parameter.data = parameter.new_empty(0)
        if self.device.type == "cpu":
            return_freed_memory()

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        own = self.model.state_dict(keep_vars=True)
        for name, weight in weights:
            for layer in self._frozen.get(name, []):
                layer.load(weight)
            if name in own and name in self._dropped:
                own[name].data = own[name].new_empty(weight.shape)
            if name in own or name not in self._frozen:
                own[name].copy_(weight)
            self._dropped.discard(name)


def _longest(completion: Completion) -> int:
    return completion.request.most_tokens


def _want_routes(completions: Iterable[Completion]) -> bool:
    return any(completion.request.routes_from is not None for completion in completions)


class ContinuousDecoder(Decoder):
    """Prefills a prompt once for its whole group. Finished sequences leave the batch, and waiting ones join it."""

    def __init__(self, model: Any, resources: Resources, fp32_head: bool) -> None:
        super().__init__(model, resources, fp32_head)
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear and self.device.type == "cpu" and not name.endswith(("gate", "router")):
                model.set_submodule(name, self._freeze(layer, self.dtype))
        self.head = model.get_output_embeddings()
        self._can_share_prompts = can_share_prompts(model)
        self.cache: KVCache | None = None
        self.graphs: DecodeGraphs | None = None
        self._fed: list[tuple[Completion, NDArray]] = []  # the routes of this poll's passes
        self.stream = capture_stream(model) if self.device.type == "cuda" else None

    @torch.no_grad()
    def poll(self) -> list[Completion]:
        if self.waiting:
            self._fit_cache()
        if self.cache is None:
            return []
        states = [self._decode(self.cache)] if self.live else []
        # A prefill holds up the whole batch, so it waits until it can fill a fair share of the slots.
        if self.cache.slots - len(self.live) >= min(len(self.waiting), self.cache.slots / 4):
            while joining := self._admit(self.cache):
                states.append(self._prefill(self.cache, joining))
        extend(self.live, self.head(torch.cat(states)))
        for completion, routes in self._fed:
            if completion.request.routes_from is not None:
                completion.add_routes(routes)
        self._fed.clear()
        finished = [completion for completion in self.live if completion.finish]
        self._release({completion.ticket for completion in finished})
        return finished

    def abort(self, tickets: Iterable[int]) -> None:
        gone = set(tickets)
        super().abort(gone)
        self._release(gone)

    def _fit_cache(self) -> None:
        """Allocate the cache, or reshape it if that lets waiting requests join the live ones."""
        requests = [completion.request for completion in (*self.live, *self.waiting)]
        kind = type(self.cache) if self.cache else self._kind_of_cache(requests)
        longest, count = max(map(kind.tokens_in_slot, requests)), len(requests)
        # A prompt that lies outside the slots is budgeted as if no other sequence shared it.
        outside = max(request.most_tokens - kind.tokens_in_slot(request) for request in requests)
        if self.cache is None:
            self.cache = kind(min(self._sequences_that_fit(longest + outside), count), longest)
            return
        # Reshaping copies the cache, so it leaves room to spare in both directions.
        capacity = longest + longest // 8
        affordable = self._sequences_that_fit(capacity + outside)
        is_short = longest > self.cache.capacity
        is_narrow = min(affordable, count) > self.cache.slots
        if (is_short or is_narrow) and affordable > len(self.live):
            slots = max(count, 2 * self.cache.slots) if is_narrow else self.cache.slots
            self.graphs = None
            self.cache.reshape(min(affordable, slots), capacity)

    def _kind_of_cache(self, requests: list[Request]) -> type[KVCache]:
        shares = self._can_share_prompts and is_worth_sharing(requests, self.key_width)
        return SharedPromptCache if shares else KVCache

    def _admit(self, cache: KVCache) -> list[Completion]:
        """Take as many waiting requests as have a slot and fit in one prefill."""
        joining: list[Completion] = []
        tokens = 0
        while self.waiting and len(self.live) + len(joining) < cache.slots:
            request = self.waiting[0].request
            if cache.tokens_in_slot(request) > cache.capacity:
                break
            shares_prompt = bool(joining) and joining[-1].request.prompt_ids == request.prompt_ids
            cost = len(request.response_ids) if shares_prompt else request.given_tokens
            if joining and cost and tokens + cost > self.resources.micro_batch_tokens:
                break
            tokens += cost
            joining.append(self.waiting.popleft())
        return joining

    def _prefill(self, cache: KVCache, joining: list[Completion]) -> Tensor:
        packed = Packed([(c.request.prompt_ids, c.request.response_ids) for c in joining], self.device)
        states = hidden_states(self.model, packed.ids, packed.positions, cache.prefill(packed, len(self.live)))
        self.live += joining
        if _want_routes(joining):
            routes = self.recorder.latest()
            for completion, places in zip(joining, packed.places, strict=True):
                self._fed.append((completion, routes[places[completion.request.routes_from :].numpy()]))
        return states[0, [int(places[-1]) for places in packed.places]]

    def _decode(self, cache: KVCache) -> Tensor:
        ids = [c.token_ids[-1] for c in self.live]
        positions = [c.request.given_tokens + len(c.token_ids) - 1 for c in self.live]
        records = _want_routes(self.live)
        if self.stream is not None and not records:  # replaying a graph runs no hooks
            self.graphs = self.graphs or DecodeGraphs(self.model, cache, self.stream)
            return self.graphs.states(ids, positions)
        inputs = torch.tensor([ids, positions], device=self.device)
        attend = cache.decode(inputs[1], max(positions) + 1, self.dtype)
        states = hidden_states(self.model, inputs[0, :, None], inputs[1, :, None], attend)[:, 0]
        if records:
            self._fed += zip(self.live, self.recorder.latest()[:, None], strict=True)
        return states

    def _release(self, tickets: set[int]) -> None:
        """Free these sequences' slots, and move the last sequences into the gaps."""
        staying = [slot for slot, completion in enumerate(self.live) if completion.ticket not in tickets]
        holes = sorted(set(range(len(staying))) - set(staying))
        movers = staying[len(staying) - len(holes) :]
        if self.cache:
            lengths = [self.live[slot].request.given_tokens + len(self.live[slot].token_ids) for slot in movers]
            self.cache.compact(movers, holes, lengths, len(staying))
        for hole, mover in zip(holes, movers, strict=True):
            self.live[hole] = self.live[mover]
        del self.live[len(staying) :]
        if not self.live:
            self.cache = self.graphs = None


class GenerateDecoder(Decoder):
    """Serves any architecture: `generate` keeps the cache, and our sampler picks the tokens."""

    @torch.no_grad()
    def poll(self) -> list[Completion]:
        if not self.waiting:
            return []
        # Only inputs of one length share a batch, since padding would leak into a recurrent layer's state.
        alike = [c for c in self.waiting if c.request.given_tokens == self.waiting[0].request.given_tokens]
        batch = alike[: self._sequences_that_fit(max(map(_longest, alike)))]
        self.abort(completion.ticket for completion in batch)

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, completion in enumerate(batch) if not completion.finish]
            if rows:
                extend([batch[row] for row in rows], logits[rows])
                self._record_routes(batch, rows)
            chosen = torch.tensor([[completion.token_ids[-1]] for completion in batch], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        def finished(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
            return torch.tensor([completion.finish is not None for completion in batch], device=input_ids.device)

        ids = torch.tensor([c.request.prompt_ids + c.request.response_tuple() for c in batch], device=self.device)
        self.model.generation_config = GenerationConfig(
            max_new_tokens=max(c.request.sampling.max_tokens for c in batch)
        )
        self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
        return batch

    def _record_routes(self, batch: list[Completion], rows: list[int]) -> None:
        """Give these rows the routes of the pass that has just chosen their newest token."""
        if not _want_routes(batch):
            return
        routes = self.recorder.latest()
        by_row = routes.reshape(len(batch), -1, *routes.shape[1:])
        for row in rows:
            completion = batch[row]
            if (start := completion.request.routes_from) is not None:
                is_prefill = len(completion.token_ids) == 1
                completion.add_routes(by_row[row, start if is_prefill else 0 :].copy())
