"""Verdicts on maths answers."""

import re
from collections.abc import Sequence

from ...core.problem import Problem, Verdict
from .compare import MAX_ANSWER_CHARS, NeedsAlgebra, NoAlgebra, same_answer
from .extraction import extract
from .latex import normalise, squeezed
from .workers import WorkerPool

_REMEMBERED_PAIRS = 50_000


def gold_answer(problem: Problem) -> str:
    gold = (problem.answer or "").strip()
    return (extract(gold, strict=True) or gold) if r"\boxed" in gold or "####" in gold else gold


class MathVerifier:
    def __init__(self, *, strict: bool, seconds: float, workers: int) -> None:
        self._strict = strict
        self._pool = WorkerPool(workers, seconds)
        self._remembered: dict[tuple[str, str], bool | str] = {}

    def grade(self, problems: Sequence[Problem], conclusions: Sequence[str]) -> list[Verdict]:
        answers = [
            extract(conclusion, strict=self._strict, question=problem.question)
            for problem, conclusion in zip(problems, conclusions, strict=True)
        ]
        pairs = [(gold_answer(problem), answer) for problem, answer in zip(problems, answers, strict=True)]
        outcomes = self.compare([(gold, answer) for gold, answer in pairs if answer])
        return [
            _verdict(problem, gold, answer, outcomes[gold, answer]) if answer else Verdict.of(False, None, "no answer")
            for problem, (gold, answer) in zip(problems, pairs, strict=True)
        ]

    def compare(self, pairs: Sequence[tuple[str, str]]) -> dict[tuple[str, str], bool | str]:
        """For each gold answer and answer: whether they are the same, or why that is not known."""
        outcomes, hard = {}, []
        for pair in dict.fromkeys(pairs):
            try:
                known = self._remembered.get(pair)
                outcomes[pair] = same_answer(*pair, NoAlgebra()) if known is None else known
            except NeedsAlgebra:
                hard.append(pair)
        solved = dict(zip(hard, self._pool.compare(hard), strict=True))
        if len(self._remembered) > _REMEMBERED_PAIRS:
            self._remembered.clear()
        self._remembered.update(solved)
        return outcomes | solved

    def close(self) -> None:
        self._pool.close()


def _verdict(problem: Problem, gold: str, answer: str, outcome: bool | str) -> Verdict:
    if isinstance(outcome, str):
        return Verdict.unjudged(outcome, answer)
    if not outcome:
        return Verdict.of(False, answer[:MAX_ANSWER_CHARS], "different answer")
    if _copies_the_question(problem.question, gold, answer):
        return Verdict.of(False, answer, "copies the question")
    return Verdict.of(True, answer)


def _copies_the_question(question: str, gold: str, answer: str) -> bool:
    """`17 + 25` equals 42, but does not answer "What is 17 + 25?"."""
    if not re.fullmatch(r"-?\d+(?:\.\d+)?", gold) or re.fullmatch(r"-?[\d.,]+", answer):
        return False
    written = squeezed(normalise(answer))
    operators = r"-+*^" if "." in gold.rstrip("0").rstrip(".") else r"-+*^/"
    is_sum = "=" not in written and re.search(rf"[\d)}}][{operators}][\d(\\{{]", written)
    return bool(is_sum) and written in squeezed(normalise(question[-MAX_ANSWER_CHARS:]))
