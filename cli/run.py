"""Run a recipe: every stage that is not cached.

Ctrl-C saves and stops, and the same command resumes.
"""

import argparse
import shlex

from ..flows import RunResult, run_recipe
from ..flows.model_card import headline
from ..infra.secrets import redact
from ..infra.workspace import Workspace
from . import recipe_arguments
from .output import out, print_json, printable
from .progress import RunProgress, duration
from .tables import print_accuracy, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe_arguments.add_recipe(parser)
    recipe_arguments.add_selection(parser)


def run(args: argparse.Namespace) -> int:
    with RunProgress() as progress:
        result = run_recipe(args.recipe, **recipe_arguments.chosen(args), on_event=progress)
    if args.json:
        print_json(result.to_json())
    else:
        print_result(result)
    return 0


def print_result(result: RunResult) -> None:
    rows = (
        [name, s.kind, s.status, duration(s.seconds) if s.seconds else "", s.digest[:12], headline(s.metrics, 3)]
        for name, s in result.stages.items()
    )
    out.print()
    print_table(["stage", "kind", "status", "time", "digest", "result"], rows)
    for name, stage in result.stages.items():
        print_accuracy(name, stage.metrics)
    lines = [f"\nDone in {duration(result.seconds)}."]
    if models := [(name, stage) for name, stage in result.stages.items() if stage.record.makes == "model"]:
        name, stage = models[-1]
        is_here = all((stage.path / file).exists() for file in stage.record.files)
        place = stage.path if is_here else f"{redact(Workspace().store.shelf.url)}/artifacts/{stage.digest}"
        lines.append(f"Model `{name}`: {place}")
    if result.registered:
        lines.append(f"Registered: {result.registered}")
    lines.append(
        f"`longthink report {shlex.quote(result.recipe)}` writes a page to share, and `longthink ui` opens MLflow."
    )
    out.print(printable("\n".join(lines)), soft_wrap=True)
