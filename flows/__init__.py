"""Recipes: check them, plan them and run them as Prefect flows. Importing this loads neither Prefect nor MLflow."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .addresses import Resolved, resolve
    from .comparing import Pairing, compare_models
    from .evaluating import evaluate
    from .garbage import collect_garbage
    from .lineage import Lineage, trace_lineage
    from .nightly import Night, run_nightly
    from .planning import Plan, StagePlan, plan_recipe
    from .recipe import Recipe, load_recipe
    from .reporting import Report, write_report
    from .running import RunResult, StageResult, run_recipe
    from .schedules import Schedule, list_schedules, pause_schedule, remove_schedule, schedule_recipe, start_schedule
    from .serving import serve_pool, serve_ui
    from .starting import init_recipe, list_recipes
    from .studies import StudyResult, run_study

__all__ = [
    "Lineage",
    "Night",
    "Pairing",
    "Plan",
    "Recipe",
    "Report",
    "Resolved",
    "RunResult",
    "Schedule",
    "StagePlan",
    "StageResult",
    "StudyResult",
    "collect_garbage",
    "compare_models",
    "evaluate",
    "init_recipe",
    "list_recipes",
    "list_schedules",
    "load_recipe",
    "pause_schedule",
    "plan_recipe",
    "remove_schedule",
    "resolve",
    "run_nightly",
    "run_recipe",
    "run_study",
    "schedule_recipe",
    "serve_pool",
    "serve_ui",
    "start_schedule",
    "trace_lineage",
    "write_report",
]

# Searched in this order on first use, so that a command, or a stage's process, loads little that it does not need.
_MODULES = (
    "addresses",
    "lineage",
    "recipe",
    "starting",
    "planning",
    "running",
    "garbage",
    "serving",
    "nightly",
    "schedules",
    "evaluating",
    "comparing",
    "reporting",
    "studies",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f".{module}", __name__), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
