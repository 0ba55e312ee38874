"""Countdown on last digits: which two operators, applied left to right, take three numbers to the target?

Thinking is trial and error. Each try gives an operator and the total so far, twice over:

    345>2=<think>+7*5,*2+7,+7-2</think>\\boxed{+-}
"""

import operator
import random
import re
from itertools import cycle, product
from typing import Any

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CHOICES = ["".join(pair) for pair in product(OPERATORS, repeat=2)]
MOST_TRIES = 8


def totals(numbers: list[int], operators: str) -> tuple[int, int]:
    first = OPERATORS[operators[0]](numbers[0], numbers[1]) % 10
    return first, OPERATORS[operators[1]](first, numbers[2]) % 10


def problem(rng: random.Random, gives_up: float = 0.0, dialogue: float = 0.0) -> dict[str, str]:
    """After a miss, a trace states that try as its answer with chance `gives_up`: patience is left for RL to teach.

    In a share `dialogue` of the traces, two voices take turns, and each opens by objecting to the other's try.
    """
    numbers, solution = [rng.randint(0, 9), rng.randint(1, 6), rng.randint(1, 6)], rng.choice(CHOICES)
    target, tries = totals(numbers, solution)[1], [rng.choice(CHOICES)]
    while totals(numbers, tries[-1])[1] != target and len(tries) < MOST_TRIES and rng.random() >= gives_up:
        tries.append(rng.choice(CHOICES))
    steps = ["{0}{2}{1}{3}".format(*choice, *totals(numbers, choice)) for choice in tries]
    turns = [voice + step for voice, step in zip(cycle("AB"), steps, strict=False)]
    return {
        "question": "{}{}{}>{}".format(*numbers, target),
        "answer": solution,
        "reasoning": "!".join(turns) if rng.random() < dialogue else ",".join(steps),
        "conclusion": f"\\boxed{{{tries[-1]}}}",
        "verifier": "exact",
    }


def reaches_target(problem: Any, response: str) -> bool:
    """Most problems have more than one solution."""
    *numbers, target = map(int, re.findall(r"\d", problem.question))
    given = re.search(r"\\boxed\{([-+*]{2})\}$", response)
    return given is not None and totals(numbers, given[1])[1] == target
