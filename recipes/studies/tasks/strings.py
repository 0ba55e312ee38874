"""Composed string functions, applied left to right. Thinking writes down the strings in between.

rs__:abcde=<think>edcba</think>\\boxed{fedcb}
"""

import random
import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

LETTERS, LENGTH, DEEPEST = "abcdefghij", 5, 4
FUNCTIONS: dict[str, Callable[[str], str]] = {
    "r": lambda text: text[::-1],
    "s": lambda text: text.translate(str.maketrans(LETTERS, LETTERS[1:] + LETTERS[0])),
    "t": lambda text: text[1:] + text[0],
    "w": lambda text: text[-1] + text[1:-1] + text[0],
}


def _word(rng: random.Random) -> str:
    return "".join(rng.choices(LETTERS, k=LENGTH))


def _row(names: str, words: Sequence[str]) -> dict[str, str]:
    return {
        "question": f"{names.ljust(DEEPEST, '_')}:{words[0]}",
        "answer": words[-1],
        "reasoning": ",".join(words[1:-1]),
        "conclusion": f"\\boxed{{{words[-1]}}}",
        "verifier": "exact",
    }


def problem(rng: random.Random, depths: Sequence[float] = (1,)) -> dict[str, str]:
    """`depths` weighs chains of one, two, three and four functions."""
    (depth,) = rng.choices(range(1, len(depths) + 1), depths)
    names = "".join(rng.choices(list(FUNCTIONS), k=depth))
    return _row(names, list(accumulate(names, lambda word, name: FUNCTIONS[name](word), initial=_word(rng))))


def mystery(rng: random.Random, known: bool = True) -> dict[str, str]:
    """`?` reverses. A model that saw it only with random answers is right once in 100,000 attempts."""
    word = _word(rng)
    return _row("?", [word, word[::-1] if known else _word(rng)])


def letters_right(problem: Any, response: str) -> float:
    """Right only if every letter is, with partial credit for each."""
    given = re.search(rf"\\boxed\{{(\w{{{LENGTH}}})\}}$", response)
    return sum(a == b for a, b in zip(given[1], problem.answer, strict=True)) / LENGTH if given else 0.0
