"""Recipes: check them, plan them and run them as Prefect flows. Importing this loads neither Prefect nor MLflow."""

from .addresses import Resolved, resolve
from .comparing import Pairing, compare_models
from .evaluating import evaluate
from .lineage import Lineage, trace_lineage
from .planning import Plan, StagePlan, plan_recipe
from .recipe import Recipe, load_recipe
from .reporting import Report, write_report
from .running import RunResult, StageResult, run_recipe

__all__ = [
    "Lineage",
    "Pairing",
    "Plan",
    "Recipe",
    "Report",
    "Resolved",
    "RunResult",
    "StagePlan",
    "StageResult",
    "compare_models",
    "evaluate",
    "load_recipe",
    "plan_recipe",
    "resolve",
    "run_recipe",
    "trace_lineage",
    "write_report",
]
