"""Run a study: arms × seeds over a recipe, with means, intervals and paired differences.

Stages that arms or seeds have in common run once. Ctrl-C saves and stops, and the same command resumes.
With no STUDY, list the bundled ones.
"""

import argparse
from typing import Any

from ..core.errors import InputError
from ..evaluation import study_tables
from ..evaluation.formatting import counted
from ..flows.recipe.catalog import bundled_studies
from ..flows.recipe.yaml_tree import read_yaml
from ..flows.studies import StudyResult, run_study
from ..flows.studies.runner import plan_study
from .output import err, out, print_json, printable
from .progress import RunProgress
from .tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", nargs="?", help="a YAML file, or a bundled study's name")
    parser.add_argument("--size", help="one of the study's `sizes`, or of its recipe's if it has none")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting of every arm's recipe"
    )
    parser.add_argument("--seeds", help="a count such as 5, or a list such as 0,1,2 or [7]")
    parser.add_argument("--arm", action="append", default=[], metavar="NAME", help="run only these arms")
    parser.add_argument("--jobs", type=int, metavar="N", help="stages at once; they divide this machine's cores")
    parser.add_argument("--pool", help="send the stages that name no pool to the workers of this one")
    parser.add_argument("--dry-run", action="store_true", help="say what would run, and what is shared or cached")
    parser.add_argument("--out", metavar="DIR", help="for the table and the page (default: NAME-study)")


def run(args: argparse.Namespace) -> int:
    if args.study is None:
        return _list(args.json)
    chosen = {
        "size": args.size,
        "overrides": args.set,
        "seeds": _seeds(args.seeds),
        "arms": args.arm,
        "jobs": args.jobs,
        "pool": args.pool,
    }
    if args.dry_run:
        return _dry_run(args.study, chosen, args.json)
    with RunProgress(counts=True) as progress:
        result = run_study(args.study, **chosen, out=args.out, on_event=progress)
    if args.json:
        print_json(result.to_json())
    else:
        _print_result(result)
    for fault in study_tables.faults(result):
        err.print(printable(fault), style="red", soft_wrap=True)
    return 1 if result.failed else 0


def _seeds(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        return int(text) if text.isdecimal() else [int(seed) for seed in text.strip("[],").split(",")]
    except ValueError:
        fix = "Give a count such as 5, or a list such as 0,1,2."
        raise InputError(f"`--seeds` cannot be `{text}`.", fix=fix) from None


def _list(as_json: bool) -> int:
    found = {name: (str(read_yaml(file).get("description") or ""), file) for name, file in bundled_studies().items()}
    if as_json:
        print_json({"studies": {name: {"description": text, "file": file} for name, (text, file) in found.items()}})
    else:
        print_table(["study", "description"], ([name, " ".join(text.split())] for name, (text, _) in found.items()))
    return 0


def _dry_run(study: str, chosen: dict[str, Any], as_json: bool) -> int:
    loaded, joined, plan = plan_study(study, **chosen)
    for warning in plan.warnings:
        err.print(printable(f"Warning: the study would stop here.\n{warning}"), style="yellow", soft_wrap=True)
    stages = {
        name: {"kind": stage.kind, "status": stage.status, "runs": len(joined.users[name]), "why": stage.why}
        for name, stage in plan.stages.items()
    }
    arms = list(dict.fromkeys(trial.arm.name for trial in joined.trials))
    if as_json:
        print_json(
            {"study": loaded.name, "arms": arms, "seeds": loaded.seeds, "stages": stages, "warnings": plan.warnings}
        )
        return 0
    print_table(["stage", "kind", "status", "runs", "why"], ([name, *facts.values()] for name, facts in stages.items()))
    due = sum(stage["status"] == "run" for stage in stages.values())
    shared = sum(stage["runs"] > 1 for stage in stages.values())
    size = f"{counted(len(arms), 'arm')} × {counted(len(loaded.seeds), 'seed')}"
    out.print(f"\n{size}: {counted(len(stages), 'stage')}, {shared} shared, {len(stages) - due} cached, {due} to run.")
    return 0


def _print_result(result: StudyResult) -> None:
    for table in study_tables.tables(result):
        out.print()
        print_table(table.header, table.rows, table.title)
    lines = ["", *study_tables.notes(result), f"The page is {result.files['page']}, with the tables beside it."]
    out.print(printable("\n".join(lines)), soft_wrap=True)
