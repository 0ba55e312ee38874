"""Say which stages would run and why. Nothing runs."""

import argparse

from ..flows import plan_recipe
from . import recipe_arguments
from .output import err, print_json, printable
from .tables import print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe_arguments.add_recipe(parser)
    recipe_arguments.add_selection(parser)


def run(args: argparse.Namespace) -> int:
    plan = plan_recipe(args.recipe, **recipe_arguments.chosen(args))
    by_fix: dict[str, list[str]] = {}
    for warning in plan.warnings:
        message, _, fix = warning.partition("\n")
        by_fix.setdefault(fix, []).append(message)
    for fix, messages in by_fix.items():
        err.print(
            printable("\n".join(["Warning: `run` would stop here.", *messages, fix])), style="yellow", soft_wrap=True
        )
    if args.json:
        print_json(plan.to_json())
    else:
        rows = ([name, stage.kind, stage.status, size(stage.memory), stage.why] for name, stage in plan.stages.items())
        print_table(["stage", "kind", "status", "model memory", "why"], rows)
    return 0
