"""One self-contained HTML page about a run."""

from .page import render
from .steps import Step

__all__ = ["Step", "render"]
