"""Trains one model with our GRPO and with TRL's, and compares held-out accuracy against responses and against time.

Both get the same start, problems in the same order, reward and settings. Time counts the steps alone, and one evaluator
scores both trainers' checkpoints afterwards. `ratio` is TRL's time to the same accuracy over ours.
"""

import argparse
import json
import random
import re
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from learning_curves import compare, draw
from sides import Figures, model_folder, parser_for, run_side, serve_if_asked, sweep_micro_batch

from longthink.core import Problem, PromptFormat, Reporter, Sampling
from longthink.core.artifact import checkpoint_folder
from longthink.data_pipeline.generators.builtin import running_total

PROMPTS, SAMPLES, TOKENS, RATE = 4, 8, 48, 1e-5
START = {"steps": 24, "batch_size": 6, "optimizer": {"lr": 1e-4, "warmup": 3, "schedule": "linear"}}
LESSONS, PRACTICE = 150, 400  # problems for the start, and for RL
SYSTEM = [{"role": "system", "content": ""}]  # the template's own would add 20 tokens to every prompt


def problems_of(arguments: argparse.Namespace) -> tuple[list[Problem], list[Problem], list[Problem]]:
    """Generate word problems, no two alike: for the start, for RL, and for the test."""
    rng, rows = random.Random(0), {}
    while len(rows) < LESSONS + PRACTICE + arguments.test:
        row = running_total(rng, changes=2, largest=5, show_steps=0.4)
        rows[row["question"]] = row
    problems = [
        Problem(id=str(number), history=SYSTEM, verifier=None, **row) for number, row in enumerate(rows.values())
    ]
    return problems[:LESSONS], problems[LESSONS : LESSONS + PRACTICE], problems[LESSONS + PRACTICE :]


def is_right(response: str, answer: str | None) -> float:
    return float(re.findall(r"\\boxed\{([^{}]*)\}", response)[-1:] == [answer])


def reward(problem: Problem, response: str, verdict: Any) -> float:
    return is_right(response, problem.answer)


def accuracy(folder: Path, arguments: argparse.Namespace) -> float:
    """Sample once for each test problem, at the temperature of training."""
    import timed

    from longthink.modeling.engines.base import Request, generate
    from longthink.modeling.engines.local import open_decoder
    from longthink.modeling.prompter import Prompter

    prompter, test = Prompter(start_folder(arguments), PromptFormat()), problems_of(arguments)[2]
    requests = [
        Request(prompt.ids, Sampling(max_tokens=TOKENS), arguments.seed * len(test) + place, prompter.stop_ids)
        for place, prompt in enumerate(prompter.prompts([problem.messages() for problem in test], TOKENS))
    ]
    done = generate(open_decoder(folder, timed.resources_for(arguments), Reporter()), requests)
    return fmean(
        is_right(prompter.decode(each.token_ids), problem.answer) for each, problem in zip(done, test, strict=True)
    )


def start_folder(arguments: argparse.Namespace) -> Path:
    return arguments.folder / "start" / "out"


def make_start(arguments: argparse.Namespace) -> Figures:
    """Teach the format by SFT. Some traces work the answer out and the rest guess, which leaves RL room."""
    import timed

    model, lessons, resources = model_folder(arguments.model), problems_of(arguments)[0], timed.resources_for(arguments)
    settings = {"traces": "data", **START}
    timed.run_stage("sft", settings, model, lessons, resources, start_folder(arguments).parent, Reporter())
    return {}


def scored_steps(arguments: argparse.Namespace) -> range:
    return range(arguments.every, arguments.steps + 1, arguments.every)


def curve(steps: list[Figures], checkpoints: list[Path], arguments: argparse.Namespace) -> dict[str, Any]:
    """Return a run's figures at each of its checkpoints, and its reward and length at each step."""
    clock = list(accumulate(step["seconds"] for step in steps))
    return {
        "total_seconds": clock[-1],
        "responses": [step * PROMPTS * SAMPLES for step in scored_steps(arguments)],
        "seconds": [clock[step - 1] for step in scored_steps(arguments)],
        "accuracy": [accuracy(folder, arguments) for folder in checkpoints],
        "steps": [{key: step[key] for key in ("seconds", "reward", "length", "grad_norm")} for step in steps],
    }


