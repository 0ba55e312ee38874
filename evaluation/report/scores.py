"""Accuracy by stage: each model on one benchmark, paired with the model that it was trained from."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core.errors import InputError
from ..comparison import Comparison, compare
from ..results import SUMMARY, Result, read_results
from .steps import Step

COLOURS = 8  # as many as the style sheet has


@dataclass(frozen=True)
class Change:
    baseline: Result
    comparison: Comparison


@dataclass(frozen=True)
class Score:
    result: Result
    colour: int
    change: Change | None


@dataclass(frozen=True)
class Board:
    """One evaluation's results on one benchmark."""

    step: Step
    benchmark: str
    results: list[Result]
    scores: list[Score]  # all but the checkpoints that make a curve
    checkpoints: dict[str, dict[int, Result]]  # by training stage and step
    overall: Change | None  # the last of `scores` against the first

    @property
    def is_scaling(self) -> bool:
        return "scaling" in self.results[0].measures

    def similarity(self, a: Result, b: Result) -> float | None:
        found = a.measures["diversity"]
        across = {other["model"]: other["similarity"] for other in found["across"]}
        return found["similarity"] if a is b else across[self.results.index(b)]


def boards(steps: Sequence[Step]) -> list[Board]:
    by_name = {step.name: step for step in steps}
    colours: dict[str, int] = {}
    found = []
    for step in steps:
        if step.folder is None or not (step.folder / SUMMARY).is_file():
            continue
        by_benchmark: dict[str, list[Result]] = defaultdict(list)
        for result in read_results(step.folder, step.config.get("models", ()), step.config.get("benchmarks", ())):
            by_benchmark[result.benchmark].append(result)
        found += [_board(step, results, by_name, colours) for results in by_benchmark.values()]
    return found


def _board(step: Step, results: list[Result], steps: Mapping[str, Step], colours: dict[str, int]) -> Board:
    checkpoints = _checkpoint_curves(results)
    # A curve's last checkpoint stays in the table, unless the stage's own model is there to stand for it.
    named = {result.model for result in results}
    hidden = {
        result.model
        for stage, curve in checkpoints.items()
        for number, result in curve.items()
        if stage in named or number < max(curve)
    }
    shown = {result.model: result for result in results if result.model not in hidden}
    first, last = next(iter(shown.values())), next(reversed(shown.values()))
    scores = []
    for name, result in shown.items():
        baseline = next((shown[other] for other in _ancestors(name, step, steps) if other in shown), first)
        scores.append(Score(result, colours.setdefault(name, len(colours) % COLOURS), _change(baseline, result)))
    return Board(step, first.benchmark, results, scores, checkpoints, _change(first, last))


def _checkpoint_curves(results: Sequence[Result]) -> dict[str, dict[int, Result]]:
    curves: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        if address := re.fullmatch(r"(.+)@(\d+)", result.model):
            curves[address[1]][int(address[2])] = result
    return {stage: dict(sorted(curve.items())) for stage, curve in curves.items() if len(curve) > 1}


def trained_from(step: Step) -> str | None:
    """As the stage's config writes it."""
    start = step.config.get("continue_from") or step.config.get("model")
    return start if isinstance(start, str) and start in step.parents else None


def _ancestors(model: str, user: Step, steps: Mapping[str, Step]) -> Iterator[str]:
    while (maker := steps.get(user.parents.get(model, ""))) and (earlier := trained_from(maker)):
        yield earlier
        model, user = earlier, maker


def _change(baseline: Result, result: Result) -> Change | None:
    if baseline is result:
        return None
    try:
        return Change(baseline, compare(baseline, result))
    except InputError:  # no problem has a verdict from both, as with open-ended prompts
        return None
