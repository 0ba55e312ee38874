"""The papers' reward terms, as plain functions."""

import math
from collections.abc import Sequence

from .reward_settings import CosineReward, LengthReward, PerplexityBonus


def cosine_fall(progress: float) -> float:
    """From 1 at progress 0, to 0 at progress 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def cosine_reward(credit: float, length: int, limit: int, settings: CosineReward) -> float:
    """`credit` is 1 for a right answer and 0 for a wrong one."""
    if length >= limit - settings.margin:
        return settings.at_limit
    fall = cosine_fall(length / limit)
    right, wrong = (end + (start - end) * fall for start, end in (settings.right, settings.wrong))
    return wrong + (right - wrong) * credit


def length_reward(text: str, tokens: int, settings: LengthReward) -> float:
    length = tokens if settings.unit == "tokens" else len(text.partition("\\boxed")[0]) / 4
    return -settings.scale / max(length, 1)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    return -min(max((length - (limit - buffer)) / buffer, 0.0), 1.0)


def repeated_tokens(ids: Sequence[int], size: int) -> list[bool]:
    """For each token, whether it lies inside an n-gram that came earlier. First occurrences are free."""
    repeated, seen, marked_until = [False] * len(ids), set(), 0
    for start in range(len(ids) - size + 1):
        gram = tuple(ids[start : start + size])
        if gram in seen:
            for place in range(max(start, marked_until), start + size):
                repeated[place] = True
            marked_until = start + size
        seen.add(gram)
    return repeated


def process_score(steps: Sequence[bool], gold_steps: int) -> float:
    """A step left out is an error too, or showing no work would earn the most."""
    expected = gold_steps or len(steps)
    errors = steps.count(False) + max(expected - len(steps), 0)
    return max(0.0, 1 - errors / expected) if expected else 0.0


def bonus_weight(settings: PerplexityBonus, progress: float) -> float:
    progress = min(progress, 1.0)
    shapes = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": cosine_fall(progress),
        "staircase": float(progress < settings.drop_at),
    }
    return settings.weight * shapes[settings.schedule]


def perplexity_bonus(reward: float, surprisal: float, settings: PerplexityBonus) -> tuple[float, bool]:
    """CDE's bonus before its weight, and whether the cap decided it."""
    cap, bonus = abs(reward) / settings.kappa, settings.alpha * surprisal
    return min(cap, bonus), bonus > cap
