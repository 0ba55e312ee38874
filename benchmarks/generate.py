"""The rollouts of rl_step.py, against the faster of `generate` and transformers' continuous batching."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from rl_step import PROMPTS, SAMPLES, TOKENS, problems_of
from sides import Figures, alternate, model_folder, parser_for, ratio, serve_if_asked, show

from longthink.core import PromptFormat, Reporter, Sampling

Prompts = list[tuple[int, ...]]


def prompts_and_stops(arguments: argparse.Namespace) -> tuple[Prompts, tuple[int, ...]]:
    from longthink.modeling.prompter import Prompter

    prompter = Prompter(model_folder(arguments.model), PromptFormat())
    prompts = [prompter.prompt(problem.messages(), TOKENS) for problem in problems_of(arguments)]
    return [prompt.ids for prompt in prompts if prompt for _ in range(SAMPLES)], prompter.stop_ids


def measure(sample: Callable[[int], int]) -> Figures:
    """Time `sample`, which takes a length limit and returns the number of tokens generated."""
    import timed

    sample(TOKENS if timed.ON_GPU else 2)  # the first call sets kernels up
    start = timed.now()
    tokens = sample(TOKENS)
    return {"tokens_per_second": tokens / (timed.now() - start), "tokens": tokens}


def engine(arguments: argparse.Namespace, *, vllm: bool = False) -> Figures:
    import timed

    from longthink.core.resources import EngineResources
    from longthink.modeling.engines.base import Request, generate
    from longthink.modeling.engines.factory import open_engine

    prompts, stops = prompts_and_stops(arguments)
    resources = timed.resources_for(arguments)
    if vllm:
        resources = resources.model_copy(update={"engine": EngineResources(kind="vllm", python=arguments.vllm_python)})
    longest = max(map(len, prompts)) + TOKENS
    opened = open_engine(model_folder(arguments.model), resources, Reporter(), max_length=longest)

    def sample(limit: int) -> int:
        requests = [Request(ids, Sampling(max_tokens=limit), seed, stops) for seed, ids in enumerate(prompts)]
        return sum(len(done.token_ids) for done in generate(opened, requests))

    try:
        return measure(sample)
    finally:
        opened.close()


def transformers(arguments: argparse.Namespace, *, continuous: bool = False) -> Figures:
    import timed
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    prompts, stops = prompts_and_stops(arguments)
    dtype = torch.bfloat16 if arguments.precision == "bf16" else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(model_folder(arguments.model), dtype=dtype)
    model.to("cuda" if timed.ON_GPU else "cpu")

    def sample(limit: int) -> int:
        config = GenerationConfig(
            max_new_tokens=limit, do_sample=True, top_k=0, eos_token_id=list(stops), pad_token_id=stops[0]
        )
        if continuous:  # small pages, so that a group can share its prompt's
            batching = ContinuousBatchingConfig(
                page_size=32, num_blocks=512, max_batch_tokens=512, auto_switch_to_flash=False
            )
            outputs = model.generate_batch([list(ids) for ids in prompts], config, batching)
            return sum(len(output.generated_tokens) for output in outputs.values())
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        rows = [torch.tensor(ids, device=model.device) for ids in prompts]
        ids, mask = pad(rows), pad([torch.ones_like(row) for row in rows])
        new = model.generate(ids, config, attention_mask=mask)[:, ids.shape[1] :].tolist()
        return sum(next((place + 1 for place, token in enumerate(row) if token in stops), len(row)) for row in new)

    return measure(sample)


SIDES = {
    "longthink": engine,
    "generate": transformers,
    "continuous batching": partial(transformers, continuous=True),
    "vllm": partial(engine, vllm=True),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vllm-python", help="an interpreter that has vLLM, to measure it as well")
    parser.add_argument("--prompts", type=int, default=PROMPTS, help=f"with {SAMPLES} responses each")
    arguments = parser.parse_args()
    serve_if_asked(arguments, SIDES)
    results = alternate([name for name in SIDES if name != "vllm" or arguments.vllm_python], arguments)
    against = {name: ratio(results, "tokens_per_second", "longthink", name) for name in results}
    headline = {"ratio": min(against["generate"], against["continuous batching"]), "vllm_ratio": against.get("vllm")}
    show(headline, results, arguments)


if __name__ == "__main__":
    main()