def ours(arguments: argparse.Namespace) -> dict[str, Any]:
    import timed

    settings = {
        "problems": "data",
        "seed": arguments.seed,
        "steps": arguments.steps,
        "prompts": PROMPTS,
        "samples": SAMPLES,
        "max_tokens": TOKENS,
        "loss": {"reduce": "token"},
        "optimizer": {"lr": RATE},
        "reward": {"truncated": "grade", "custom": {"right_answer": f"{__file__}:reward"}},
        "checkpoints": {"every": arguments.every, "resume_seconds": 1e9},
    }
    practice, log = problems_of(arguments)[1], timed.StepLog()
    with tempfile.TemporaryDirectory() as scratch:
        resources = timed.resources_for(arguments)
        out = timed.run_stage("rl", settings, start_folder(arguments), practice, resources, Path(scratch), log)
        return curve(log.rows, [checkpoint_folder(out, step) for step in scored_steps(arguments)], arguments)


def trl(arguments: argparse.Namespace) -> dict[str, Any]:
    import timed
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from longthink.training.data_cursor import DataCursor

    def right_answer(completions: list, answer: list[str], **_: object) -> list[float]:
        return [is_right(completion[0]["content"], own) for completion, own in zip(completions, answer, strict=True)]

    practice = problems_of(arguments)[1]
    in_our_order = [practice[index] for index in DataCursor(PRACTICE, arguments.seed).take(arguments.steps * PROMPTS)]
    rows = Dataset.from_list([{"prompt": problem.messages(), "answer": problem.answer} for problem in in_our_order])
    with tempfile.TemporaryDirectory() as scratch:
        saving = {
            "output_dir": scratch,
            "save_strategy": "steps",
            "save_steps": arguments.every,
            "save_only_model": True,
        }
        config = GRPOConfig(
            seed=arguments.seed,
            shuffle_dataset=False,
            per_device_train_batch_size=arguments.peer_micro_batch,
            gradient_accumulation_steps=PROMPTS * SAMPLES // arguments.peer_micro_batch,
            num_generations=SAMPLES,
            max_completion_length=TOKENS,
            beta=0.0,
            loss_type="dapo",
            learning_rate=RATE,
            **timed.trl_settings(arguments, arguments.steps) | saving,
        )
        steps = timed.trl_steps(GRPOTrainer(str(start_folder(arguments)), right_answer, config, rows))
        steps = [{**step, "length": step["completions/mean_length"]} for step in steps]
        return curve(steps, [Path(scratch, f"checkpoint-{step}") for step in scored_steps(arguments)], arguments)


TRAINERS = {"longthink": ours, "trl": trl}
PREPARATIONS = {"start": make_start, "untrained": lambda given: {"accuracy": accuracy(start_folder(given), given)}}


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Run each trainer on each seed, in turn, and compare them."""
    run_side("start", arguments, "--folder", folder)
    one_step = ("--folder", folder, "--steps", 1, "--every", 2)
    sweep = sweep_micro_batch("trl", PROMPTS * SAMPLES, arguments, *one_step, figure="total_seconds")
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in TRAINERS}
    for seed in range(arguments.repeats):
        options = ("--folder", folder, "--seed", seed, "--peer-micro-batch", arguments.peer_micro_batch)
        at_start = {"responses": 0, "seconds": 0.0, **run_side("untrained", arguments, *options)}
        for name in TRAINERS:
            run: dict[str, Any] = run_side(name, arguments, *options)
            runs[name].append(run | {key: [value, *run[key]] for key, value in at_start.items()})
    seconds_by_size = {size: run["total_seconds"] for size, run in sweep.items()}
    return {**compare(runs), "runs": runs, "peer_sweep": seconds_by_size}


def main() -> None:
    parser = parser_for(__doc__, with_problems=False)
    parser.add_argument("--steps", type=int, default=9, help="of each run; there is one run a seed for each repeat")
    parser.add_argument("--every", type=int, default=3, help="steps between two scored checkpoints")
    parser.add_argument("--test", type=int, default=128, help="held-out problems")
    parser.add_argument("--peer-micro-batch", type=int, help="TRL's; by default a sweep finds the fastest")
    parser.add_argument("--out", type=Path, default=Path("learning"), help="writes OUT.json and OUT.png")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve_if_asked(arguments, TRAINERS | PREPARATIONS)
    if not 0 < arguments.every <= arguments.steps or not 0 < arguments.test <= 10_000:
        parser.error("--every has to be from 1 to --steps, and --test from 1 to 10,000")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        result = {**measure(arguments, Path(folder)), "settings": vars(arguments)}
    text = json.dumps(result, default=str)
    Path(f"{arguments.out}.json").write_text(text)
    draw(result, Path(f"{arguments.out}.png"))
    shown = ("ratio", "same_accuracy", "seconds_to_it", "ratio_per_response", "agree_per_response")
    print(text if arguments.json else "\n".join(f"{key}: {result[key]}" for key in shown))


if __name__ == "__main__":
    main()
