"""Runs the sides of a comparison in turn, each in a fresh process, and prints medians with their spread."""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

Figures = dict[str, float]
Side = Callable[[argparse.Namespace], Figures]
_MARK = "figures: "


def parser_for(description: str | None, *, with_problems: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    if with_problems:
        parser.add_argument("--problems", default="gsm8k", help="a benchmark's name or a file")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the arithmetic")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every side")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side")
    parser.add_argument("--json", action="store_true", help="print JSON, with a top-level `ratio`")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    return parser


def serve_if_asked(arguments: argparse.Namespace, sides: Mapping[str, Side]) -> None:
    """In a child process, measure one side and exit."""
    if arguments.side:
        from longthink.modeling.hardware import tune_malloc

        tune_malloc(keep_freed=True)  # it speeds a peer up as well
        print(f"\n{_MARK}{json.dumps(sides[arguments.side](arguments))}", flush=True)
        sys.exit()


def figures_in(printed: str) -> Figures:
    """Read the figures out of what a side's process printed."""
    return json.loads(printed.rpartition(_MARK)[2].splitlines()[0])


def run_side(name: str, arguments: argparse.Namespace, *options: object) -> Figures:
    """Measure one side in a fresh process. `options` are added to this process's own command line."""
    command = [sys.executable, *sys.argv, "--side", name, *map(str, options)]
    environment = {**os.environ, "OMP_NUM_THREADS": str(arguments.threads)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode or _MARK not in done.stdout:
        sys.exit(f"{done.stderr[-3000:]}\nThe side `{name}` failed.")
    figures = figures_in(done.stdout)
    print(name, *options, figures, file=sys.stderr)
    return figures


def sweep_micro_batch(
    name: str, most: int, arguments: argparse.Namespace, *options: object, figure: str = "seconds"
) -> dict[int, Figures]:
    """Double a peer's micro-batch until it gets slower, and leave the fastest in `arguments`. Return every run.

    If `--peer-micro-batch` was given, nothing runs.
    """
    if arguments.peer_micro_batch:
        return {}
    runs: dict[int, Figures] = {}
    for size in (2**power for power in range(most.bit_length())):
        runs[size] = run_side(name, arguments, *options, "--peer-micro-batch", size)
        if size > 1 and runs[size][figure] > runs[size // 2][figure]:
            break
    arguments.peer_micro_batch = min(runs, key=lambda size: runs[size][figure])
    return runs


def alternate(names: Sequence[str], arguments: argparse.Namespace, *options: object) -> dict[str, dict[str, Figures]]:
    """Measure each side `--repeats` times, in turn, so that a drift in the machine's speed touches all alike."""
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for _ in range(arguments.repeats):
        for name in names:
            runs[name].append(run_side(name, arguments, *options))
    return spreads(runs)


def spreads(runs: Mapping[str, Sequence[Figures]]) -> dict[str, dict[str, Figures]]:
    """Return the median, the lowest and the highest of each side's figures."""

    def spread(values: list[float]) -> Figures:
        return {"median": median(values), "low": min(values), "high": max(values)}

    return {name: {key: spread([run[key] for run in done]) for key in done[0]} for name, done in runs.items()}


def ratio(results: dict[str, dict[str, Figures]], figure: str, over: str, under: str) -> float:
    return results[over][figure]["median"] / results[under][figure]["median"]


def show(headline: Mapping[str, Any], results: dict[str, dict[str, Figures]], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps({**headline, "sides": results, "settings": vars(arguments)}))
        return
    for name, figures in results.items():
        print(name)
        for key, value in figures.items():
            print(f"  {key:20}{value['median']:10.4g}  ({value['low']:.4g} to {value['high']:.4g})")
    for key, value in headline.items():
        print(f"{key}: {value:.3g}" if isinstance(value, float) else f"{key}: {value}")


def peak_gb() -> float:
    """Return the peak memory of the GPU where there is one, and otherwise of this process."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def model_folder(name: str) -> Path:
    from longthink.infra.hub.models import find_model

    if Path(name).is_dir():
        return Path(name)
    model = find_model(name)
    model.download()
    return model.folder
