"""One step's responses: decoded whole or by a segment, graded, filtered and refilled."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...core.trajectory import Group, Trajectory
from .prompts import PromptSource
from .sampler import Sampler
from .settings import RlSettings


@dataclass
class Rollout:
    finished: list[Group] = field(default_factory=list)  # whole and graded, whether or not they train
    training: list[Group] = field(default_factory=list)  # what is left of them for the update
    skipped_prompts: int = 0

    @property
    def batch(self) -> list[Trajectory]:
        return [response for group in self.training for response in group]


class Rollouts:
    def __init__(
        self, settings: RlSettings, prompts: PromptSource, sampler: Sampler, saved: dict[str, Any] | None
    ) -> None:
        self.settings, self.prompts, self.sampler = settings, prompts, sampler
        stored = saved["in_flight"] if saved else []
        self.in_flight: list[Group] = [[Trajectory.from_json(response) for response in group] for group in stored]
        self.owed: int = saved["owed"] if saved else 0  # replacements for the groups that the last segment dropped

    def collect(self, step: int) -> Rollout:
        settings, rollout = self.settings, Rollout()
        refills = settings.dynamic_sampling.refills if settings.dynamic_sampling else 0
        if settings.segments and settings.segments.count > 1:
            # Waiting for a refill would stall the step on long responses again, so replacements join the next one.
            self._round(rollout, step, 0, settings.prompts + min(self.owed, refills * settings.prompts))
            self.owed = len(rollout.finished) - len(rollout.training)
            return rollout
        for number in range(1 + refills):
            if (missing := settings.prompts - len(rollout.training)) > 0:
                self._round(rollout, step, number, missing)
        return rollout

    def _round(self, rollout: Rollout, step: int, number: int, new_prompts: int) -> None:
        settings, limit = self.settings, self.settings.limit_at(step)
        new = self.sampler.start(self.prompts.take(new_prompts), settings.samples, limit, "rollout", step, number)
        rollout.skipped_prompts += new_prompts - len(new)
        groups = self.in_flight + new
        segment = math.ceil(limit / (settings.segments.count if settings.segments else 1))
        self.sampler.extend(groups, settings.sampling().model_copy(update={"max_tokens": segment}), version=step - 1)

        # A response that ends early waits for its group, or short ones would be compared with short ones only.
        done = [group for group in groups if all(response.finish for response in group)]
        self.in_flight = [group for group in groups if not all(response.finish for response in group)]
        self.sampler.grade(done)
        rollout.finished += done
        rollout.training += filter(None, (self._trainable(group, step) for group in done))

    def _trainable(self, group: Group, step: int) -> Group:
        settings = self.settings
        masks_truncated = settings.reward.truncated == "mask"
        usable = [r for r in group if not r.unjudged and not (masks_truncated and r.truncated)]
        if len(usable) < (1 if settings.advantage == "gae" else 2):
            return []
        if settings.dynamic_sampling:
            # Verdicts decide, as shaped rewards always differ. In a dense phase no verdict may be right yet.
            dense = settings.reward.is_dense(step)
            outcomes = {r.verdict.score if dense else r.correct for r in usable if r.verdict}
            if len(outcomes) == 1:
                return []
        return usable

    def save(self) -> dict[str, Any]:
        return {
            "in_flight": [[response.to_json() for response in group] for group in self.in_flight],
            "owed": self.owed,
        }
