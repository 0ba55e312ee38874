"""The settings of supervised training."""

from typing import Self

from pydantic import Field, model_validator

from ..core.settings import ProblemsRef, Settings
from ..modeling.backends.optimizer_settings import OptimizerSettings
from .settings import TrainingSettings


class SftOptimizer(OptimizerSettings):
    lr: float = Field(default=5e-5, ge=0, description="Peak learning rate.")


class SftValidation(Settings):
    traces: ProblemsRef = Field(description="Held-out traces; not the test set.")
    every: int = Field(default=50, ge=1, description="Steps between measurements of their loss.")


class SftSettings(TrainingSettings):
    steps: int | None = Field(default=None, ge=1, description="The step to stop at.")
    epochs: float | None = Field(
        default=None, gt=0, description="Passes over the data, in place of `steps`. One by default."
    )
    batch_size: int = Field(default=8, ge=1, description="Examples in a step.")
    max_length: int | None = Field(
        default=None, ge=2, description="Longest example, in tokens; the model's window by default."
    )
    optimizer: SftOptimizer = Field(default=SftOptimizer(), description="AdamW and its schedule.")  # pyright: ignore[reportIncompatibleVariableOverride]
    validation: SftValidation | None = Field(default=None, description="Gives the stage a `@best` checkpoint.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("`steps` and `epochs` both set the length. Keep one of them.")
        return self
