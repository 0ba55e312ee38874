"""The settings of a study file."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ...core.settings import Settings

Match = Literal["tokens"]


class MeasureSettings(Settings):
    """One number that is read from each run."""

    stage: str = Field(description="The measure is read from this stage's metrics.")
    metric: str = Field(
        min_length=1,
        description="This is a dotted path into the stage's final metrics, or with `last` the name of a curve.",
    )
    last: int | None = Field(default=None, ge=1, description="Take the curve's mean over so many last steps.")
    arms: list[str] | None = Field(default=None, min_length=1, description="Only these arms have the measure.")


class ArmSettings(Settings):
    """What sets one arm apart."""

    description: str = Field(default="", description="The study's page shows this text.")
    recipe: str | None = Field(default=None, description="The arm uses this recipe in place of the study's.")
    size: str | None = Field(default=None, description="The arm uses this size in place of the study's.")
    overrides: dict[str, Any] = Field(
        default={}, alias="set", description="These settings change, by dotted key as `--set` takes them."
    )
    against: str | None = Field(
        default=None, description="It is paired with this arm: by default the control, and with null none."
    )
    match: Match | None = Field(default=None, description="This replaces the study's `match`; null turns matching off.")
    measures: dict[str, dict[str, Any] | None] = Field(
        default={}, description="These are merged over the study's measures."
    )


class StudySettings(Settings):
    """The top level of a study file."""

    name: str = Field(default="", description="This names the study; by default the file's name does.")
    description: str = Field(default="", description="The study's page shows this text.")
    recipe: str | None = Field(
        default=None, description="The arms vary this bundled recipe, or this file relative to the study."
    )
    size: str | None = Field(default=None, description="Every arm uses this one of the recipe's `sizes`.")
    overrides: dict[str, Any] = Field(
        default={}, alias="set", description="These settings change in every arm, unless it sets them itself."
    )
    seeds: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = Field(
        default=3, description="Each arm runs on these seeds, or on this many."
    )
    shared: list[str] = Field(
        default=[], description="These stages, and all that they need, keep the recipe's own seed."
    )
    control: str | None = Field(
        default=None, description="The other arms are paired with this one; by default with the first."
    )
    arms: dict[str, ArmSettings | None] = Field(default={}, description="Each arm has a name and its changes.")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        default={}, description="Each combination of these values, by dotted key, is an arm or a variant of every arm."
    )
    measures: dict[str, MeasureSettings] = Field(
        min_length=1, description="Each measure has a name. The first is the primary one."
    )
    match: Match | None = Field(default=None, description="Each arm samples as many tokens as the one it is against.")
    sizes: dict[str, dict[str, Any]] = Field(
        default={}, description="`--size` picks one of these, whose keys then replace the study's own."
    )
