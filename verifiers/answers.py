"""What can be said of an answer without grading it."""

from ..core.problem import Problem
from ..core.prompt_format import PromptFormat
from .maths.extraction import extract


def final_answer(response: str, prompt_format: PromptFormat = PromptFormat()) -> str | None:  # noqa: B008 (frozen)
    """The answer that a response gives after its thinking."""
    conclusion = prompt_format.split(response)[1]
    return extract(conclusion) if conclusion else None


def usable_answer(problem: Problem) -> str | None:
    """Why the problem's gold answer or spec cannot be checked, or None if it can."""
    return "no gold answer" if problem.verifier == "math" and not (problem.answer or "").strip() else None
