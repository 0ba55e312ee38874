"""Is B better than A? A paired answer, problem by problem."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..core.errors import InputError
from ..core.settings import flatten
from .length import band
from .results import Result, verdicts_of
from .samples import Sample, by_problem, judged, share_right
from .statistics import mean, paired_difference


@dataclass(frozen=True)
class Flip:
    """A problem whose share of right samples changed."""

    problem_id: str
    question: str
    gold: str | None
    a: float
    b: float


@dataclass(frozen=True)
class Comparison:
    """Accuracies are on the problems that both have, and `difference` is B less A."""

    problems: int
    a: float
    b: float
    difference: float
    interval: tuple[float, float]
    standard_error: float | None
    p_value: float
    significant: bool
    verdict: Literal["better", "worse", "noise"]  # of B
    gained: list[Flip]  # largest change first
    lost: list[Flip]
    by_length: list[dict[str, Any]]  # the same comparison in bands of context length, as for YaRN on and off
    protocol_differences: dict[str, tuple[Any, Any]]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare(a: Result, b: Result) -> Comparison:
    """Pair two results by the text of their problems. `verdict == "worse"` is a significant regression of B."""
    first, second = _judged_problems(a), _judged_problems(b)
    pairs = [(group, second[problem]) for problem, group in first.items() if problem in second]
    if not pairs:
        raise InputError(
            f"`{a.model}` on `{a.benchmark}` and `{b.model}` on `{b.benchmark}` have no judged problem in common.",
            fix="Evaluate both models on the same benchmark.",
        )
    scores = [Flip(x[0].problem_id, x[0].question, x[0].gold, share_right(x), share_right(y)) for x, y in pairs]
    difference = paired_difference([score.b - score.a for score in scores], [x[0].cluster for x, _ in pairs])
    flips = sorted(scores, key=lambda score: -abs(score.b - score.a))
    differences = protocol_differences(a.protocol, b.protocol)

    warnings = [
        f"The protocols differ in {name}: {json.dumps(x)} against {json.dumps(y)}."
        for name, (x, y) in differences.items()
    ]
    if len(pairs) < max(len(first), len(second)):
        warnings.append(f"Only the {len(pairs):,} shared problems count; A has {len(first):,} and B {len(second):,}.")
    if regraded := sum(x[0].gold != y[0].gold for x, y in pairs):
        warnings.append(f"The reference answer differs on {regraded:,} of the problems.")
    for label, result in (("A", a), ("B", b)):
        samples = verdicts_of(result)
        if unjudged := len(samples) - len(judged(samples)):
            warnings.append(f"{unjudged:,} of {label}'s {len(samples):,} samples have no verdict.")

    return Comparison(
        problems=len(pairs),
        a=mean([score.a for score in scores]),
        b=mean([score.b for score in scores]),
        difference=difference.mean,
        interval=difference.interval,
        standard_error=difference.standard_error,
        p_value=difference.p_value,
        significant=difference.significant,
        verdict="noise" if not difference.significant else "better" if difference.mean > 0 else "worse",
        gained=[flip for flip in flips if flip.b > flip.a],
        lost=[flip for flip in flips if flip.b < flip.a],
        by_length=_by_length(pairs),
        protocol_differences=differences,
        warnings=warnings,
    )


def protocol_differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """By dotted name. Another seed is another draw under the same protocol, so it is no difference."""
    first, second = dict(flatten(a)), dict(flatten(b))
    names = [name for name in first | second if name != "seed" and first.get(name) != second.get(name)]
    return {name: (first.get(name), second.get(name)) for name in names}


def _by_length(pairs: list[tuple[list[Sample], list[Sample]]]) -> list[dict[str, Any]]:
    # A problem's band comes from both models' samples, so that each band compares the same problems.
    bands: dict[tuple[int, int], list[tuple[float, float, str]]] = defaultdict(list)
    for x, y in pairs:
        length = mean([mean([sample.context_tokens for sample in group]) for group in (x, y)])
        bands[band(length)].append((share_right(x), share_right(y), x[0].cluster))
    rows = []
    for limits, members in sorted(bands.items()):
        a, b, clusters = zip(*members, strict=True)
        difference = paired_difference([y - x for x, y, _ in members], clusters, draws=20_000)
        row = {"tokens": limits, "problems": len(members), "a": mean(a), "b": mean(b)}
        rows.append({**row, "difference": difference.mean, "interval": difference.interval})
    return rows


def _judged_problems(result: Result) -> dict[str, list[Sample]]:
    return {group[0].problem: group for group in by_problem(judged(verdicts_of(result)))}
