"""The wheel, built and installed away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]  # by package
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def build_wheel(folder):
    """From a copy, since setuptools leaves a `build/` behind, whose stale files enter the next wheel."""
    source = folder / "source"
    for name in FOLDERS.values():
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*_PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install_wheel(wheel, folder):
    """Returns the new environment's site-packages. It borrows this one's libraries, but not its editable install."""
    venv.create(folder, symlinks=True)
    subprocess.run([*_PIP, "--python", folder / "bin/python", "install", "--no-deps", "--no-index", wheel], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # a .pth file in that folder is not read
    return site
