"""A task that gives UloRL's mask what it needs: near-certain tokens that may change at no cost, and lasting failures.

4031=<think>letmethinkthisthrough</think>\\boxed{03}

The reasoning is filler, which nothing checks. Half of the guesses are always wrong, which a model can learn.
Luck decides among the rest, so a group goes on having right and wrong responses.
"""

import hashlib
import random
import re
import string
from typing import Any

FILLER = "letmethinkthisthrough"


def problem(rng: random.Random, typos: float = 0.002) -> dict[str, str]:
    """Each letter of the filler is replaced by a random one with chance `typos`. The guess is two digits below 4."""
    letters = [rng.choice(string.ascii_lowercase) if rng.random() < typos else letter for letter in FILLER]
    return {
        "question": f"{rng.randrange(10_000):04}",
        "answer": "any lucky guess",
        "reasoning": "".join(letters),
        "conclusion": f"\\boxed{{{rng.randrange(4)}{rng.randrange(4)}}}",
        "verifier": "exact",
    }


def is_lucky(problem: Any, response: str) -> bool:
    """Accept half of the guesses that begin with 0 or 1, and a different half for each question."""
    guess = re.search(r"\\boxed\{([01][0-3])\}$", response)
    return guess is not None and hashlib.sha256((problem.question + guess[1]).encode()).digest()[0] < 128
