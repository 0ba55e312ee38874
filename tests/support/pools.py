"""Real `longthink worker` processes."""

import contextlib
import os
import uuid

from .commands import Command


def new_pool(name):
    """Tests share one Prefect server, and must not take each other's stages."""
    return f"{name}.{uuid.uuid4().hex[:6]}"


@contextlib.contextmanager
def worker(pool, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with Command("worker", "--pool", pool, "--json", env=environment) as command:
        command.read_json()  # by now the pool exists
        yield command
