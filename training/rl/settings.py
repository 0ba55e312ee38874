"""The settings of RL, and the combinations that cannot work."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ...core.plugins import Plugin
from ...core.settings import AddedLater, Settings
from ...modeling.backends.optimizer_settings import OptimizerSettings
from ...verifiers.settings import VerifierSettings
from ..monitors import MonitorSettings
from ..settings import TrainingSettings
from .reward_settings import RewardSettings
from .rollout_settings import RolloutSettings, ValidationSettings

Reduction = Literal["response", "token", "fixed", "sum"]
KlEstimator = Literal["k2", "k3", "weighted_k3"]


class MasteredMask(Settings):
    """UloRL: while a right response's entropy is low, its near-certain tokens get no policy gradient."""

    probability: float = Field(default=0.99, gt=0, le=1, description="Tokens at least this likely are masked.")
    target_entropy: float | None = Field(
        default=0.2, gt=0, description="Only below this mean entropy; null masks always."
    )


class LossSettings(Settings):
    kind: Literal["clip", "cispo", "gspo", "reinforce"] = Field(
        default="clip", description="`clip` serves PPO, GRPO and DAPO, and `reinforce` RLOO."
    )
    function: Plugin | None = Field(default=None, description="Your own `function(tokens)`, giving a loss per token.")
    clip_low: float = Field(default=0.2, ge=0, description="The ratio is clipped at 1 − this. GSPO wants about 3e-4.")
    clip_high: float | None = Field(
        default=None, ge=0, description="And at 1 + this; by default `clip_low`, or 4 for CISPO."
    )
    reduce: Reduction | None = Field(
        default=None,
        description="Divide by each `response`'s length, by all `token`s, by the `fixed` length limit, or not at all "
        "(`sum`). By default `token` for CISPO, `sum` for `reinforce`, and otherwise `response`.",
    )
    entropy_bonus: float = Field(default=0.0, description="The loss falls by this times the entropy.")
    mask_mastered: MasteredMask | None = Field(
        default=None, description="Dynamic masking of well-mastered positive tokens."
    )
    mismatch_cap: float | None = Field(
        default=2.0,
        ge=1,
        description="Cap on the weight that corrects for the engine's log-probabilities; null for no weight.",
    )

    @property
    def upper_clip(self) -> float:
        return self.clip_high if self.clip_high is not None else 4.0 if self.kind == "cispo" else self.clip_low

    @property
    def reduction(self) -> Reduction:
        return self.reduce or ("token" if self.kind == "cispo" else "sum" if self.kind == "reinforce" else "response")


class ReferenceSettings(Settings):
    kl: float = Field(default=0.0, ge=0, description="Weight of the KL from the reference. At 0 no reference is kept.")
    placement: Literal["loss", "reward"] = Field(
        default="loss", description="In the reward, the estimator is always k1."
    )
    estimator: KlEstimator = Field(default="k3", description="In the loss. `weighted_k3` multiplies k3 by the ratio.")
    ema: float | None = Field(
        default=None, gt=0, lt=1, description="Follow the policy at this decay after each update."
    )
    reset_every: int | None = Field(
        default=None, ge=1, description="Steps between resets of the reference to the policy."
    )
    reset_on_stall: int | None = Field(
        default=None, ge=1, description="Reset after so many validations with no new best."
    )
    reset_optimizer: bool = Field(default=True, description="A reset also clears Adam's moments.")


class CriticBonus(Settings):
    """CDE: adds weight · min(|A| / kappa, alpha · the heads' spread) to each advantage."""

    weight: float = Field(default=1.0, description="Multiplies the bonus.")
    kappa: float = Field(default=3.0, gt=1, description="Caps the bonus at this fraction of the advantage.")
    alpha: float = Field(default=0.5, gt=0, description="Scales the spread.")


class CriticOptimizer(OptimizerSettings):
    lr: float = Field(default=1e-5, ge=0, description="Peak learning rate.")


class CriticSettings(Settings):
    optimizer: CriticOptimizer = Field(default=CriticOptimizer(), description="The critic's own AdamW.")
    warmup: int = Field(default=0, ge=0, description="First steps in which only the critic trains.")
    gamma: float = Field(default=1.0, ge=0, le=1, description="Discount.")
    lam: float = Field(default=1.0, ge=0, le=1, description="GAE's λ.")
    clip: float | None = Field(default=0.2, gt=0, description="Clip on the change of a value.")
    heads: int = Field(default=1, ge=1, description="Value heads. Several each train on a bootstrap sample.")
    share: float = Field(default=1.0, gt=0, le=1, description="The size of that sample, as a share of the responses.")
    bonus: CriticBonus | None = Field(default=None, description="An exploration bonus from the heads' disagreement.")

    @model_validator(mode="after")
    def _a_spread_needs_heads(self) -> Self:
        if self.bonus and self.heads < 2:
            raise ValueError("The bonus is the spread among value heads, and there is one.\n  Set `heads: 4`.")
        return self


