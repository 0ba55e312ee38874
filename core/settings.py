"""The base of every config, and the marks that say how a setting enters a cache key.

A setting is in the key unless it is marked, so a forgotten mark costs a rerun and never serves a stale result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler
from pydantic_core import core_schema

from .errors import InputError


class Settings(BaseModel):
    """Frozen, and unknown keys are errors. Validate with `context={"folder": ...}` to anchor relative paths."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    def fingerprint(self) -> dict[str, Any]:
        """Facts outside the recipe that change the result, such as a hub commit or a verifier's version.

        They join the key. This runs before any stage starts, so an `InputError` here stops a run early.
        """
        return {}


@dataclass(frozen=True)
class Unkeyed:
    """`Annotated[int, Unkeyed()]`: the setting does not change the result."""


@dataclass(frozen=True)
class AddedLater:
    """`Annotated[float, AddedLater(0.0)]`: out of the key while it has the value that gives the old behaviour."""

    old_behaviour: Any


class SpecialText(str):
    """A string whose type tells the planner what it stands for."""

    @classmethod
    def parse(cls, text: str, folder: Path) -> Self:
        return cls(text)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        def validate(text: str, info: core_schema.ValidationInfo) -> SpecialText:
            try:
                return cls.parse(text, Path((info.context or {}).get("folder", ".")))
            except InputError as error:
                raise ValueError(str(error)) from None

        return core_schema.with_info_after_validator_function(validate, core_schema.str_schema(min_length=1))


class Ref(SpecialText):
    """The name of another stage's output. The key holds that output's digest, never the name."""


class ProblemsRef(Ref):
    """A stage that made problems (`raw`), or one of its splits (`raw.test`)."""


class ModelRef(Ref):
    """A model with weights: `base`, a name under `models`, a stage (`rl`) or a checkpoint (`rl@300`, `rl@best`)."""


class TextModelRef(ModelRef):
    """A model that only has to write text, so that it may also be a server."""


class LocalFile(SpecialText):
    """An existing file or folder, made absolute. The key holds its content, never its path."""

    @classmethod
    def parse(cls, text: str, folder: Path) -> Self:
        path = (folder / Path(text).expanduser()).resolve()
        if not path.exists():
            raise InputError(f"There is no file {path}.", fix="Paths are relative to the recipe's folder.")
        return cls(path)


def walk(value: Any, place: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield `value` and everything nested in it, each with its path of keys."""
    yield place, value
    if isinstance(value, BaseModel):
        children = [(name, getattr(value, name)) for name in type(value).model_fields]
    elif isinstance(value, dict):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = list(enumerate(value))
    else:
        return
    for name, child in children:
        yield from walk(child, (*place, name))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested mappings, by dotted name."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
