"""Draws the problems to evaluate on, and turns replies into graded samples."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..core.generation import Reply
from ..core.problem import Problem, Verdict
from .samples import Sample

if TYPE_CHECKING:
    from ..verifiers import Grader

# These judge a whole response, so there is no short answer for a majority to agree on.
NO_SHORT_ANSWER = (None, "code", "instructions")


def subset(problems: Sequence[Problem], limit: int | None) -> list[Problem]:
    """A fixed draw, as files are often sorted by topic. A larger limit keeps every problem of a smaller one."""
    drawn = sorted(range(len(problems)), key=lambda index: _fingerprint(problems[index]))[:limit]
    return [problems[index] for index in sorted(drawn)]


def grade(
    problems: Sequence[Problem], replies: Sequence[Reply], grader: "Grader", cluster_by: str | None = None
) -> list[Sample]:
    """`replies` are in the order of `sample_requests`."""
    count = len(replies) // len(problems)
    outcomes = iter(grade_each([problem for problem in problems for _ in range(count)], replies, grader))
    samples: list[Sample] = []
    copies: Counter[str] = Counter()
    for problem in problems:
        fingerprint = _fingerprint(problem)
        copies[fingerprint] += 1
        about: dict[str, Any] = {
            "problem": f"{fingerprint}-{copies[fingerprint]}",
            "problem_id": problem.id,
            # Copies of a question get the same responses, so they are never independent.
            "cluster": fingerprint if cluster_by is None else str(problem.metadata[cluster_by]),
            "question": problem.question,
            "gold": problem.answer,
        }
        group = [Sample(sample=index, **about, **next(outcomes)) for index in range(count)]
        samples += group if problem.verifier in NO_SHORT_ANSWER else _with_votes(group, problem, grader)
    return samples


def grade_each(problems: Sequence[Problem], replies: Sequence[Reply], grader: "Grader") -> list[dict[str, Any]]:
    """For parallel lists: the fields of a sample that come from its reply and its verdict."""
    asked = [index for index, reply in enumerate(replies) if reply.finish != "skipped"]
    verdicts = [Verdict.unjudged("the prompt is too long for the model")] * len(replies)
    found = grader.grade([problems[index] for index in asked], [replies[index].text for index in asked])
    for index, verdict in zip(asked, found, strict=True):
        verdicts[index] = verdict
    return [
        {
            "response": reply.text,
            "finish": reply.finish,
            "tokens": reply.tokens,
            "mean_logprob": reply.mean_logprob,
            **asdict(verdict),
        }
        for reply, verdict in zip(replies, verdicts, strict=True)
    ]


def _with_votes(group: Sequence[Sample], problem: Problem, grader: "Grader") -> list[Sample]:
    # Symbolic comparison is slow, and where no sample is right no grouping can change the vote's result.
    winnable = any(sample.correct for sample in group)
    leaders: list[tuple[str, bool]] = []
    votes: dict[tuple[str, bool], int] = {}
    voted = []
    for sample in group:
        if sample.answer is None or sample.correct is None:
            voted.append(sample)
            continue
        ballot = (sample.answer, sample.correct)
        if ballot not in votes:
            equal = (
                vote
                for vote, (answer, correct) in enumerate(leaders)
                if winnable and correct == sample.correct and grader.same_answer(answer, sample.answer, problem)
            )
            votes[ballot] = next(equal, len(leaders))
            if votes[ballot] == len(leaders):
                leaders.append(ballot)
        voted.append(replace(sample, vote=votes[ballot]))
    return voted


def _fingerprint(problem: Problem) -> str:
    return hashlib.sha256(json.dumps(problem.messages(), sort_keys=True).encode()).hexdigest()[:16]
