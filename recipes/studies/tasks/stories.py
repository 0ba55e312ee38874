"""Word problems for a pretrained model, whose worked solutions say the same thing in many ways.

A box has 7 apples. Add 3. Remove 2. How many now?
First 7 + 3 gives 10. Next 10 - 2 is 8. So \\boxed{8}
"""

import random

PLACES = ("box", "shelf", "basket", "drawer", "crate", "bag")
THINGS = ("apples", "coins", "books", "pens", "shells", "cards", "stamps", "beads")
GAINS = ("Add {}.", "Put in {}.", "Drop in {}.", "Someone brings {}.")
LOSSES = ("Remove {}.", "Take out {}.", "Give away {}.", "Someone takes {}.")

# No choice among these words changes the answer. Together they allow 2,000 wordings of each solution.
OPENINGS = ("First", "Well", "Here", "Okay", "Clearly")
LINKS = ("Then", "Next", "Now", "And", "Finally")
EQUALS = ("is", "gives", "makes", "equals")
CLOSINGS = ("So", "Thus", "Hence", "Answer", "Total")


def problem(rng: random.Random, largest: int = 4) -> dict[str, str]:
    """Things come or go twice, at most `largest` at a time."""
    total = rng.randint(2, 2 * largest)
    question = [f"A {rng.choice(PLACES)} has {total} {rng.choice(THINGS)}."]
    solution = []
    for starts in (OPENINGS, LINKS):
        amount = rng.randint(1, largest)
        loses = amount < total and rng.random() < 0.5
        after = total - amount if loses else total + amount
        question.append(rng.choice(LOSSES if loses else GAINS).format(amount))
        solution.append(f"{rng.choice(starts)} {total} {'-' if loses else '+'} {amount} {rng.choice(EQUALS)} {after}.")
        total = after
    return {
        "question": " ".join([*question, "How many now?"]),
        "answer": str(total),
        "conclusion": " ".join([*solution, f"{rng.choice(CLOSINGS)} \\boxed{{{total}}}"]),
    }
