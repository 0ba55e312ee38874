"""A folder imports only from the rows below its own, and each large library stays in its one place."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROWS = [
    ["cli"],
    ["flows"],
    ["stages"],
    ["training", "evaluation", "data_pipeline"],
    ["verifiers"],
    ["modeling"],
    ["infra"],
    ["core", "recipes"],
]
ROW = {folder: number for number, folders in enumerate(ROWS) for folder in folders}
HOMES = {
    "prefect": "flows/",
    "mlflow": "infra/mlflow_adapter.py",
    "deepspeed": "modeling/backends/",
    "vllm": "modeling/engines/vllm",
}
TORCH_FREE = ("core/", "infra/", "flows/", "cli/")


def imported(path, source):
    """Every module that it imports, at its top or inside a function. Our own start with a dot: `.core`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            package = [*path.split("/")[: -node.level], *filter(None, (node.module or "").split("."))]
            yield from (f".{[*package, alias.name][0]}" for alias in node.names)


def breaches(path, source):
    folder = path.partition("/")[0]
    for name in imported(path, source):
        if name.startswith("."):
            allowed = name[1:] == folder or ROW[name[1:]] > ROW[folder]
        else:
            is_absolute = name == "longthink" or name in ROW
            is_heavy = name in ("torch", "transformers") and path.startswith(TORCH_FREE)
            allowed = path.startswith(HOMES.get(name, "")) and not is_absolute and not is_heavy
        if not allowed:
            yield f"{path} imports {name}"


def test_the_source_keeps_the_rules():
    files = [file for folder in ROW for file in (ROOT / folder).rglob("*.py")]

    found = [breach for file in files for breach in breaches(file.relative_to(ROOT).as_posix(), file.read_bytes())]

    assert len(files) > 100
    assert found == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("core/problem.py", "from ..infra.store import Store"),
        ("training/rl/loop.py", "def f():\n    from ... import evaluation"),
        ("stages/sft.py", "import prefect.tasks"),
        ("flows/tracking.py", "from mlflow import MlflowClient"),
        ("core/seeds.py", "import torch"),
        ("cli/run.py", "from longthink.flows import run_recipe"),
    ],
)
def test_a_breach_is_found(path, source):
    assert len(list(breaches(path, source))) == 1
