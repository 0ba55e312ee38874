"""The RL loop.

    a batch from the scheduler → rewards → advantages → updates → reference → weights to the engine → validation

Every rank runs these steps, as most of them are collective. Rank 0 alone holds responses: on the others each list of
them is empty, and they are sent only their own micro-batches.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from ...core.generation import ModelOpener
from ...core.problem import Problem
from ...core.seeds import derive_seed
from ...core.trajectory import Trajectory
from ...modeling.backends.host_offload import HostOffload
from ...modeling.engines.factory import open_engine
from ...modeling.episodes.token_episodes import TokenEpisodes
from ...modeling.prompter import Prompter
from ...modeling.routers import has_routes_to_replay
from ...verifiers.grader import Grader
from ..checkpoints import BATCHES, ROLLOUTS, State
from ..context import TrainContext
from ..monitors import History
from ..policy import Policy
from ..train_loop import TrainLoop, total
from .advantages import AdvantageEstimator, GroupBaseline
from .count_bonus import VisitCounts
from .critic import Critic
from .custom_rewards import CustomRewards
from .grading import GroupGrader
from .metrics import batch_metrics, missing_routes, validation_metrics
from .prompts import PromptSource, Refresh
from .reference import Reference, reset_is_due
from .rewards import Rewarder
from .rollout_files import extremes, rollout_rows, write_membership, write_rollout
from .rollouts import Rollouts
from .scheduler import Batch
from .settings import RlSettings
from .teacher import Distillation
from .update import PolicyUpdate

Metrics = dict[str, float]

_MOST_ROUTES_MISSING = 0.01  # of a step's tokens, before a warning


@dataclass(frozen=True)
class Task:
    """What is to be learnt, and how it is judged."""

    problems: Sequence[Problem]
    identity: str  # of the problems, by which a continued stage tells whether they are the same
    held_out: Sequence[Problem]
    refresh: Refresh | None
    prompter: Prompter
    grader: Grader
    models: ModelOpener
    longest_sequence: int  # prompt and response, for the engine to reserve
    episodes: TokenEpisodes | None = None  # on rank 0, if there are tools or an environment
    custom_rewards: CustomRewards | None = None  # on rank 0


def reward_estimator(settings: RlSettings, context: TrainContext, state: State | None) -> AdvantageEstimator | None:
    if settings.advantage == "gae":
        return Critic(settings, context, state)
    return GroupBaseline(settings.advantage, settings.reference) if settings.uses_reward else None


class RlTrainer:
    def __init__(
        self, settings: RlSettings, task: Task, context: TrainContext, state: State | None, cleanup: ExitStack
    ) -> None:
        self.settings, self.task, self.context, self.world = settings, task, context, context.world
        saved = state.values if state else {}
        self.policy = Policy(settings, context, task.prompter, state, settings.fp32_head)
        if settings.router_replay and not has_routes_to_replay(self.policy.batcher.network.model):
            context.report.note("This model is not a mixture of experts, so `router_replay` has nothing to replay.")
            self.settings = settings = settings.model_copy(update={"router_replay": False})
        self.update = PolicyUpdate(settings, self.policy.batcher)
        self.reference = Reference(settings.reference, self.policy.batcher, state)
        self.by_reward = reward_estimator(settings, context, state)
        estimator = self.by_reward
        if settings.teacher:
            estimator = Distillation(settings, task.models.model_folder(settings.teacher.model), context, estimator)
        assert estimator
        self.estimator: AdvantageEstimator = estimator
        count, seed = settings.reward.count, derive_seed(settings.seed, "simhash")
        self.visits = VisitCounts(self.policy.width, count.bits, seed, saved.get("visits")) if count else None

        # The number of steps that have changed the weights. Checkpoints of format 1 counted every step.
        self.version: int = saved.get("version", len(saved.get("history", [])))
        folder = state.checkpoint if state else self.policy.unquantized_start()
        offload = self._host_offload() if context.resources.trainer_makes_room else None
        if offload:  # until the first batch is sampled, as vLLM takes its memory when it starts
            offload.to_host()
            self.world.barrier()
        engine = open_engine(
            folder,
            context.resources,
            context.report,
            fp32_head=settings.fp32_head,
            max_length=task.longest_sequence,
            world=self.world,
            for_training=True,
            version=self.version,
            routes=settings.router_replay,
        )
        cleanup.callback(engine.close)
        self._engine_needs_weights = True  # it would read `folder` again after a rest, and a resume point is not kept

        grading = None
        if self.world.is_first:
            self.rewarder = Rewarder(settings.reward, task.prompter.format, task.models, context.resources)
            grading = GroupGrader(
                settings, task.grader, task.prompter.decode, self.rewarder.text_terms, task.custom_rewards
            )
            cleanup.callback(grading.close)
        self.prompts = PromptSource(settings, task.problems, task.identity, task.refresh, saved.get("prompts"))
        self.rollouts = Rollouts(settings, engine, task.prompter, self.prompts, grading, state, offload, task.episodes)
        cleanup.callback(self.rollouts.close)

    def _host_offload(self) -> HostOffload:
        critics = [self.by_reward.learner] if isinstance(self.by_reward, Critic) else []
        teachers = [self.estimator.batcher.learner] if isinstance(self.estimator, Distillation) else []
        return HostOffload([self.policy.learner, *critics, *teachers], self.reference.weights.values())

    def step(self, step: int, history: History) -> Metrics:
        settings, last_step = self.settings, self._last_step(history)
        metrics, measuring_tokens = self._find_edge(step)
        batch = self.rollouts.next_batch()

        responses = self.world.broadcast(len(batch.responses))
        has_new_weights = responses > 0 and self.estimator.is_ready(step)
        if has_new_weights:  # the old ones are of no more use, and the update needs their memory
            self.rollouts.engine.drop_weights()
        if responses:
            metrics |= self._reward(batch, step, last_step)
            metrics |= self._learn(batch, responses, step, last_step)
        metrics |= batch_metrics(batch, self.version, self.estimator.compares_groups)
        if settings.router_replay and batch.responses:
            metrics["routes_missing"] = missing_routes(batch.responses)
        if self.world.is_first:
            self._store(batch, step)

        self.version += has_new_weights
        sends_weights = has_new_weights or self._engine_needs_weights
        self.rollouts.end_step(self.policy.weights() if sends_weights else None, self.version)
        self._engine_needs_weights = False

        sampled_tokens, in_flight = self.rollouts.take_counts()
        metrics["sampled_tokens"] = measuring_tokens + sampled_tokens
        metrics["trained_tokens"] = settings.epochs * sum(response.length for response in batch.responses)
        if settings.segments or settings.staleness:
            metrics["in_flight"] = in_flight
        if settings.length_stages:
            metrics["max_tokens"] = settings.limit_at(step)
        metrics |= self._validate(step)
        self.rollouts.start_sampling_ahead()

        if self.world.from_first(lambda: reset_is_due([*history, {"step": step, **metrics}], settings.reference)):
            self.reference.reset()
            metrics["reference_reset"] = 1.0
        return metrics

    def save(self, state: State) -> dict[str, Any]:
        self.reference.save(state)
        return {
            **self.rollouts.save(state),
            **self.estimator.save(state),
            "policy": self.policy.save(state),
            "version": self.version,
            "visits": self.visits and self.visits.counts,
        }

    def _last_step(self, history: History) -> int:
        """Return the step at which schedules end. Under a token budget, that is where it runs out at this pace."""
        budget, spent = self.settings.token_budget, total(history, "sampled_tokens")
        return math.ceil(len(history) * budget / spent) if budget and spent else self.settings.steps

    def _find_edge(self, step: int) -> tuple[Metrics, int]:
        """Measure pass rates again, if that is due. Return metrics, and the number of tokens that it took."""
        edge = self.settings.edge
        if edge is None or not self.world.from_first(lambda: self.prompts.edge_is_due(step)):
            return {}, 0
        self.rollouts.stop_sampling_ahead()  # which draws problems too
        candidates = self.prompts.edge_candidates() if self.world.is_first else []
        sampling = self.settings.sampling().model_copy(update={"max_tokens": self.settings.limit_at(step)})
        groups = self.rollouts.attempt(candidates, edge.samples, sampling, "edge", step)
        if not self.world.is_first:
            return {}, 0
        share = self.prompts.choose_edge(candidates, groups, step, self.context.report)
        return {"edge_share": share}, sum(response.length for group in groups for response in group.responses)

    def _reward(self, batch: Batch, step: int, last_step: int) -> Metrics:
        responses, custom_rewards = batch.responses, self.task.custom_rewards
        visits = self.visits.visit(responses, self.policy.batcher) if self.visits else []
        if not self.world.is_first:
            return {}
        custom, logged = custom_rewards.terms(batch.training, step) if custom_rewards else ([], {})
        horizon = self.settings.optimizer.horizon or last_step
        rows, metrics = self.rewarder.terms(responses, step, horizon, visits, custom)
        metrics |= logged
        for response, terms in zip(responses, rows, strict=True):
            response.reward_terms = terms
            response.reward = sum(terms.values())
        if self.visits:
            metrics["cells"] = len(self.visits.counts)
        return metrics

    def _learn(self, batch: Batch, responses: int, step: int, last_step: int) -> Metrics:
        """Assign advantages and take the step's updates. `responses` is the number of them that rank 0 has."""
        settings, trains_policy = self.settings, self.estimator.is_ready(step)
        advantages_need_scores = settings.reference.is_in_reward or settings.teacher is not None
        if advantages_need_scores:
            self._score(batch.responses, needs_start=True)
        metrics = self.estimator.assign(batch.training)
        if trains_policy and not advantages_need_scores:
            active = [response for response in batch.responses if self.update.gives_gradient(response)]
            self._score(active, needs_start=self.update.needs_start_logprobs)

        lr = settings.optimizer.lr_at(step, last_step)
        logged: dict[str, list[float]] = defaultdict(list)
        for mini_batch in self._mini_batches(batch.training, min(settings.updates, responses), step):
            results = self.estimator.update(mini_batch, step)
            if trains_policy:
                results |= {**self.update.take(mini_batch, lr, self.version), "lr": lr}
                self.reference.follow()
            for name, value in results.items():
                logged[name].append(value)
        return metrics | {name: fmean(values) for name, values in logged.items()}

    def _score(self, responses: list[Trajectory], *, needs_start: bool) -> None:
        """Give responses the log-probabilities of the policy before this step's updates, and of the reference."""
        temperature = self.settings.temperature
        if needs_start:
            examples, loss_masks = [r.policy_example for r in responses], [r.loss_mask for r in responses]
            scores = self.policy.batcher.score_from_first(examples, loss_masks, temperature=temperature)
            for response, logprobs in zip(responses, scores, strict=True):
                response.start_logprobs = logprobs
        if self.settings.reference.kl:
            for response, logprobs in zip(responses, self.reference.logprobs(responses, temperature), strict=True):
                response.reference_logprobs = logprobs

    def _mini_batches(self, groups: list[list[Trajectory]], count: int, step: int) -> Iterator[list[Trajectory]]:
        """Yield `count` mini-batches an epoch. Groups are shuffled whole, so that they share their prompt's work."""
        random = np.random.default_rng(derive_seed(self.settings.seed, "mini-batches", step))
        for _ in range(self.settings.epochs):
            shuffled = [response for index in random.permutation(len(groups)) for response in groups[index]]
            for part in np.array_split(np.arange(len(shuffled)), count):
                yield [shuffled[index] for index in part]

    def _validate(self, step: int) -> Metrics:
        settings, validation = self.settings, self.settings.validation
        if validation is None or step % validation.every:
            return {}
        temperature = settings.temperature if validation.temperature is None else validation.temperature
        sampling = settings.sampling().model_copy(
            update={"max_tokens": settings.limit_at(step), "temperature": temperature}
        )
        # The same seeds each time, so that a change in the score comes from the weights.
        groups = self.rollouts.attempt(self.task.held_out, validation.samples, sampling, "validation")
        return validation_metrics(groups, validation.samples)

    def _store(self, batch: Batch, step: int) -> None:
        name = f"step-{step}.parquet"
        write_membership(batch, step, self.context.work / BATCHES / name)
        if batch.groups and step % self.settings.store_rollouts_every == 0:
            rows = rollout_rows(batch, step)
            write_rollout(rows, self.context.work / ROLLOUTS / name)
            self.context.report.samples(step, extremes(rows))


