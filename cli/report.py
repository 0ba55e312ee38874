"""Write one self-contained HTML page about a run, and log it to MLflow.

REF is a recipe, a run, a stage, a digest or models:/name@alias. The page covers the newest run
that made or used it, and all that this run was made from.
"""

import argparse

from ..flows import write_report
from .output import out, print_json, printable, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("--out", metavar="FILE", help="by default RECIPE-report.html")
    parser.add_argument("--no-log", action="store_true", help="do not log the page to MLflow")


def run(args: argparse.Namespace) -> int:
    report = write_report(args.ref, args.out, log=not args.no_log)
    if report.warning:
        warn(f"Warning: {report.warning}")
    if args.json:
        print_json({"path": report.path.resolve(), "run_id": report.run_id})
    else:
        logged = f", and logged it to the MLflow run {report.run_id}" if report.run_id else ""
        out.print(printable(f"Wrote {report.path}{logged}."), soft_wrap=True)
    return 0
