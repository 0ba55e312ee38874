"""From rewards to advantages. Everything is float64, and carries no gradient."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def group_advantages(rewards: Sequence[float], kind: Literal["grpo", "dr_grpo", "rloo"]) -> Floats:
    """One advantage for each response to a prompt."""
    values = np.array(rewards, dtype=float)
    if values.min() == values.max():  # the mean of equal values may be off by a rounding error
        return np.zeros_like(values)
    centred = values - values.mean()
    if kind == "grpo":
        return centred / (values.std(ddof=1) + 1e-4)
    return centred * len(values) / (len(values) - 1) if kind == "rloo" else centred


def discounted_sums(values: Floats, discount: float) -> Floats:
    """At each place, that value plus the discounted ones after it."""
    from scipy.signal import lfilter

    return np.asarray(lfilter([1.0], [1.0, -discount], values[::-1]))[::-1]


def _next(values: Floats) -> Floats:
    return np.append(values[1:], 0.0)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """`values[t]` is read before token t, and the value after the last token is 0."""
    return discounted_sums(rewards + gamma * _next(values) - values, gamma * lam)


def rediscounted(rewards: Floats, own_gamma: float, gamma: float) -> Floats:
    """Rewards whose returns under `gamma` are those of `rewards` under `own_gamma`, so that one critic serves both."""
    returns = discounted_sums(rewards, own_gamma)
    return returns - gamma * _next(returns)


def critic_bonus(
    advantages: Floats,  # [tokens]
    head_values: Floats,  # [tokens, heads], each read before its token
    *,
    kappa: float,
    alpha: float,
) -> Floats:
    """CDE: the heads' disagreement on the state that a token leads to, capped so that no advantage changes sign."""
    return np.minimum(np.abs(advantages) / kappa, alpha * _next(head_values.std(axis=1)))


def whiten(advantages: Sequence[Floats]) -> list[Floats]:
    """To mean 0 and variance 1 over all the tokens of a batch."""
    tokens = np.concatenate(advantages)
    scale = np.sqrt((tokens.var(ddof=1) if len(tokens) > 1 else 0.0) + 1e-8)
    return [(response - tokens.mean()) / scale for response in advantages]
