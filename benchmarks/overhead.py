"""What the pipeline costs beside the work, against the Prefect and MLflow glue that one would otherwise write.

Both chain eight stages that do nothing, in a new folder, with no server set up. Each figure is a whole process.

    python benchmarks/overhead.py [--repeats 3]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from longthink.infra.workspace import NO_TELEMETRY

STAGES = 8

GLUE = f"""
import mlflow
from prefect import flow, task
from prefect.cache_policies import INPUTS

@task(cache_policy=INPUTS, persist_result=True)
def stage(number, previous):
    with mlflow.start_run(run_name=str(number), nested=True):
        mlflow.log_param("number", number)
        mlflow.log_metric("kept", 16)
    return number

@flow
def chain():
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    with mlflow.start_run():
        previous = None
        for number in range({STAGES}):
            previous = stage(number, previous)

chain()
"""


def recipe() -> str:
    stages: dict[str, dict[str, object]] = {"s0": {"kind": "load", "generate": "digit_sum", "count": 16}}
    for number in range(1, STAGES):
        stages[f"s{number}"] = {"kind": "mix", "problems": [f"s{number - 1}"], "seed": number}
    return json.dumps({"stages": stages})


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """Seconds on the clock, and on the CPU with all child processes."""
    unset = ("LONGTHINK_HOME", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in unset} | NO_TELEMETRY
    variables |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300"}
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, check=True, capture_output=True)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    times: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as name:
            folder, ours = Path(name), ("-m", "longthink")
            (folder / "recipe.yaml").write_text(recipe())
            (folder / "glue.py").write_text(GLUE)
            for case, arguments in (
                (("first run", "longthink"), (*ours, "run", "recipe.yaml")),
                (("first run", "glue"), ("glue.py",)),
                (("cached run", "longthink"), (*ours, "run", "recipe.yaml")),
                (("cached run", "glue"), ("glue.py",)),
                (("one stage again", "longthink"), (*ours, "run", "recipe.yaml", "--only", "s1")),
                (("plan", "longthink"), (*ours, "plan", "recipe.yaml")),
                (("--help", "longthink"), (*ours, "--help")),
            ):
                times.setdefault(case, []).append(measure(folder, *arguments))

    medians = {case: [statistics.median(column) for column in zip(*runs, strict=True)] for case, runs in times.items()}
    print("| | longthink, s (CPU s) | glue, s (CPU s) | ratio |\n|---|---|---|---|")
    for case in dict.fromkeys(case for case, _ in times):
        ours, glue = medians[case, "longthink"], medians.get((case, "glue"))
        peer = f"{glue[0]:.1f} ({glue[1]:.1f}) | {ours[0] / glue[0]:.2f}" if glue else " | "
        print(f"| {case} | {ours[0]:.2f} ({ours[1]:.2f}) | {peer} |")


if __name__ == "__main__":
    main()
