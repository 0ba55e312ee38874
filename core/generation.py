"""Asking a model for text, whether it runs in this process or behind a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from .problem import Message, Problem
from .prompt_format import PromptFormat
from .seeds import derive_seed
from .settings import Settings

# `repetition` is an early stop on a loop. `skipped` is an overlong prompt, dropped.
Finish = Literal["stop", "length", "repetition", "skipped"]
TRUNCATED = ("length", "repetition")


class Sampling(Settings):
    """Every setting that shapes a sample. A checkpoint's `generation_config.json` adds none."""

    max_tokens: int = Field(default=1024, ge=1, description="Longest response, in tokens.")
    temperature: float = Field(default=1.0, ge=0, description="0 is greedy decoding.")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Keep the likeliest tokens that add up to this probability."
    )
    top_k: int | None = Field(default=None, ge=1, description="Keep this many of the likeliest tokens.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens below this share of the top probability.")

    def sampling(self) -> "Sampling":
        """These settings alone, out of a stage config that inherits them."""
        return Sampling(**{name: getattr(self, name) for name in Sampling.model_fields})


@dataclass(frozen=True, slots=True)
class Chat:
    """One request for one reply. Equal requests give equal replies, so give each sample its own seed."""

    messages: list[Message]
    seed: int = 0
    prefix: str = ""  # text that the reply has to start with


def sample_requests(problems: Sequence[Problem], samples: int, prompt_format: PromptFormat, seed: int) -> list[Chat]:
    """A sample's seed depends on its question and number alone, so more samples or problems change no earlier one."""
    return [
        Chat(prompt_format.messages(problem), derive_seed(seed, problem.question, index))
        for problem in problems
        for index in range(samples)
    ]


@dataclass(frozen=True, slots=True)
class Reply:
    text: str  # whole: it starts with the request's prefix, or with a think tag that the template pre-filled
    finish: Finish
    tokens: int  # generated, so without the prefix
    mean_logprob: float | None = None  # None where a server does not tell


class TextModel(Protocol):
    def reply(
        self, chats: Sequence[Chat], sampling: Sampling, on_reply: Callable[[int, Reply], None] | None = None
    ) -> list[Reply]:
        """One reply per chat, in order. `on_reply` gets each one's index as soon as it is done, on this thread."""
        ...


class ModelOpener(Protocol):
    """Turns the model names in a config into models. A stage's context is one."""

    def text_model(self, name: str) -> TextModel: ...

    def model_folder(self, name: str) -> Path: ...
