"""Recipes: check them, plan them and run them as Prefect flows. Importing this loads neither Prefect nor MLflow."""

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
    "schedule_recipe",
    "serve_pool",
    "serve_ui",
    "start_schedule",
    "trace_lineage",
    "write_report",
]
