"""Majority votes: over k samples (cons@k), and over as many samples as fit in a token budget."""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ..core.seeds import derive_seed
from .samples import Sample, by_problem, judged, summarise
from .statistics import mean

ORDERS = 64  # at least this many orders of a problem's samples are averaged


def can_vote(samples: Sequence[Sample]) -> bool:
    """False for code, instructions and any verifier that gives no short answer."""
    return any(s.vote is not None for s in samples) and all(s.vote is not None for s in samples if s.correct)


def running_votes(order: Sequence[Sample]) -> list[float]:
    """The vote's score after 0, 1, 2… samples. No answer is no vote, and a tie scores the share of it that is right."""
    tally: Counter[int] = Counter()
    scores, most, tied, right = [0.0], 0, 0, 0
    for sample in order:
        if sample.vote is not None:
            tally[sample.vote] += 1
            if tally[sample.vote] > most:
                most, tied, right = most + 1, 0, 0
            if tally[sample.vote] == most:
                tied, right = tied + 1, right + bool(sample.correct)
        scores.append(right / tied if tied else 0.0)
    return scores


def consensus_curve(samples: Sequence[Sample], ks: Sequence[int]) -> list[dict[str, Any]]:
    groups = by_problem(judged(samples))
    scores: dict[int, list[float]] = {k: [] for k in ks}
    for group in groups:
        votes = [running_votes(order) for order in _orders(group)]
        for k in ks:
            scores[k].append(mean([vote[min(k, len(group))] for vote in votes]))
    return [{"k": k, **summarise(groups, scores[k])} for k in ks]


def default_budgets(samples: Sequence[Sample]) -> list[int]:
    """Powers of two, so that models share points: from under one typical response to all of a problem's samples."""
    typical = max(mean([sample.tokens for sample in samples]), 1)
    count = max(sample.sample for sample in samples) + 1
    return [2**power for power in range(int(math.log2(typical)), math.ceil(math.log2(typical * count)) + 1)]


def budget_curve(samples: Sequence[Sample], budgets: Sequence[int]) -> list[dict[str, Any]]:
    """Sample until the budget is spent, drop the response that it cuts off, and vote.

    `exhausted` is the share of problems whose stored samples left room for another. There the score is a lower bound.
    """
    groups = by_problem(judged(samples))
    rows: dict[int, list[tuple[float, float, float]]] = {budget: [] for budget in budgets}
    for group in groups:
        runs = [(running_votes(order), list(accumulate(s.tokens for s in order))) for order in _orders(group)]
        total = sum(sample.tokens for sample in group)
        for budget in budgets:
            fits = [bisect_right(spent, budget) for _, spent in runs]
            score = mean([votes[fit] for (votes, _), fit in zip(runs, fits, strict=True)])
            rows[budget].append((score, mean(fits), float(total + total / len(group) <= budget)))
    curve = []
    for budget in budgets:
        scores, voters, exhausted = zip(*rows[budget], strict=True)
        curve.append(
            {"budget": budget, **summarise(groups, scores), "voters": mean(voters), "exhausted": mean(exhausted)}
        )
    return curve


def _orders(group: Sequence[Sample]) -> Iterator[list[Sample]]:
    # Every rotation of each shuffle, so that each sample takes each place equally often and cons@1 is avg@k exactly.
    shuffler = random.Random(derive_seed("votes", group[0].problem))
    for _ in range(math.ceil(ORDERS / len(group)) if len(group) > 2 else 1):
        order = shuffler.sample(list(group), len(group))
        yield from (order[start:] + order[:start] for start in range(len(order)))
