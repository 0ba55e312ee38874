"""The in-process decoders of all ranks, as the replicas of one queue."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ...core.routes import Routes
from ..backends.distributed import World
from .base import Completion, Output, Replicas, Request, Weights
from .local import Decoder

T = TypeVar("T")

_MOST_STEPS = 32  # decoding steps in a round


@dataclass
class _Changes:
    """What rank 0 tells a rank before a round."""

    add: dict[int, Request] = field(default_factory=dict)
    drop: list[int] = field(default_factory=list)
    is_last: bool = False  # `lead` is over, and no round follows


@dataclass(slots=True)
class _Progress:
    key: int
    reported: int = 0  # tokens


class LocalReplicas(Replicas):
    """Decodes in rounds, with the ranks in step: rank 0 hands out requests, all decode, and rank 0 collects tokens.

    A round is measured in decoding steps and not in seconds, so a run repeats to the byte.
    """

    def __init__(self, decoder: Decoder, world: World, version: int) -> None:
        self.decoder = decoder
        self.capacities = world.gather(decoder.capacity)
        self._world = world
        self._version = version
        self._changes = [_Changes() for _ in range(world.size)]
        self._tickets: dict[int, int] = {}  # the decoder's, by key
        self._progress: dict[int, _Progress] = {}  # by the decoder's ticket

    def add(self, replica: int, requests: dict[int, Request]) -> None:
        self._changes[replica].add |= requests

    def drop(self, replica: int, keys: list[int]) -> None:
        self._changes[replica].drop += keys
        if replica == self._world.rank:  # at once, to free the memory
            self._apply(self._changes[replica])
            self._changes[replica] = _Changes()

    def advance(self) -> list[Output]:
        self._hand_out()
        return [output for outputs in self._world.collect(self._decode()) for output in outputs]

    def lead(self, work: Callable[[], T]) -> T | None:
        if not self._world.is_first:
            while not self._hand_out().is_last:
                self._world.collect(self._decode())
            return None
        result = work()
        for changes in self._changes:
            changes.is_last = True
        self._hand_out()
        return result

    def load_weights(self, weights: Weights, version: int) -> None:
        self.decoder.load_weights(weights)
        self._version = version

    def rest(self) -> None:
        self._apply(_Changes(drop=list(self._tickets)))

    def drop_weights(self) -> None:
        self.decoder.drop_weights()

    def _hand_out(self) -> _Changes:
        """Send each rank its changes, and apply and return this rank's."""
        own = self._world.scatter(self._changes)
        self._changes = [_Changes() for _ in self._changes]
        self._apply(own)
        return own

    def _apply(self, changes: _Changes) -> None:
        for key, ticket in zip(changes.add, self.decoder.submit(list(changes.add.values())), strict=True):
            self._tickets[key] = ticket
            self._progress[ticket] = _Progress(key)
        dropped = [self._tickets.pop(key) for key in changes.drop if key in self._tickets]
        for ticket in dropped:
            del self._progress[ticket]
        self.decoder.abort(dropped)

    def _decode(self) -> list[Output]:
        """Decode until a quarter of the requests have ended, which makes a prefill for their places worth its cost."""
        ended: list[Completion] = []
        for _ in range(_MOST_STEPS):
            if len(ended) >= len(self._tickets) / 4:
                break
            ended += self.decoder.poll()
        outputs = [self._news_of(completion) for completion in [*ended, *self.decoder.live]]
        for completion in ended:
            del self._tickets[self._progress.pop(completion.ticket).key]
        return outputs

    def _news_of(self, completion: Completion) -> Output:
        progress = self._progress[completion.ticket]
        new = slice(progress.reported, None)
        progress.reported = len(completion.token_ids)
        ended = completion.finish is not None
        routes = completion.routes.array() if completion.routes else None
        completion.routes = Routes()  # the queue keeps them from here on
        return Output(progress.key, completion.token_ids[new], completion.logprobs[new], self._version, ended, routes)
