"""Finds a run from another terminal."""

from ..core.errors import InputError
from ..infra.runs import Run
from ..infra.workspace import Workspace
from .addresses import names_run
from .recipe_source import suggest


def find_runs(workspace: Workspace, ref: str | None) -> list[Run]:
    """The runs that a recipe's name or file, or an id, stands for: the live ones first, and then the newest."""
    runs = list(workspace.runs.newest_first())
    found = [run for run in runs if ref is None or names_run(ref, run)]
    if not found:
        fix = suggest(ref or "", {run.recipe for run in runs}, "Check LONGTHINK_HOME, and the folder that you are in.")
        raise InputError(f"The workspace {workspace.home} has no run{f' `{ref}`' if ref else 's'}.", fix=fix)
    return sorted(found, key=lambda run: run.status != "running")