def train_rl(settings: RlSettings, task: Task, context: TrainContext) -> dict[str, Any]:
    """Train to the last step, or resume doing so, and return the stage's metrics."""
    loop = TrainLoop("rl", settings, settings.steps, context, settings.monitors, settings.token_budget)
    with ExitStack() as cleanup:
        metrics = loop.run(lambda state: RlTrainer(settings, task, context, state, cleanup))
    history = loop.history[: metrics["steps"]]
    responses = [row["groups"] * settings.samples for row in history]
    unjudged = round(sum(row.get("unjudged", 0) * count for row, count in zip(history, responses, strict=True)))
    if unjudged and settings.uses_reward:
        context.report.warn(
            f"{unjudged:,} of {int(sum(responses)):,} responses could not be judged, and stayed out of the loss. "
            "The `reason` column of the rollouts says why."
        )
    if (missing := max((row.get("routes_missing", 0) for row in history), default=0)) > _MOST_ROUTES_MISSING:
        context.report.warn(
            f"In some step the engine gave no route for {missing:.0%} of the tokens, so the trainer routed them. "
            "The metric `routes_missing` shows when."
        )
    if not any(row.get("grad_norm") for row in history):
        context.report.warn("No step gave a gradient, so the weights are unchanged. The rollouts show why.")
    return {**metrics, "unjudged": unjudged, "tokens": total(history, "tokens")}
