"""Multi-step arithmetic: the last digit of a sum, which a tiny model finds only by keeping a running total.

40315    =<think>44783</think>\\boxed{3}
"""

import random
from itertools import accumulate

WIDTH = 9  # questions are padded, so that each digit lies at a fixed distance from its total


def problem(rng: random.Random, show_steps: float = 1.0, wrong_labels: float = 0.0) -> dict[str, str]:
    """A share `show_steps` of the traces think, and the rest only answer."""
    terms = [rng.randint(0, 5) for _ in range(rng.randint(5, WIDTH))]
    totals = [total % 10 for total in accumulate(terms)]
    thinks, mislabelled, error = rng.random() < show_steps, rng.random() < wrong_labels, rng.randint(1, 9)
    return {
        "question": "".join(map(str, terms)).ljust(WIDTH, "_"),
        "answer": str((totals[-1] + error * mislabelled) % 10),
        "reasoning": "".join(map(str, totals)) if thinks else "",
        "conclusion": f"\\boxed{{{totals[-1]}}}",
        "verifier": "exact",
    }
