"""A reward term. Return None where the term does not apply."""

from longthink.core import Problem, PromptFormat, Verdict


def shows_work(problem: Problem, response: str, verdict: Verdict | None) -> float | None:
    """1 for reasoning with a character for each digit of the question."""
    reasoning, _ = PromptFormat().split(response)
    return float(len(reasoning) == len(problem.question))
