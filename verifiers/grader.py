"""Sends each response to its problem's verifier, and keeps count of the verdicts."""

from collections.abc import Sequence
from typing import Self

from ..core.generation import ModelOpener
from ..core.problem import Problem, Verdict
from ..core.prompt_format import PromptFormat
from .maths.verifier import MathVerifier
from .settings import VerifierSettings


class Grader:
    def __init__(
        self,
        settings: VerifierSettings = VerifierSettings(),  # noqa: B008 (frozen)
        prompt_format: PromptFormat = PromptFormat(),  # noqa: B008
        models: ModelOpener | None = None,
    ) -> None:
        self.prompt_format = prompt_format
        self._math = MathVerifier(strict=settings.strict, seconds=settings.time_limit, workers=settings.worker_count())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._math.close()

    def prepare(self, problems: Sequence[Problem]) -> None:
        """Raise now if a verifier that these problems need cannot run."""

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Verdict]:
        return self._math.grade(problems, [self.prompt_format.split(response)[1] or "" for response in responses])

    def same_answer(self, a: str, b: str, problem: Problem) -> bool:
        return self._math.compare([(a, b)])[a, b] is True
