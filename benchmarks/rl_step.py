"""One GRPO step against TRL's GRPOTrainer: with rewards that vary in every group, and then with the real verifier."""

import argparse
import json
from dataclasses import replace
from functools import partial

from sides import Figures, alternate, model_folder, parser_for, peak_gb, ratio, serve_if_asked, show, sweep_micro_batch
from trl_vllm import add_vllm
from varying_reward import OURS, of_text

from longthink.core import Problem
from longthink.data_pipeline import load_problems

PROMPTS, SAMPLES, TOKENS = 4, 8, 192
LONGEST_PROMPT = 1024  # in tokens, for vLLM


def problems_of(arguments: argparse.Namespace) -> list[Problem]:
    return load_problems(arguments.problems).problems[: arguments.prompts]


def steps_to_take(arguments: argparse.Namespace) -> int:
    """Return how many steps to run, of which the last is timed. A GPU's first two set its kernels up."""
    import timed

    return arguments.steps or (3 if timed.ON_GPU else 1)


def ours(arguments: argparse.Namespace, *, verified: bool = False, length: int | None = None) -> Figures:
    import timed

    problems, folder = problems_of(arguments), model_folder(arguments.model)
    settings = {
        "problems": "data",
        "prompts": arguments.prompts,
        "samples": SAMPLES,
        "max_tokens": arguments.tokens,
        "loss": {"reduce": "token"},
    }
    if verified:
        settings["reward"] = {"truncated": "grade"}  # as TRL does
    else:
        problems = [replace(problem, verifier=None) for problem in problems]
        settings["reward"] = OURS
    if length:
        timed.prescribe_lengths(lambda request: length)
        settings |= {"prompts": 1, "samples": 2, "max_tokens": length}
    resources = timed.resources_for(arguments, **arguments.resources)
    step = timed.our_steps("rl", folder, problems, steps_to_take(arguments), resources, **settings)[-1]
    figures = {"seconds": step["seconds"], "peak_gb": peak_gb(), "tokens": step["tokens"]}
    weight_uses = step["tokens"] * (2 + 6 * (1 - step["no_signal"]))
    share = timed.share_of_matmul_peak(folder, weight_uses, step["seconds"], arguments.precision)
    return {**figures, "groups_with_signal": 1 - step["no_signal"], "share_of_matmul_peak": share}


def trl(arguments: argparse.Namespace, *, verified: bool = False, vllm: bool = False) -> Figures:
    sampling = add_vllm(arguments, LONGEST_PROMPT + arguments.tokens) if vllm else {}

    import timed
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.rewards import accuracy_reward

    def varying(completions: list, **_: object) -> list[float]:
        return [of_text(None, completion[0]["content"], None) for completion in completions]

    responses = arguments.prompts * SAMPLES
    config = GRPOConfig(
        per_device_train_batch_size=arguments.peer_micro_batch,
        gradient_accumulation_steps=responses // arguments.peer_micro_batch,
        num_generations=SAMPLES,
        max_completion_length=arguments.tokens,
        beta=0.0,
        loss_type="dapo",
        **sampling,
        **timed.trl_settings(arguments, steps_to_take(arguments)),
    )
    rows = Dataset.from_list([{"prompt": p.messages(), "solution": f"${p.answer}$"} for p in problems_of(arguments)])
    reward = accuracy_reward if verified else varying
    folder = model_folder(arguments.model)
    step = timed.trl_steps(GRPOTrainer(str(folder), reward, config, rows))[-1]
    tokens = step["completions/mean_length"] * responses
    figures = {"seconds": step["seconds"], "peak_gb": peak_gb(), "tokens": tokens}
    share = timed.share_of_matmul_peak(folder, 8 * tokens, step["seconds"], arguments.precision)
    return {**figures, "share_of_matmul_peak": share}


SIDES = {
    "longthink": ours,
    "trl": trl,
    "trl, vllm": partial(trl, vllm=True),
    "longthink, verifier": partial(ours, verified=True),
    "trl, verifier": partial(trl, verified=True),
    "longthink, 96 tokens": partial(ours, length=96),
    "longthink, 960 tokens": partial(ours, length=960),
}
RATIOS = {  # a figure, and the sides above and below the line
    "ratio": ("seconds", "trl", "longthink"),
    "memory_ratio": ("peak_gb", "longthink", "trl"),
    "vllm_ratio": ("seconds", "trl, vllm", "longthink"),
    "verifier_ratio": ("seconds", "trl, verifier", "longthink, verifier"),
    "time_at_10x_length": ("seconds", "longthink, 960 tokens", "longthink, 96 tokens"),
    "memory_at_10x_length": ("peak_gb", "longthink, 960 tokens", "longthink, 96 tokens"),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peer-micro-batch", type=int, help="TRL's; by default a sweep over half a step finds it")
    parser.add_argument("--vllm-python", help="an interpreter that has vLLM, to measure TRL with it as well")
    parser.add_argument("--ratios", nargs="+", choices=RATIOS, default=list(RATIOS), help="measure only these")
    parser.add_argument("--prompts", type=int, default=PROMPTS, help="in a step")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of a response, at most")
    parser.add_argument("--steps", type=int, help="of which the last is timed; by default 1 on a CPU and 3 on a GPU")
    parser.add_argument("--resources", type=json.loads, default={}, help="longthink's, as JSON")
    arguments = parser.parse_args()
    serve_if_asked(arguments, SIDES)
    ratios = [name for name in arguments.ratios if name != "vllm_ratio" or arguments.vllm_python]
    if not ratios:
        parser.error("vllm_ratio needs --vllm-python")
    half = max(arguments.prompts // 2, 1)
    sweep = sweep_micro_batch("trl", half * SAMPLES, arguments, "--prompts", half)
    names = list(dict.fromkeys(side for name in ratios for side in RATIOS[name][1:]))
    results = alternate(names, arguments, "--peer-micro-batch", arguments.peer_micro_batch)
    headline = {name: ratio(results, *RATIOS[name]) for name in ratios}
    show({**headline, "peer_sweep": sweep}, results, arguments)


if __name__ == "__main__":
    main()
