"""Start a recipe of your own, which runs as it is."""

import argparse
import shlex

from ..flows import init_recipe
from .output import out, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", default="recipe.yaml", help="the new file, or its folder")
    parser.add_argument("--data", metavar="FILE", help="your problems; without it, generated ones")
    parser.add_argument("--test", metavar="FILE", help="your test problems; without it, a tenth is held out")
    parser.add_argument("--model", help="a hub id or a folder")
    parser.add_argument("--from", dest="like", metavar="RECIPE", help="start from a bundled recipe")


def run(args: argparse.Namespace) -> int:
    file = init_recipe(args.path, like=args.like, model=args.model, data=args.data, test=args.test)
    if args.json:
        print_json({"recipe": file.resolve()})
    else:
        out.print(printable(f"Wrote {file}. Next: longthink run {shlex.quote(str(file))}"), soft_wrap=True)
    return 0
