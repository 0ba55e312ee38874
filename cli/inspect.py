"""Show how a data file is read.

FILE may also be a folder, a glob pattern, a benchmark such as gsm8k, or a hub data set.
"""

import argparse
from collections import Counter

from ..data_pipeline.storage import as_row, count_reasons
from . import output, reading_arguments

_SHOWN, _SHOWN_AS_JSON = 5, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--all", action="store_true", help="show every problem, whole")
    reading_arguments.add_source(parser)


def run(args: argparse.Namespace) -> int:
    loaded = reading_arguments.read(args)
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
