"""Times SFT steps against TRL's SFTTrainer, on the same token ids with loss on the response only."""

import argparse
import json
from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

from sides import Figures, alternate, model_folder, parser_for, peak_gb, ratio, serve_if_asked, show, sweep_micro_batch

from longthink.core import Problem, PromptFormat
from longthink.data_pipeline import load_problems

BATCH, RATE = 8, 2e-5


def traces_of(arguments: argparse.Namespace) -> list[Problem]:
    """Load one batch, so that both sides see the same rows at every step."""
    return load_problems(arguments.problems).problems[:BATCH]


def figures(steps: list[dict[str, float]], tokens: float, arguments: argparse.Namespace) -> Figures:
    """Time the steps after the first third, which sets kernels up. Equal losses show that the work was the same."""
    import timed

    seconds = median(step["seconds"] for step in steps[max(len(steps) // 3, 1) :])
    measured = {"seconds": seconds, "peak_gb": peak_gb(), "tokens": tokens}
    share = timed.share_of_matmul_peak(model_folder(arguments.model), 6 * tokens, seconds, arguments.precision)
    return {**measured, "share_of_matmul_peak": share, "first_loss": steps[0]["loss"], "last_loss": steps[-1]["loss"]}


def ours(arguments: argparse.Namespace, *, liger: bool = True) -> Figures:
    import timed

    folder, resources = model_folder(arguments.model), timed.resources_for(arguments, **arguments.resources)
    settings = {"traces": "data", "batch_size": BATCH, "optimizer": {"lr": RATE}}
    with nullcontext() if liger else patch("longthink.modeling.networks.use_liger_if_installed"):
        steps = timed.our_steps("sft", folder, traces_of(arguments), arguments.steps, resources, **settings)
    return figures(steps, steps[-1]["tokens"], arguments)


def trl(arguments: argparse.Namespace, *, liger: bool = False) -> Figures:
    import timed
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from longthink.modeling.prompter import Prompter
    from longthink.training.sft_encoding import trace_examples

    folder = model_folder(arguments.model)
    examples, _ = trace_examples(traces_of(arguments), Prompter(folder, PromptFormat()), None)
    rows = [{"input_ids": [*p, *r], "completion_mask": [0] * len(p) + [1] * len(r)} for p, r in examples]
    micro_batch = arguments.peer_micro_batch
    config = SFTConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        completion_only_loss=True,
        learning_rate=RATE,
        max_length=None,  # by default it cuts rows at 1,024 tokens
        use_liger_kernel=liger,
        **timed.trl_settings(arguments, arguments.steps),
    )
    steps = timed.trl_steps(SFTTrainer(str(folder), config, train_dataset=Dataset.from_list(rows)))
    return figures(steps, sum(len(response) for _, response in examples), arguments)


SIDES = {"longthink": ours, "trl": trl}
LIGER_SIDES = {"longthink, no Liger": partial(ours, liger=False), "trl, Liger": partial(trl, liger=True)}  # for a GPU


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peer-micro-batch", type=int, help="TRL's; by default a sweep finds the fastest")
    parser.add_argument("--steps", type=int, default=3, help="of which the first third are not timed")
    parser.add_argument("--resources", type=json.loads, default={}, help="longthink's, as JSON")
    arguments = parser.parse_args()
    serve_if_asked(arguments, SIDES | LIGER_SIDES)
    sweep = sweep_micro_batch("trl", BATCH, arguments, "--steps", 2)
    results = alternate(list(SIDES), arguments, "--peer-micro-batch", arguments.peer_micro_batch)
    headline = {
        "ratio": ratio(results, "seconds", "trl", "longthink"),
        "memory_ratio": ratio(results, "peak_gb", "longthink", "trl"),
        "peer_sweep": sweep,
    }
    show(headline, results, arguments)


if __name__ == "__main__":
    main()
