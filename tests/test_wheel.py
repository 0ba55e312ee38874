"""What the wheel holds and asks for. tests/test_manual.py runs a recipe from it."""

import ast
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.wheel import FOLDERS, PROJECT, ROOT, build_wheel

pytestmark = pytest.mark.slow
NOT_DECLARED = {
    "vllm": "it has an environment of its own",
    "liger_kernel": "used only where it is installed",
}


def test_the_wheel_holds_every_file_of_the_source_under_one_name(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}

    source = {
        f"{package.replace('.', '/')}/{file.relative_to(ROOT / folder)}"
        for package, folder in FOLDERS.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {"longthink/recipes/toy/code.jsonl", "longthink/evaluation/report/page.css"} < source
    assert held == source
    assert {init.parent.name for init in ROOT.glob("*/__init__.py")} == set(FOLDERS.values())


def test_git_ignores_none_of_the_source():
    """Such a file is in a wheel built here, and missing from an install by git URL."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    command = ["git", "ls-files", "--others", "--ignored", "--exclude-standard", *FOLDERS.values()]

    ignored = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()

    assert [name for name in ignored if "__pycache__" not in name] == []


def test_every_library_that_the_source_imports_is_declared():
    project = PROJECT["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in [*project["dependencies"], *extras]}
    providers, imported = packages_distributions(), set()
    for file in (file for folder in FOLDERS.values() for file in (ROOT / folder).rglob("*.py")):
        names = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module.partition(".")[0])
        # A script that runs outside the package imports its neighbours by their bare names.
        imported |= {
            name for name in names if not (file.parent.name == "inside" and (file.parent / f"{name}.py").exists())
        }

    libraries = imported - sys.stdlib_module_names - NOT_DECLARED.keys() - {"longthink"}

    assert "torch" in libraries
    assert [
        name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ] == []
