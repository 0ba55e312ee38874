"""A verifier. Return a `Verdict`, or just True or False, or None where the response cannot be judged."""

from longthink.core import Problem, Verdict
from longthink.verifiers import final_answer


def nearly_right(problem: Problem, response: str) -> Verdict:
    """An answer that is off by one is wrong, but earns half the credit."""
    answer = final_answer(response)
    if answer is None or problem.answer is None or not answer.isdecimal():
        return Verdict.of(False, answer)
    error = abs(int(answer) - int(problem.answer))
    return Verdict(error == 0, score=max(1 - error / 2, 0), answer=answer)
