"""The prompt format, applied: the only place where text becomes token ids and ids become text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError

from ..core.errors import InputError
from ..core.problem import Message, Problem
from ..core.prompt_format import PromptFormat
from .tokenizer import load_tokenizer


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: tuple[int, ...]
    prefill: str = ""  # the opening think tag, where the template has already written it


class Prompter:
    def __init__(self, folder: Path, prompt_format: PromptFormat) -> None:
        self.format = prompt_format
        self.tokenizer = load_tokenizer(folder)
        self.uses_template = prompt_format.template == "auto" and bool(self.tokenizer.chat_template)
        config = json.loads((folder / "config.json").read_bytes())
        self.window: int = config.get("max_position_embeddings") or config.get("n_positions") or 2**31

        declared = config.get("eos_token_id")
        ends = [
            self._end_of_turn(),
            self.tokenizer.eos_token_id,
            *(declared if isinstance(declared, list) else [declared]),
        ]
        ends += [self._single_token(token) for token in prompt_format.stop_tokens]
        # The first is the one that SFT teaches.
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(end for end in ends if end is not None))
        if not self.stop_ids:
            raise InputError("This model has no end token.", place=str(folder), fix="Name one in `prompt.stop_tokens`.")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Drops only the final stop token: think tags are special tokens to some tokenizers, and have to stay."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode(list(body), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def prompt(self, messages: list[Message], response_tokens: int, prefix: str = "") -> Prompt | None:
        """None if the prompt is too long and the format says to drop it. `prefix` forces the response's start."""
        text = self._from_template(messages, generate=True) if self.uses_template else self._plain(messages)
        tag = self.format.think_open
        prefill = text[text.rindex(tag) :] if text.rstrip().endswith(tag) else ""
        if prefill and prefix.lstrip().startswith(tag):
            text, prefill = text.removesuffix(prefill), ""
        # A template writes its own BOS, and a second one would make the engine and the trainer disagree.
        ids = [*([] if self.uses_template else self.document_start()), *self.encode(text)] or [self.stop_ids[0]]
        forced = self.encode(prefix) if prefix else []
        fitted = self._fit(ids, response_tokens + len(forced), messages[-1]["content"])
        return None if fitted is None else Prompt((*fitted, *forced), prefill + prefix)

    def target(self, trace: Problem, prompt: Prompt) -> list[int]:
        """Encoded apart from the template, since some templates cut the reasoning out of assistant turns."""
        return [*self.encode(self.format.target(trace, prefilled=bool(prompt.prefill))), self.stop_ids[0]]

    def document_start(self) -> list[int]:
        """The BOS, where this tokenizer puts one before plain text."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("0")[:1] == [bos] else []

    def _from_template(self, messages: list[Message], *, generate: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generate)
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refused a conversation: {error}",
                fix="Remove `prompt.system` if the model takes none, or set `prompt.template: plain`.",
            ) from None

    def _plain(self, messages: list[Message]) -> str:
        parts = []
        for message in messages:
            if message["role"] == "system":
                parts.append(f"{message['content']}\n\n" if message["content"] else "")
            elif message["role"] == "assistant":
                parts.append(f"{message['content']}\n")
            else:
                parts.append(self.format.plain.replace("{question}", message["content"]))
        return "".join(parts)

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes an assistant turn. It need not be the EOS."""
        if not self.uses_template:
            return None
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "END-OF-REPLY"}]
        _, found, tail = self._from_template(turns, generate=False).rpartition("END-OF-REPLY")
        special = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return next((id for id in self.encode(tail) if id in special), None) if found else None

    def _single_token(self, text: str) -> int:
        ids = self.encode(text)
        if len(ids) != 1:
            raise InputError(
                f"`{text}` is {len(ids)} tokens to this model.",
                place="prompt.stop_tokens",
                fix="List single tokens only.",
            )
        return ids[0]

    def _fit(self, ids: list[int], response_tokens: int, question: str) -> list[int] | None:
        room = self.window - response_tokens
        if room < 1:
            raise InputError(
                f"A response of {response_tokens:,} tokens leaves no room in the model's window of {self.window:,}.",
                fix="Lower `max_tokens`, or put an `extend_context` stage before this one.",
            )
        limit = min(room, self.format.max_prompt_tokens or room)
        if len(ids) <= limit:
            return ids
        if self.format.overlong_prompt == "error":
            raise InputError(
                f"The prompt for {question[:60]!r} has {len(ids):,} tokens, and {limit:,} fit.",
                fix="Set `prompt.overlong_prompt` to `drop` or `cut`, or lower `max_tokens`.",
            )
        if self.format.overlong_prompt == "drop":
            return None
        head = limit // 2  # both ends stay, as they hold the template's markers
        return ids[:head] + ids[len(ids) - (limit - head) :]
