"""One short module per stage kind: its config, and a `run` that calls the folders below."""

from .base import Inputs, Stage, StageConfig, stage
from .context import Context
from .kinds import find_stage

__all__ = ["Context", "Inputs", "Stage", "StageConfig", "find_stage", "stage"]
