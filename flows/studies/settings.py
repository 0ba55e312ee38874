"""The settings of a study file."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ...core.settings import Settings

Match = Literal["tokens"]


class MeasureSettings(Settings):
    stage: str = Field(description="The stage whose metrics hold it.")
    metric: str = Field(min_length=1, description="A dotted path into its final metrics, or with `last` a curve.")
    last: int | None = Field(default=None, ge=1, description="Take the curve's mean over so many last steps.")
    arms: list[str] | None = Field(default=None, min_length=1, description="Only for these arms.")


class ArmSettings(Settings):
    description: str = Field(default="", description="Shown on the page.")
    recipe: str | None = Field(default=None, description="In place of the study's.")
    size: str | None = Field(default=None, description="In place of the study's.")
    overrides: dict[str, Any] = Field(default={}, alias="set", description="By dotted key, as `--set` takes them.")
    against: str | None = Field(
        default=None, description="The arm that it is paired with: by default the control, and with null none."
    )
    match: Match | None = Field(default=None, description="In place of the study's; null for no matching.")
    measures: dict[str, dict[str, Any] | None] = Field(default={}, description="Merged over the study's.")


class StudySettings(Settings):
    name: str = Field(default="", description="By default the file's name.")
    description: str = Field(default="", description="Shown on the page.")
    recipe: str | None = Field(default=None, description="A file, relative to the study, or a bundled recipe.")
    size: str | None = Field(default=None, description="One of the recipe's `sizes`.")
    overrides: dict[str, Any] = Field(default={}, alias="set", description="For every arm, under its own.")
    seeds: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = Field(
        default=3, description="A list, or a count."
    )
    shared: list[str] = Field(default=[], description="They and all that they need keep the recipe's own seed.")
    control: str | None = Field(default=None, description="By default the first arm.")
    arms: dict[str, ArmSettings | None] = Field(default={}, description="By name.")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        default={}, description="Values by dotted key. Each combination is an arm, or a variant of every arm."
    )
    measures: dict[str, MeasureSettings] = Field(min_length=1, description="By name. The first is the primary one.")
    match: Match | None = Field(default=None, description="Each arm samples as many tokens as the one it is against.")
