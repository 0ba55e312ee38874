"""The processes that train together. With one process every call returns at once."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ...core.errors import InputError
from ...core.resources import Resources, zero_stage
from ..hardware import choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's `value`, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def from_first(self, work: Callable[[], T]) -> T:
        return self.broadcast(work() if self.is_first else None)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def join_world(resources: Resources) -> World:
    if resources.ranks % resources.sequence_parallel:
        raise InputError("`resources.sequence_parallel` has to divide `resources.ranks`.", fix="Raise `ranks`.")
    if zero_stage(resources) is None:
        return World()
    if "RANK" not in os.environ:
        raise InputError(
            "Training with DeepSpeed needs a launcher.", fix="Use `longthink run`, or start this with torchrun."
        )
    from .zero import start_deepspeed

    # The other ranks wait in a collective while rank 0 grades, which may take hours with a judge.
    start_deepspeed(choose_device(resources), timeout=timedelta(hours=24))
    return World(dist.get_rank(), dist.get_world_size())
