"""A model in this process, asked in text."""

from collections.abc import Callable, Sequence
from statistics import fmean

from ..core.generation import Chat, Reply, Sampling
from .engines.base import Completion, Engine, Request, generate
from .prompter import Prompter


class LocalTextModel:
    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self.engine, self.prompter = engine, prompter

    def reply(
        self, chats: Sequence[Chat], sampling: Sampling, on_reply: Callable[[int, Reply], None] | None = None
    ) -> list[Reply]:
        prompts = [self.prompter.prompt(chat.messages, sampling.max_tokens, chat.prefix) for chat in chats]
        replies: dict[int, Reply] = {}

        def deliver(index: int, reply: Reply) -> None:
            replies[index] = reply
            if on_reply:
                on_reply(index, reply)

        for index, prompt in enumerate(prompts):
            if prompt is None:
                deliver(index, Reply("", "skipped", 0))
        # Sorted, so that samples of one prompt share its prefill and a batch holds sequences of like length.
        asked = sorted(
            ((i, prompt) for i, prompt in enumerate(prompts) if prompt), key=lambda x: (len(x[1].ids), x[1].ids)
        )

        def finish(place: int, done: Completion) -> None:
            index, prompt = asked[place]
            text = prompt.prefill + self.prompter.decode(done.token_ids)
            deliver(index, Reply(text, done.finish or "length", len(done.token_ids), fmean(done.logprobs)))

        requests = [Request(prompt.ids, sampling, chats[index].seed, self.prompter.stop_ids) for index, prompt in asked]
        generate(self.engine, requests, finish)
        return [replies[index] for index in range(len(chats))]
