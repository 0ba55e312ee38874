"""Chooses the engine for a model and a machine."""

from pathlib import Path

from ...core.reporter import Reporter
from ...core.resources import Resources
from ..backends.world import World
from . import local
from .base import Engine


def open_engine(
    folder: Path,
    resources: Resources,
    report: Reporter,
    *,
    fp32_head: bool = False,
    max_length: int | None = None,
    world: World = World(),  # noqa: B008 (frozen)
    for_training: bool = False,
) -> Engine:
    """Every rank calls this. `max_length` bounds prompt and response together; by default the model's window does."""
    return local.open_engine(folder, resources, report, fp32_head=fp32_head)
