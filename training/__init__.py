"""The SFT and RL loops and their maths. `Tokens` is what an objective of your own receives."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rl.losses import Tokens

__all__ = ["Tokens"]


def __getattr__(name: str) -> Any:
    if name != "Tokens":
        raise AttributeError(name)
    from .rl.losses import Tokens  # it loads torch, and `plan` imports this package for its settings

    return Tokens
