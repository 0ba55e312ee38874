"""Compares the two trainers' learning curves from learning.py, and draws them."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from longthink.evaluation.study_results import t_interval

Run = dict[str, Any]

# Where a curve has flattened, noise decides when it reaches a level. So the level lies on the way up.
SHARE_OF_GAIN = 0.8
LINES = {"longthink": ("longthink", "#0b6bcb"), "trl": ("TRL", "#c2570c")}


def over_seeds(runs: list[Run], key: str) -> list[tuple[float, ...]]:
    """Return the seeds' values at each checkpoint."""
    return list(zip(*(run[key] for run in runs), strict=True))


def mean_curve(runs: list[Run]) -> Run:
    means = {key: list(map(fmean, over_seeds(runs, key))) for key in ("responses", "seconds", "accuracy")}
    return {**means, "interval": list(map(t_interval, over_seeds(runs, "accuracy")))}


def seconds_to(level: float, curve: Run) -> float | None:
    """Return when a curve first rises to an accuracy, with straight lines between its checkpoints."""
    for (start, low), (end, high) in pairwise(zip(curve["seconds"], curve["accuracy"], strict=True)):
        if low < level <= high:
            return start + (end - start) * (level - low) / (high - low)
    return None


def compare(runs: dict[str, list[Run]]) -> dict[str, Any]:
    """Return the mean curves, their difference seed by seed, and each one's time to an accuracy that both reach.

    `ratio` is None if a trainer learnt nothing, and `agree_per_response` is None with a single seed.
    """
    curves = {name: mean_curve(own) for name, own in runs.items()}
    start = curves["trl"]["accuracy"][0]
    gain = min(curve["accuracy"][-1] for curve in curves.values()) - start
    level = start + SHARE_OF_GAIN * gain
    times = {name: seconds_to(level, curve) if gain > 0 else None for name, curve in curves.items()}

    pairs = zip(over_seeds(runs["longthink"], "accuracy"), over_seeds(runs["trl"], "accuracy"), strict=True)
    differences = [[ours - theirs for ours, theirs in zip(*pair, strict=True)] for pair in pairs]
    intervals = list(map(t_interval, differences))
    return {
        "ratio": times["trl"] / times["longthink"] if times["trl"] and times["longthink"] else None,
        "same_accuracy": level,
        "seconds_to_it": times,
        "ratio_per_response": curves["trl"]["seconds"][-1] / curves["longthink"]["seconds"][-1],
        "agree_per_response": all(low <= 0 <= high for low, high in intervals) if all(intervals) else None,
        "difference": {"mean": list(map(fmean, differences)), "interval": intervals},
        "curves": curves,
    }


def draw(result: dict[str, Any], file: Path) -> None:
    """Draw accuracy against responses and against time: each seed faintly, and the mean in bold."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_responses, by_time = figure.subplots(1, 2, sharey=True)
    for axes, key, label in (
        (by_responses, "responses", "responses sampled"),
        (by_time, "seconds", "seconds of training"),
    ):
        for name, (shown, colour) in LINES.items():
            for run in result["runs"][name]:
                axes.plot(run[key], run["accuracy"], color=colour, alpha=0.25, linewidth=1)
            curve = result["curves"][name]
            axes.plot(curve[key], curve["accuracy"], "o-", color=colour, linewidth=2, markersize=4, label=shown)
        axes.set(xlabel=label, xlim=(0, None), ylim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    by_responses.set_ylabel("held-out accuracy")
    by_responses.yaxis.set_major_formatter(PercentFormatter(1))
    by_responses.legend(frameon=False, loc="upper left")
    if result["ratio"]:
        times, level = result["seconds_to_it"], result["same_accuracy"]
        by_time.axhline(level, color="grey", linestyle=":", linewidth=1)
        summary = f"{level:.0%} after {times['longthink']:.0f} s, and with TRL after {times['trl']:.0f} s"
        by_time.text(0.98, 0.04, summary, transform=by_time.transAxes, horizontalalignment="right")
    settings = result["settings"]
    seeds = len(result["runs"]["trl"])
    figure.suptitle(f"GRPO on {Path(settings['model']).name}: {seeds} seeds and their mean", parse_math=False)
    figure.savefig(file, dpi=130)