class RlSettings(TrainingSettings, RolloutSettings):
    steps: int = Field(ge=1, description="The step to stop at. A step is one rollout and its updates.")
    token_budget: Annotated[int | None, AddedLater(None)] = Field(
        default=None,
        ge=1,
        description="Stop after the step at which the sampled tokens reach this, whatever `steps` is. "
        "Schedules with no `horizon` follow the share that is spent.",
    )
    updates: int = Field(default=1, ge=1, description="Mini-batches that a rollout is split into, each one update.")
    epochs: int = Field(default=1, ge=1, description="Passes over each rollout.")
    verifier: VerifierSettings = Field(default=VerifierSettings(), description="How responses are graded.")
    reward: RewardSettings = Field(default=RewardSettings(), description="The outcome and the terms added to it.")
    advantage: Literal["grpo", "dr_grpo", "rloo", "gae"] = Field(default="grpo", description="`gae` trains a critic.")
    critic: CriticSettings | None = Field(default=None, description="For `advantage: gae`.")
    loss: LossSettings = Field(default=LossSettings(), description="The policy's objective.")
    reference: ReferenceSettings = Field(default=ReferenceSettings(), description="The KL term, and resets.")
    fp32_head: bool = Field(default=False, description="Compute logits in float32, in the engine and the trainer.")
    validation: ValidationSettings | None = Field(default=None, description="Gives the stage a `@best` checkpoint.")
    monitors: MonitorSettings = Field(default=MonitorSettings(), description="When to warn, and when to stop.")
    store_rollouts_every: int = Field(default=1, ge=1, description="Steps between stored rollouts.")

    @property
    def is_on_policy(self) -> bool:
        return self.updates * self.epochs == 1

    @model_validator(mode="after")
    def _techniques_fit_together(self) -> Self:
        shortest, overlong, cosine = min(self.limits()), self.reward.overlong, self.reward.cosine
        critic, horizon = self.critic and self.critic.optimizer, self.optimizer.horizon
        clashes = [
            (self.temperature == 0, "At temperature 0 all responses to a prompt are the same.", "Raise `temperature`."),
            (
                self.samples == 1 and self.advantage != "gae",
                f"`{self.advantage}` compares the responses to one prompt, and there is only one.",
                "Raise `samples`, or set `advantage: gae`.",
            ),
            (
                self.samples == 1 and (self.dynamic_sampling is not None),
                "Dynamic sampling drops groups whose verdicts agree, and a group of one always does.",
                "Raise `samples`, or remove `dynamic_sampling`.",
            ),
            (
                self.critic and self.advantage != "gae",
                f"`{self.advantage}` would not use the critic.",
                "Set `advantage: gae`, or `critic: null`.",
            ),
            (
                self.segments and self.segments.importance == "pois" and not self.is_on_policy,
                "POIS sets every ratio to 1, which holds for one update a rollout only.",
                "Set `updates` and `epochs` to 1, or `segments.importance: sais`.",
            ),
            (
                self.updates > self.prompts * self.samples,
                f"{self.prompts * self.samples} responses cannot fill {self.updates} mini-batches.",
                "Lower `updates`.",
            ),
            (
                self.segments and self.segments.count > shortest,
                f"There are more segments than the {shortest} tokens of a response.",
                "Lower `segments.count`.",
            ),
            (
                overlong and overlong.buffer > shortest,
                f"The overlong buffer is longer than the limit of {shortest} tokens.",
                "Lower `reward.overlong.buffer`.",
            ),
            (
                cosine and cosine.margin >= shortest,
                f"Every response would end within the cosine reward's margin of the limit of {shortest} tokens.",
                "Lower `reward.cosine.margin`.",
            ),
            (
                self.reference.reset_on_stall and not self.validation,
                "`reference.reset_on_stall` watches validation, and there is none.",
                "Add `validation`.",
            ),
            (
                self.token_budget and critic and critic.schedule != "constant" and not (critic.horizon or horizon),
                "Under a `token_budget` the critic's schedule has no last step to end at.",
                "Set `critic.optimizer.horizon`.",
            ),
            (
                self.monitors.stop_on and not (self.checkpoints.every or self.validation),
                "`monitors.stop_on` falls back to a checkpoint, and none is kept.",
                "Set `checkpoints.every`.",
            ),
        ]
        for clash, cause, fix in clashes:
            if clash:
                raise ValueError(f"{cause}\n  {fix}")
        return self
