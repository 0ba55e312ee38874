"""The engine: one queue of requests, which feeds every replica by its free cache. Imports no torch.

    submit → waiting, by priority → the replica with the most free cache → poll returns the completion
                  ↑                            ↓
                  └── with its tokens so far, when paused or when the replica outgrows its cache

The queue keeps every request's tokens, so any replica can carry on where another stopped. It reads no clock: the
same calls give the same results wherever the replicas are deterministic, as the in-process ones are.
"""

import heapq
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...core.errors import StageError
from .base import Capacity, Completion, Output, Replicas, Request, Weights

T = TypeVar("T")

_HEADROOM = 256  # tokens that every running response must be able to grow by, for another to join them
_WORTH_SHARING = 1 / 8  # a prompt this long, relative to its response's limit, keeps its samples on one replica


@dataclass(slots=True)
class _Job:
    """An open request."""

    completion: Completion
    priority: int
    prompt: int  # a hash, which tells the samples of one prompt
    replica: int | None = None  # None while it waits
    key: int = -1  # its name on the replica. Tokens that arrive under an earlier key are ignored.
    held: int = 0  # cache tokens that it has to itself
    headroom: int = 0

    @property
    def order(self) -> tuple[int, int]:
        return self.priority, self.completion.ticket


class _Occupancy:
    """Counts what one replica's cache holds."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.jobs: dict[int, _Job] = {}  # by key
        self.held = 0
        self._headroom = 0
        self._prompts: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.capacity.tokens - self.held - self._headroom

    @property
    def overflows(self) -> bool:
        return self.held > self.capacity.tokens and len(self.jobs) > 1

    def has_room_for(self, job: _Job) -> bool:
        """An idle replica takes any request, so that none waits for ever."""
        if not self.jobs:
            return True
        needed = self._own_tokens(job) + self._prompt_tokens(job) + self._headroom_for(job)
        return len(self.jobs) < self.capacity.sequences and needed <= self.free

    def add(self, job: _Job) -> None:
        job.held = self._own_tokens(job)
        job.headroom = self._headroom_for(job)
        self.held += job.held + self._prompt_tokens(job)
        self._headroom += job.headroom
        self._prompts[job.prompt] += 1
        self.jobs[job.key] = job

    def grow(self, job: _Job) -> None:
        held = self._own_tokens(job)
        self.held += held - job.held
        job.held = held

    def remove(self, job: _Job) -> None:
        del self.jobs[job.key]
        self._prompts[job.prompt] -= 1
        if not self._prompts[job.prompt]:
            del self._prompts[job.prompt]
        self.held -= job.held + self._prompt_tokens(job)
        self._headroom -= job.headroom

    def _own_tokens(self, job: _Job) -> int:
        request = job.completion.request
        if self.capacity.preallocates:
            return request.most_tokens
        return len(request.response_ids) + len(job.completion.token_ids)

    def _prompt_tokens(self, job: _Job) -> int:
        """A prefix cache holds a prompt once for all of its samples."""
        if self.capacity.preallocates or job.prompt in self._prompts:
            return 0
        return len(job.completion.request.prompt_ids)

    def _headroom_for(self, job: _Job) -> int:
        if self.capacity.preallocates:
            return 0
        return min(_HEADROOM, job.completion.request.sampling.max_tokens - len(job.completion.token_ids))


class Engine:
    """Completes requests on a set of replicas.

    Every rank of a trainer has one, and calls `lead`, `load_weights`, `rest` and `close` in the same order. The rest
    is for rank 0, which polls inside `lead`. With `own_devices` it may instead poll from one thread of its own,
    while all ranks train and load weights.
    """

    def __init__(self, replicas: Replicas, version: int = 0) -> None:
        self.replicas = replicas
        self.version = version  # of the newest weights
        self.own_devices = replicas.own_devices
        self.slots = sum(capacity.sequences for capacity in replicas.capacities)
        self.cache_tokens = sum(capacity.tokens for capacity in replicas.capacities)
        self._occupancy = [_Occupancy(capacity) for capacity in replicas.capacities]
        self._open: dict[int, _Job] = {}  # by ticket
        self._running: dict[int, _Job] = {}  # by key
        self._waiting: list[tuple[int, int]] = []  # a heap of `_Job.order`, in which aborted tickets linger
        self._tickets = itertools.count()
        self._keys = itertools.count()
        self._lock = threading.RLock()

    @property
    def running(self) -> int:
        """How many requests are on a replica."""
        return len(self._running)

    @property
    def waiting(self) -> int:
        """How many open requests are on no replica."""
        return len(self._open) - len(self._running)

    def submit(self, requests: Sequence[Request], priority: int = 0) -> list[int]:
        """Queue requests, and return a ticket for each. The lowest priority goes first, and then the oldest."""
        with self._lock:
            tickets = []
            for request in requests:
                ticket = next(self._tickets)
                job = _Job(Completion(ticket, request), priority, hash(request.prompt_ids))
                self._open[ticket] = job
                heapq.heappush(self._waiting, job.order)
                tickets.append(ticket)
            return tickets

    def poll(self) -> list[Completion]:
        """Feed the replicas, take in their new tokens, and return the completions that have ended."""
        with self._lock:
            self._feed()
            if not self._running:
                return []
        self.replicas.wait()
        with self._lock:
            ended = self._take_in(self.replicas.advance())
            self._relieve()
            return ended

    def abort(self, tickets: Iterable[int]) -> list[Completion]:
        """Close requests, and return what they have so far, in the order of their tickets."""
        with self._lock:
            jobs = [self._open.pop(ticket) for ticket in sorted(set(tickets)) if ticket in self._open]
            self._drop([job for job in jobs if job.replica is not None])
            return [job.completion for job in jobs]

    def pause(self) -> list[Completion]:
        """Take every request off its replica until the next `poll`, and return a copy of what each has so far."""
        with self._lock:
            self._requeue(list(self._running.values()))
            return self.snapshot()

    def snapshot(self) -> list[Completion]:
        """Return a copy of what each open request has so far, in the order of their tickets."""
        with self._lock:
            return [job.completion.copy() for job in self._open.values()]

    def lead(self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0 and return its result there, while the other ranks serve its requests."""
        return self.replicas.lead(work)

    def load_weights(self, weights: Weights, version: int) -> None:
        """Switch to new weights. Running requests keep their cache, and their later tokens carry `version`."""
        self.replicas.load_weights(weights, version)
        self.version = version

    def rest(self) -> None:
        """Pause, and give the devices' memory back until the next `poll`. With `own_devices` it does nothing."""
        if self.own_devices:
            return
        with self._lock:
            self._requeue(list(self._running.values()))
            self.replicas.rest()

    def drop_weights(self) -> None:
        """Free the weights of an engine at rest, until `load_weights`. With `own_devices` it does nothing."""
        if not self.own_devices:
            self.replicas.drop_weights()

    def close(self) -> None:
        """End the replicas' processes, if they have any."""
        self.replicas.close()

    def _feed(self) -> None:
        """Start waiting requests in order, until the next one fits nowhere. None overtakes it, or it could starve."""
        fair_share = math.ceil(self.waiting / len(self._occupancy))
        started: dict[int, dict[int, Request]] = defaultdict(dict)
        previous: _Job | None = None
        while self._waiting:
            job = self._open.get(self._waiting[0][1])
            if job is not None:
                beside = _replica_to_share(job, previous)
                if beside is not None and len(started[beside]) >= fair_share:  # another replica would stand idle
                    beside = None
                replica = self._choose_replica(job, beside)
                if replica is None:
                    break
                self._place(job, replica)
                started[replica][job.key] = job.completion.remainder()
                previous = job
            heapq.heappop(self._waiting)
        for replica, requests in started.items():
            self.replicas.add(replica, requests)

    def _choose_replica(self, job: _Job, preferred: int | None) -> int | None:
        if preferred is not None and self._occupancy[preferred].has_room_for(job):
            return preferred
        with_room = [number for number, replica in enumerate(self._occupancy) if replica.has_room_for(job)]
        return max(with_room, key=lambda number: self._occupancy[number].free, default=None)

    def _take_in(self, outputs: list[Output]) -> list[Completion]:
        ended = []
        for output in outputs:
            job = self._running.get(output.key)
            if job is None:
                continue
            completion = job.completion
            completion.extend(output.token_ids, output.logprobs, output.version)
            if output.routes is not None:
                completion.add_routes(output.routes)
            if completion.finish:
                ended.append(completion)
                del self._open[completion.ticket]
                if output.ended:
                    self._unplace(job)
                else:  # the early stop on repetition, which vLLM does not know
                    self._drop([job])
            elif output.ended:
                raise StageError(f"A replica gave up a response after {len(completion.token_ids):,} tokens.")
            else:
                assert job.replica is not None
                self._occupancy[job.replica].grow(job)
        return ended

    def _relieve(self) -> None:
        """Where a cache has overflowed, put the request that came last back in the queue."""
        for replica in self._occupancy:
            while replica.overflows:
                self._requeue([max(replica.jobs.values(), key=lambda job: job.order)])

    def _requeue(self, jobs: list[_Job]) -> None:
        self._drop(jobs)
        for job in jobs:
            heapq.heappush(self._waiting, job.order)

    def _drop(self, jobs: list[_Job]) -> None:
        keys: dict[int, list[int]] = defaultdict(list)
        for job in jobs:
            keys[self._unplace(job)].append(job.key)
        for replica, own in keys.items():
            self.replicas.drop(replica, own)

    def _place(self, job: _Job, replica: int) -> None:
        job.replica = replica
        job.key = next(self._keys)
        self._running[job.key] = job
        self._occupancy[replica].add(job)

    def _unplace(self, job: _Job) -> int:
        """Strike a job from its replica's count, and return that replica."""
        replica = job.replica
        assert replica is not None
        self._occupancy[replica].remove(job)
        del self._running[job.key]
        job.replica = None
        return replica


def _replica_to_share(job: _Job, previous: _Job | None) -> int | None:
    """Return the replica that has just been given this job's prompt, if the prompt is long enough to matter.

    Samples of a short prompt are better scattered: they tend to be long together, and would load one replica.
    """
    request = job.completion.request
    is_long = len(request.prompt_ids) >= _WORTH_SHARING * request.sampling.max_tokens
    if previous is not None and previous.prompt == job.prompt and is_long:
        return previous.replica
    return None
