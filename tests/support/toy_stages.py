"""A user's stages that load no model, so that tests of the cache and of faults are quick."""

import os
import time
from pathlib import Path
from typing import Annotated

from longthink.core import LocalFile, ProblemsRef, Stopped, Unkeyed
from longthink.stages import StageConfig, stage

FILE = __file__


class TextConfig(StageConfig):
    text: str = ""
    file: LocalFile | None = None
    after: list[ProblemsRef] = []  # noqa: RUF012
    unused: int = 0  # changes the key and not the bytes
    random: bool = False
    gate: Annotated[str | None, Unkeyed()] = None  # it touches GATE.PID, and waits until GATE exists
    fault: Annotated[str | None, Unkeyed()] = None


@stage(TextConfig, makes="problems")
def text(config, inputs, context):
    if config.gate:
        context.report.metrics(1, {"pass@8": 0.25})
        Path(f"{config.gate}.{os.getpid()}").touch()
        while not Path(config.gate).exists():
            time.sleep(0.02)
        context.report.metrics(2, {"pass@8": 0.5})
    if config.fault == "raise":
        raise ValueError(f"refused {os.environ.get('TOY_API_KEY')}")
    if config.fault == "die":
        os.kill(os.getpid(), 9)
    if config.fault == "disk":
        Path("/dev/full").write_text("x")
    print("printed by the stage", os.environ.get("TOY_API_KEY", ""))
    parts = [(inputs[name].path / "text").read_text() for name in config.after]
    parts += [Path(config.file).read_text() if config.file else "", config.text, os.urandom(8).hex() * config.random]
    (context.out / "text").write_text("".join(parts))
    return {"length": len("".join(parts))}


@stage(TextConfig, makes="model")
def model(config, inputs, context):
    (context.out / "config.json").write_text("{}")
    (context.out / "text").write_text(config.text)


class CountConfig(StageConfig):
    steps: int


@stage(CountConfig, makes="problems", holds="training")
def count(config, inputs, context):
    """Saves only when it is asked to stop, and goes on for ever unless it has resumed."""
    saved = context.work / "saved"
    first = int(saved.read_text()) if saved.exists() else 0
    step = 0
    while not first:
        step += 1
        context.report.progress(step, config.steps, "steps")
        time.sleep(0.05)
        if context.report.stop_requested:
            saved.write_text(str(step))
            raise Stopped("Stopped and saved.")
    (context.out / "text").write_text("counted")
    return {"resumed_after": first}


class TallyConfig(StageConfig):
    steps: Annotated[str, Unkeyed()]  # a file, which gets the step that each attempt starts from


@stage(TallyConfig, makes="problems")
def tally(config, inputs, context):
    """Saves at every step, and goes on until there is a file STEPS.enough."""
    saved = context.work / "saved"
    first = step = int(saved.read_text()) if saved.exists() else 0
    print("from step", first)
    with Path(config.steps).open("a") as starts:
        print(first, file=starts)
    while not Path(f"{config.steps}.enough").exists():
        step += 1
        (context.out / "saved").write_text(str(step))
        (context.out / "saved").replace(saved)
        context.report.progress(step, 10**6, "steps")
        time.sleep(0.2)
        if context.report.stop_requested:
            raise Stopped("Stopped and saved.")
    (context.out / "text").write_text("tallied")
    return {"first": first}


def toy(function="text", **settings):
    return {"kind": f"{FILE}:{function}", **settings}
