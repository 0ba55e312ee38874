"""One sampled response, from its first token to its advantage."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from .generation import TRUNCATED, Finish
from .problem import Problem, Verdict


@dataclass(slots=True)
class Trajectory:
    """The lists have one entry per response token. Nothing is decoded and encoded again on the way to training."""

    problem: Problem
    prompt_ids: tuple[int, ...]
    seed: int
    limit: int  # the longest that this response may get
    prefill: str = ""
    token_ids: list[int] = field(default_factory=list)
    trains: list[bool] = field(default_factory=list)  # False for tokens that the policy did not choose
    versions: list[int] = field(default_factory=list)  # steps that the sampling policy had been trained for
    engine_logprobs: list[float] = field(default_factory=list)
    old_logprobs: list[float] = field(default_factory=list)  # empty when the update's own pass supplies them
    reference_logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    confident_run: int = 0  # for the early stop on repetition
    finish: Finish | None = None  # None while segments remain
    text: str = ""
    verdict: Verdict | None = None  # None where the problem has no verifier
    reward: float = 0.0
    reward_terms: dict[str, float] = field(default_factory=dict)

    @property
    def example(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.prompt_ids, tuple(self.token_ids)

    @property
    def truncated(self) -> bool:
        return self.finish in TRUNCATED

    @property
    def correct(self) -> bool:
        return self.verdict is not None and self.verdict.correct is True

    @property
    def unjudged(self) -> bool:
        return self.verdict is not None and self.verdict.correct is None

    @property
    def surprisal(self) -> float:
        """The log of the response's perplexity under the policy that sampled it."""
        return -sum(self.engine_logprobs) / len(self.engine_logprobs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        verdict = stored["verdict"] and Verdict(**stored["verdict"])
        rebuilt = {
            "problem": Problem(**stored["problem"]),
            "prompt_ids": tuple(stored["prompt_ids"]),
            "verdict": verdict,
        }
        return cls(**{**stored, **rebuilt})


Group = list[Trajectory]  # the responses to one prompt
