"""The one prompt format, which travels with a model so that SFT, RL and evaluation cannot disagree."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from .problem import Message, Problem
from .settings import Settings

FILE_NAME = "prompt_format.json"


class PromptFormat(Settings):
    """How a problem becomes a prompt, and a trace a response."""

    template: Literal["auto", "plain"] = Field(
        default="auto", description="`auto` uses the tokenizer's chat template, or `plain` where it has none."
    )
    plain: str = Field(
        default="User: {question}\nAssistant:",
        pattern=r"\{question\}",
        description="One turn, for a model with no chat template.",
    )
    system: str | None = Field(default=None, description="System prompt. An empty one removes the template's default.")
    instruction: str = Field(default="", description="Added after every question.")
    think_open: str = Field(default="<think>", min_length=1, description="Opens the reasoning.")
    think_close: str = Field(default="</think>", min_length=1, description="Closes the reasoning.")
    think_padding: str = Field(default="\n", description="Stands between the tags and the text in an SFT target.")
    conclusion: str = Field(
        default="\\boxed{{answer}}",
        pattern=r"\{answer\}",
        description="Ends a trace that has no conclusion of its own.",
    )
    stop_tokens: list[str] = Field(default=[], description="Tokens that end a response, beside the model's own.")
    max_prompt_tokens: int | None = Field(default=None, ge=1, description="Defaults to what the model's window leaves.")
    overlong_prompt: Literal["error", "drop", "cut"] = Field(
        default="error",
        description="`drop` skips such problems and counts them; `cut` removes the middle of the prompt.",
    )

    def messages(self, problem: Problem) -> list[Message]:
        *earlier, last = problem.messages()
        if self.system is not None and not any(message["role"] == "system" for message in earlier):
            earlier.insert(0, {"role": "system", "content": self.system})
        return [*earlier, {**last, "content": last["content"] + self.instruction}]

    def target(self, trace: Problem, *, prefilled: bool = False) -> str:
        """The response that SFT teaches. `prefilled` says that the prompt already ends in the opening tag."""
        conclusion = trace.conclusion
        if conclusion is None:
            conclusion = "" if trace.answer is None else self.conclusion.replace("{answer}", trace.answer)
        if not trace.reasoning and not prefilled:
            return conclusion
        pad = self.think_padding
        opening = "" if prefilled else self.think_open + pad
        return f"{opening}{trace.reasoning or ''}{pad}{self.think_close}{pad}{conclusion}"

    def split(self, response: str) -> tuple[str, str | None]:
        """A response's reasoning and conclusion. The conclusion is None when the thinking never ended."""
        reasoning, closed, conclusion = response.rpartition(self.think_close)
        if self.think_open in conclusion:
            return response.replace(self.think_open, "", 1).strip(), None
        return (reasoning.replace(self.think_open, "", 1).strip() if closed else ""), conclusion.strip()

    def save(self, model_folder: Path) -> None:
        (model_folder / FILE_NAME).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    @classmethod
    def of_model(cls, model_folder: Path) -> Self:
        file = model_folder / FILE_NAME
        return cls.model_validate_json(file.read_bytes()) if file.exists() else cls()
