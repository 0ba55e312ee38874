"""The versions of the libraries that a manifest notes."""

import contextlib
import functools
import os
import subprocess
import sys
from importlib import metadata

VLLM_PYTHON = "LONGTHINK_VLLM_PYTHON"
_LIBRARIES = ("longthink", "torch", "transformers", "peft", "deepspeed", "vllm", "math-verify", "reasoning-gym")


@functools.cache
def library_versions(vllm_python: str | None = None) -> dict[str, str]:
    """vLLM may live in an environment of its own."""
    versions = {"python": sys.version.split()[0]}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    python = vllm_python or os.environ.get(VLLM_PYTHON)
    return versions | ({"vllm": found} if python and (found := version_in(python, "vllm")) else {})


def version_in(python: str, library: str) -> str | None:
    code = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
    try:
        return (
            subprocess.run([python, "-I", "-c", code, library], capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:
        return None
