"""A model that a recipe names and no stage of it makes."""

from dataclasses import dataclass

from ..core.prompt_format import PromptFormat
from ..core.server_settings import ServerSettings
from .recipe_source import Origin


@dataclass(frozen=True)
class OutsideModel:
    text: str | None  # a folder, hub id, registry address or artifact
    server: ServerSettings | None
    prompt: PromptFormat | None
    origin: Origin
