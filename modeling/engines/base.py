"""What an engine takes and gives, and what it asks of the replicas that do its decoding. Imports no torch."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...core.generation import Finish, Sampling
from ...core.routes import Routes

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Weights = Iterable[tuple[str, "Tensor"]]  # named as in the model's `state_dict`


@dataclass(frozen=True, slots=True)
class LoopStop:
    """MiniMax-M1's early stop: end a response after `tokens` tokens in a row above `probability`."""

    tokens: int
    probability: float
    run_so_far: int = 0  # carried over from the response's earlier segments


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for one response, or for the next segment of one.

    The draws depend on `seed`, and not on the rest of the batch. No segment repeats another's draws.
    """

    prompt_ids: tuple[int, ...]
    sampling: Sampling  # its `max_tokens` counts new tokens
    seed: int
    stop_ids: tuple[int, ...]
    response_ids: Sequence[int] | np.ndarray = ()  # the earlier segments of this response
    loop_stop: LoopStop | None = None
    # vLLM reports log-probabilities at one temperature at a time, and changes it only when idle. A request that reads
    # none, as in validation, can join a batch at another temperature. Its `logprobs` then mean nothing.
    needs_logprobs: bool = True
    # For router replay: the first position whose route is wanted, counted from the prompt's start. Earlier segments
    # have the routes before it. None asks for no routes.
    routes_from: int | None = None

    @property
    def given_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    @property
    def most_tokens(self) -> int:
        """The sequence's length if the response runs to its limit."""
        return self.given_tokens + self.sampling.max_tokens

    def response_tuple(self) -> tuple[int, ...]:
        """Return `response_ids` as plain integers."""
        return tuple(np.asarray(self.response_ids).tolist())


@dataclass(slots=True)
class Completion:
    """The tokens that a request has produced, at 8 bytes each.

    `logprobs` are at the request's temperature and before top-p, top-k or min-p, as the trainer's are.
    """

    ticket: int
    request: Request
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # the new ones, with the stop token
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    versions: list[tuple[int, int]] = field(default_factory=list)  # runs of (the weights' version, tokens)
    finish: Finish | None = None
    routes: Routes = field(default_factory=Routes)  # from `request.routes_from` on. They may lag behind the tokens.
    confident_run: int = field(default=0, init=False)  # for `LoopStop`

    def __post_init__(self) -> None:
        if self.request.loop_stop:
            self.confident_run = self.request.loop_stop.run_so_far

    def add(self, token: int, logprob: float) -> None:
        """Append one token, inside a decoder. Versions are the queue's concern."""
        if self.request.loop_stop:
            self._count_confident([logprob], self.request.loop_stop)
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self._check_finish()

    def extend(self, token_ids: ArrayLike, logprobs: ArrayLike, version: int) -> None:
        """Append tokens that one version sampled, and drop any that came after an early stop."""
        ids = np.asarray(token_ids, np.int32)
        values = np.asarray(logprobs, np.float32)
        count = min(len(ids), self.request.sampling.max_tokens - len(self.token_ids))
        if self.request.loop_stop:
            count = self._count_confident(values[:count].tolist(), self.request.loop_stop)
        if not count:
            return
        self.token_ids.frombytes(ids[:count].tobytes())
        self.logprobs.frombytes(values[:count].tobytes())
        if self.versions and self.versions[-1][0] == version:
            count += self.versions.pop()[1]
        self.versions.append((version, count))
        self._check_finish()

    def add_routes(self, routes: NDArray) -> None:
        """Append the next positions' routes, and drop those of tokens that came after an early stop."""
        assert self.request.routes_from is not None
        fed_tokens = self.request.given_tokens + len(self.token_ids) - 1
        self.routes = (self.routes + Routes.of(routes)).first(fed_tokens - self.request.routes_from)

    def copy(self) -> Self:
        copied = replace(self, token_ids=self.token_ids[:], logprobs=self.logprobs[:], versions=self.versions[:])
        copied.confident_run = self.confident_run
        return copied

    def remainder(self) -> Request:
        """Return the request that continues this completion from where it stands."""
        request = self.request
        if not self.token_ids and not self.routes:
            return request
        left = request.sampling.max_tokens - len(self.token_ids)
        return replace(
            request,
            sampling=request.sampling.model_copy(update={"max_tokens": left}),
            response_ids=np.concatenate([np.asarray(request.response_ids, np.int32), self.token_ids]),
            loop_stop=request.loop_stop and replace(request.loop_stop, run_so_far=self.confident_run),
            routes_from=None if request.routes_from is None else request.routes_from + len(self.routes),
        )

    def _count_confident(self, logprobs: list[float], stop: LoopStop) -> int:
        """Advance the run of confident tokens, and return how many of these tokens the response keeps."""
        threshold = math.log(stop.probability)
        for count, logprob in enumerate(logprobs, 1):
            self.confident_run = self.confident_run + 1 if logprob > threshold else 0
            if self.confident_run >= stop.tokens:
                return count
        return len(logprobs)

    def _check_finish(self) -> None:
        request = self.request
        if self.token_ids[-1] in request.stop_ids:
            self.finish = "stop"
        elif request.loop_stop and self.confident_run >= request.loop_stop.tokens:
            self.finish = "repetition"
        elif len(self.token_ids) >= request.sampling.max_tokens:
            self.finish = "length"


