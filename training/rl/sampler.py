"""Generates and grades responses. The ranks share the decoding, rank 0 grades, and all end with the same results."""

from collections.abc import Sequence

from ...core.generation import Sampling
from ...core.problem import Problem, Verdict
from ...core.seeds import derive_seed
from ...core.trajectory import Group, Trajectory
from ...modeling.backends.world import World
from ...modeling.engines.base import Engine, LoopStop, Request, generate
from ...modeling.prompter import Prompter
from ...verifiers.grader import Grader
from .settings import RlSettings


class Sampler:
    def __init__(self, settings: RlSettings, engine: Engine, prompter: Prompter, grader: Grader, world: World) -> None:
        self.settings, self.engine, self.prompter, self.grader, self.world = settings, engine, prompter, grader, world

    def start(self, problems: Sequence[Problem], samples: int, limit: int, *purpose: str | int) -> list[Group]:
        """Empty responses, with seeds of their own. A prompt that the format drops as overlong gets no group."""
        groups = []
        for place, problem in enumerate(problems):
            if prompt := self.prompter.prompt(self.prompter.format.messages(problem), limit):
                seeds = [derive_seed(self.settings.seed, *purpose, place, sample) for sample in range(samples)]
                groups.append([Trajectory(problem, prompt.ids, seed, limit, prompt.prefill) for seed in seeds])
        return groups

    def extend(self, groups: Sequence[Group], sampling: Sampling, version: int) -> None:
        """Decode up to `sampling.max_tokens` more of each unfinished response."""
        shares = [
            [response for group in groups[rank :: self.world.size] for response in group if response.finish is None]
            for rank in range(self.world.size)
        ]
        own = generate(self.engine, [self._request(response, sampling) for response in shares[self.world.rank]])
        results = self.world.gather([(c.token_ids, c.logprobs, c.finish, c.confident_run) for c in own])
        for share, outputs in zip(shares, results, strict=True):
            for response, (ids, logprobs, finish, confident_run) in zip(share, outputs, strict=True):
                response.token_ids += ids
                response.engine_logprobs += logprobs
                response.trains += [True] * len(ids)
                response.versions += [version] * len(ids)
                response.confident_run = confident_run
                if finish != "length" or len(response.token_ids) >= response.limit:
                    response.finish = finish
                    response.text = response.prefill + self.prompter.decode(response.token_ids)

    def grade(self, groups: Sequence[Group]) -> None:
        chosen = self.settings.verifier.use
        checkable = [response for group in groups for response in group if chosen or response.problem.verifier]
        asked = []
        for response in checkable:
            if response.truncated and self.settings.reward.truncated != "grade":
                response.verdict = Verdict.of(False, reason="cut off")
            else:
                asked.append(response)
        problems, texts = [response.problem for response in asked], [response.text for response in asked]
        verdicts = self.world.from_first(lambda: self.grader.grade(problems, texts))
        for response, verdict in zip(asked, verdicts, strict=True):
            response.verdict = verdict

    def attempt(
        self, problems: Sequence[Problem], samples: int, sampling: Sampling, *purpose: str | int
    ) -> list[Group]:
        """Whole, graded responses that are not for training."""
        groups = self.start(problems, samples, sampling.max_tokens, *purpose)
        self.extend(groups, sampling, version=0)
        self.grade(groups)
        return groups

    def _request(self, response: Trajectory, sampling: Sampling) -> Request:
        left = response.limit - len(response.token_ids)
        stop = self.settings.stop_repetition
        return Request(
            response.prompt_ids,
            sampling if sampling.max_tokens <= left else sampling.model_copy(update={"max_tokens": left}),
            response.seed,
            self.prompter.stop_ids,
            tuple(response.token_ids),
            LoopStop(stop.tokens, stop.probability, response.confident_run) if stop else None,
        )


def judged(group: Group) -> Group:
    return [response for response in group if response.verdict and not response.unjudged]
