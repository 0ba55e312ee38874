"""Show how a data file is read.

FILE may also be a folder, a glob pattern, a benchmark such as gsm8k, or a hub data set.
"""

import argparse
from collections import Counter
from typing import Any

from ..core.errors import InputError
from ..data_pipeline import load_problems
from ..data_pipeline.loading import Loaded
from ..data_pipeline.storage import as_row, count_reasons
from . import output

_SHOWN, _SHOWN_AS_JSON = 5, 20
_READING_FLAGS = "transform verifier limit split subset sheet encoding delimiter format first_choice decimal_comma"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--all", action="store_true", help="show every problem, whole")
    add_reading_arguments(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading", "each is also a setting of the `load` stage; most files need none")
    group.add_argument(
        "--column", action="append", default=[], metavar="ROLE=NAME", help="name a column, as in question=Frage"
    )
    group.add_argument("--transform", metavar="FILE.py:FUNCTION", help="your function from row to row")
    group.add_argument("--verifier", metavar="NAME", help="for every row, in place of the one its layout implies")
    group.add_argument("--drop-broken", action="store_true", help="set broken rows aside and go on")
    group.add_argument("--limit", type=int, metavar="N", help="stop after N problems")
    group.add_argument("--split", metavar="NAME", help="of a benchmark, a hub data set or a folder")
    group.add_argument("--subset", metavar="NAME", help="of a hub data set")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook")
    group.add_argument("--encoding", metavar="NAME", help="such as gb18030")
    group.add_argument("--delimiter", metavar="CHARACTER", help="between the cells of a table")
    group.add_argument(
        "--format", choices=["json", "table", "text", "document"], help="where the content does not tell"
    )
    group.add_argument("--first-choice", type=int, choices=[0, 1], help="the number of the first option")
    group.add_argument(
        "--decimal-comma", action=argparse.BooleanOptionalAction, help="read the answer 1.234,5 as 1234.5"
    )


def read(args: argparse.Namespace) -> Loaded:
    columns: dict[str, Any] = {}
    for entry in args.column:
        role, equals, name = entry.partition("=")
        if not equals or not name:
            raise InputError(f"`--column {entry}` names no column.", fix="Write it as `--column question=NAME`.")
        earlier = columns.get(role, [])
        columns[role] = [*([earlier] if isinstance(earlier, str) else earlier), name] if earlier else name
    options = {name: value for name in _READING_FLAGS.split() if (value := getattr(args, name)) is not None}
    loaded = load_problems(args.file, columns=columns, broken_rows="drop" if args.drop_broken else "stop", **options)
    print_notes(loaded)
    return loaded


def print_notes(loaded: Loaded) -> None:
    for note in loaded.notes:
        output.err.print(output.printable(note), style="yellow", soft_wrap=True)


def run(args: argparse.Namespace) -> int:
    loaded = read(args)
    problems = loaded.problems
    verifiers = dict(Counter(problem.verifier or "none" for problem in problems).most_common())
    traces, dropped = sum(problem.is_trace for problem in problems), count_reasons(loaded.dropped)
    if args.json:
        output.print_json(
            {
                "rows": len(problems),
                "columns": loaded.columns,
                "roles": loaded.roles,
                "verifiers": verifiers,
                "traces": traces,
                "dropped": dropped,
                "notes": loaded.notes,
                "problems": [as_row(problem) for problem in (problems if args.all else problems[:_SHOWN_AS_JSON])],
            }
        )
        return 0

    used = {name.partition(".")[0] for names in loaded.roles.values() for name in names}
    _show("problems", f"{len(problems):,}, of which {traces:,} can serve as traces")
    _show("verifiers", ", ".join(f"{name} ({count:,})" for name, count in verifiers.items()))
    _show("columns", ", ".join(f"{role} ← {' + '.join(names)}" for role, names in loaded.roles.items()))
    _show("metadata", ", ".join(name for name in loaded.columns if name not in used and name in problems[0].metadata))
    _show("dropped", ", ".join(f"{reason} ({count:,})" for reason, count in dropped.items()))
    for problem in problems if args.all else problems[:_SHOWN]:
        output.out.print()
        _show("history", f"{len(problem.history)} earlier turn(s)" if problem.history else None)
        for name in ("question", "reasoning", "conclusion", "answer"):
            text = getattr(problem, name) or ""
            shown = text if args.all or len(text) <= 400 else f"{text[:280]} … {text[-110:]}"
            _show(name if problem.question else "text", shown)
    return 0


def _show(label: str, text: str | None) -> None:
    if text:
        output.out.print(f"{label:<11}", style="bold", end="")
        output.out.print(output.printable(text).replace("\n", "\n" + " " * 11), soft_wrap=True)