@dataclass(frozen=True, slots=True)
class Capacity:
    """What one replica can decode at once."""

    tokens: int  # in its KV cache
    sequences: int
    preallocates: bool = False  # whether a sequence takes the cache for its longest length from the start


class Output(NamedTuple):
    """A request's newest tokens, all from one version of the weights."""

    key: int
    token_ids: ArrayLike
    logprobs: ArrayLike
    version: int
    ended: bool  # the replica has forgotten the request
    # [positions, layers, experts per token], for the positions from `routes_from` on that no earlier output covered.
    # A replica may hold them all back until the request ends.
    routes: NDArray | None = None


class Replicas(ABC):
    """Copies of a model that decode what an engine's queue hands them.

    Every rank calls `lead`, `load_weights`, `rest` and `close`. Rank 0 alone calls the others.
    """

    capacities: list[Capacity]
    own_devices = False  # whether they can decode while the trainer works

    @abstractmethod
    def add(self, replica: int, requests: dict[int, Request]) -> None:
        """Start requests on a replica, each under a key that is never used again."""

    @abstractmethod
    def drop(self, replica: int, keys: list[int]) -> None:
        """Stop requests, and free their cache."""

    @abstractmethod
    def advance(self) -> list[Output]:
        """Return new tokens, decoding some first if nothing else does."""

    @abstractmethod
    def load_weights(self, weights: Weights, version: int) -> None:
        """Switch every replica to new weights. Running requests keep their cache, which no later request shares."""

    def wait(self) -> None:  # noqa: B027 (optional)
        """Block briefly, until `advance` has something to return."""

    def lead(self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0, while the other ranks serve its requests."""
        return work()

    def rest(self) -> None:  # noqa: B027 (optional)
        """Give memory back until the next `add`. No request is running."""

    def drop_weights(self) -> None:  # noqa: B027 (optional)
        """Free the weights, if `rest` has not. No request runs before the next `load_weights`."""

    def close(self) -> None:  # noqa: B027 (optional)
        """End the replicas' processes."""


class Completer(Protocol):
    """Anything that takes requests and completes them: an engine, or a single in-process decoder."""

    def submit(self, requests: Sequence[Request]) -> list[int]: ...

    def poll(self) -> list[Completion]: ...

    def abort(self, tickets: Iterable[int]) -> object: ...


def generate(
    engine: Completer, requests: Sequence[Request], on_done: Callable[[int, Completion], None] | None = None
) -> list[Completion]:
    """Run `requests` to their end on an idle engine. `on_done` gets each one's index as it finishes."""
    waiting = {ticket: index for index, ticket in enumerate(engine.submit(requests))}
    done: dict[int, Completion] = {}
    try:
        while waiting:
            for completion in engine.poll():
                index = waiting.pop(completion.ticket)
                done[index] = completion
                if on_done:
                    on_done(index, completion)
    finally:
        engine.abort(waiting)
    return [done[index] for index in range(len(requests))]
