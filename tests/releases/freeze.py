"""Records what this version promises, for tests/test_releases.py. Run it once for each release."""

import argparse
import inspect
import json
import tarfile
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from longthink.cli.main import COMMANDS
from longthink.cli.recipes import list_settings
from longthink.flows import run_recipe
from longthink.stages.kinds import KINDS

RECIPE = {
    "name": "released",
    "stages": {
        "base": {"kind": "new_model", "layers": 1, "width": 8, "heads": 2},
        "raw": {"kind": "load", "generate": "digit_sum", "count": 24, "splits": {"test": 4}},
        "cold": {"kind": "sft", "traces": "raw", "steps": 2},
    },
}


def surface():
    """One line for each recipe key, flag, public name and parameter."""
    lines = {f"{kind}: {setting['name']}" for kind in ("recipe", *KINDS) for setting in list_settings(kind)}
    for command in COMMANDS:
        import_module(f"longthink.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
        lines |= {f"longthink {command} {flag}" for action in parser._actions for flag in action.option_strings}
    for init in Path(__file__).parents[2].glob("*/__init__.py"):
        package = import_module(f"longthink.{init.parent.name}".removesuffix(".api"))
        for name in getattr(package, "__all__", []):
            value = getattr(package, name)
            lines.add(f"{package.__name__}.{name}")
            if inspect.isfunction(value):
                lines |= {f"{package.__name__}.{name}({each})" for each in inspect.signature(value).parameters}
            fields = getattr(value, "model_fields", None) or getattr(value, "__dataclass_fields__", ())
            lines |= {f"{package.__name__}.{name}.{field}" for field in fields}
    return lines


def freeze(folder):
    folder.mkdir(exist_ok=True)
    (folder / "surface.txt").write_text("\n".join(sorted(surface())) + "\n")
    (folder / "recipe.json").write_text(json.dumps(RECIPE, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as home, tarfile.open(folder / "workspace.tar.xz", "w:xz") as archive:
        run_recipe(RECIPE, home=home)
        for path in [Path(home, "store"), *Path(home).glob("runs/*/run.json")]:
            archive.add(path, path.relative_to(home))


if __name__ == "__main__":
    freeze(Path(__file__).with_name(version("longthink")))
