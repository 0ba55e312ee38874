"""Write a recipe for your problems and model, sized for this machine.

It says how it read the data and what it chose. Rows that cannot be used are left out, and counted.
"""

import argparse
import shlex

from ..flows import init_recipe
from . import reading_arguments
from .output import out, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", default="recipe.yaml", help="the new file, or its folder")
    parser.add_argument("--data", metavar="FILE", help="your problems; without it, generated ones")
    parser.add_argument("--test", metavar="FILE", help="your test problems; without it, some are held out")
    parser.add_argument("--model", help="a hub id or a folder; by default SmolLM2-135M-Instruct")
    parser.add_argument("--from", dest="like", metavar="RECIPE", help="start from a bundled recipe")
    reading_arguments.add_source(parser)


def run(args: argparse.Namespace) -> int:
    notes: list[str] = []
    given = {name: getattr(args, name) for name in ("like", "model", "data", "test")}
    file = init_recipe(args.path, **given, reading=reading_arguments.chosen(args), on_note=notes.append)
    if args.json:
        print_json({"recipe": file.resolve(), "notes": [note.strip() for note in notes]})
    else:
        lines = [*notes, f"Wrote {file}. Next: longthink run {shlex.quote(str(file))}"]
        out.print(printable("\n".join(lines)), soft_wrap=True)
    return 0
