"""Recipes: check them, plan them and run them as Prefect flows. Importing this loads neither Prefect nor MLflow."""

from .addresses import Resolved, resolve
from .lineage import Lineage, trace_lineage
from .planning import Plan, StagePlan, plan_recipe
from .recipe import Recipe, load_recipe
from .running import RunResult, StageResult, run_recipe

__all__ = [
    "Lineage",
    "Plan",
    "Recipe",
    "Resolved",
    "RunResult",
    "StagePlan",
    "StageResult",
    "load_recipe",
    "plan_recipe",
    "resolve",
    "run_recipe",
    "trace_lineage",
]
