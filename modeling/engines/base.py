"""What every engine takes and gives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ...core.generation import Finish, Sampling


@dataclass(frozen=True, slots=True)
class LoopStop:
    """MiniMax-M1's early stop: end a response after `tokens` tokens in a row above `probability`."""

    tokens: int
    probability: float
    run_so_far: int = 0  # carried over from the response's earlier segments

    def run_after(self, run: int, logprob: float) -> int:
        return run + 1 if logprob > math.log(self.probability) else 0


@dataclass(frozen=True, slots=True)
class Request:
    """The draws depend on `seed`, and not on the rest of the batch. No segment repeats another's draws."""

    prompt_ids: tuple[int, ...]
    sampling: Sampling  # its `max_tokens` counts new tokens
    seed: int
    stop_ids: tuple[int, ...]
    response_ids: tuple[int, ...] = ()  # the earlier segments of this response
    loop_stop: LoopStop | None = None

    @property
    def given_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


@dataclass(slots=True)
class Completion:
    """`logprobs` are at the request's temperature and before top-p, top-k or min-p, as the trainer's are."""

    ticket: int
    request: Request
    token_ids: list[int] = field(default_factory=list)  # the new ones, with the stop token
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    confident_run: int = 0

    def add(self, token: int, logprob: float) -> None:
        stop = self.request.loop_stop
        if stop:
            self.confident_run = stop.run_after(self.confident_run if self.token_ids else stop.run_so_far, logprob)
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self.request.stop_ids:
            self.finish = "stop"
        elif stop and self.confident_run >= stop.tokens:
            self.finish = "repetition"
        elif len(self.token_ids) >= self.request.sampling.max_tokens:
            self.finish = "length"


class Engine(Protocol):
    """Each rank of a trainer has one. Every rank calls `submit`, `load_weights` and `rest`, in the same order."""

    @property
    def shares_gpus(self) -> bool:
        """Whether it shares the trainer's GPUs by sleeping. If not, another thread may generate during an update."""
        ...

    def submit(self, requests: Sequence[Request]) -> list[int]:
        """Queue requests, and return a ticket for each."""
        ...

    def poll(self) -> list[Completion]:
        """Do some work, and return what it finished."""
        ...

    def abort(self, tickets: Iterable[int]) -> None: ...

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take all the weights anew, named as in the model's `state_dict`. Call it between requests."""
        ...

    def rest(self) -> None:
        """Nothing will be asked until the next `submit` or `load_weights`, so memory may be given back."""
        ...

    def close(self) -> None:
        """End the engine's processes, if it has any."""
        ...


def generate(
    engine: Engine, requests: Sequence[Request], on_done: Callable[[int, Completion], None] | None = None
) -> list[Completion]:
    """Run `requests` to their end. `on_done` gets each one's index as it finishes."""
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
