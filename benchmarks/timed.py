"""Times the steps of our trainers and of TRL's, leaving out start-up and checkpoints on both sides."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from longthink.core import Artifact, Problem, Reporter, Resources
from longthink.data_pipeline import write_problems
from longthink.infra.model_size import count_parameters
from longthink.modeling.backends.learner import MOMENTS
from longthink.modeling.engines.base import Completion, Request
from longthink.modeling.engines.queue import Engine
from longthink.modeling.onednn import linear
from longthink.stages import Context, find_stage

ON_GPU = torch.cuda.is_available()


def resources_for(arguments: argparse.Namespace, **changes: Any) -> Resources:
    sizes = {"micro_batch_tokens": 16384, "kv_cache_gb": 20, "max_sequences": 1024} if ON_GPU else {}
    return Resources.model_validate({"precision": arguments.precision, "engine": {"kind": "local"}, **sizes, **changes})


def now() -> float:
    """Read the clock once the GPU has caught up."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class _Enough(Exception):
    """Ends a stage after its last timed step, before it saves a model."""


class StepLog(Reporter):
    """Keeps each step's metrics."""

    def __init__(self, stop_after: int | None = None) -> None:
        super().__init__()
        self.rows: list[dict[str, float]] = []
        self._stop_after = stop_after

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        if "seconds" in values:
            self.rows.append({**values, "cpu_clock": time.process_time()})
        if len(self.rows) == self._stop_after:
            raise _Enough


def our_steps(
    kind: str, model: Path, problems: Sequence[Problem], steps: int, resources: Resources, /, **settings: Any
) -> list[dict[str, float]]:
    """Run a training stage, and return each step's metrics, with its `seconds` and this process's CPU clock."""
    log = StepLog(stop_after=steps)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(_Enough):
        given = {"steps": steps, "checkpoints": {"resume_seconds": 1e9}, **settings}
        run_stage(kind, given, model, problems, resources, Path(scratch), log)
    return log.rows


def run_stage(
    kind: str,
    settings: Mapping[str, Any],
    model: Path,
    problems: Sequence[Problem],
    resources: Resources,
    folder: Path,
    report: Reporter,
) -> Path:
    """Run a stage in `folder` on the inputs `base` and `data`, and return the folder of its result."""
    inputs = {"base": Artifact(kind="model", path=model), "data": Artifact(kind="problems", path=folder)}
    stage, context = find_stage(kind), Context.under(folder, inputs, resources)
    write_problems(problems, folder)
    context.report = report
    stage.run(stage.config.model_validate(settings), inputs, context)
    return context.out


def trl_settings(arguments: argparse.Namespace, steps: int) -> dict[str, Any]:
    """Return TRL's arguments. Its defaults recompute activations and use bf16, and both are slower on most CPUs."""
    return {
        "output_dir": tempfile.gettempdir(),
        "max_steps": steps,
        "use_cpu": not ON_GPU,
        "bf16": arguments.precision == "bf16",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": "float32", "use_kernels": False},  # those would be fetched from the hub
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
    }


def allocate_moments(optimizer: torch.optim.Optimizer) -> None:
    """Create Adam's moments now, as zeros. It would make them only at its first update."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            moments = {key: torch.zeros_like(parameter) for key in MOMENTS}
            optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}


def trl_steps(trainer: Any) -> list[dict[str, float]]:
    """Run a TRL trainer, and return each step's metrics with its `seconds`."""
    from transformers import TrainerCallback

    marks: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
            allocate_moments(optimizer)  # or a first step would take less memory than any other

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_step_begin

    trainer.add_callback(Clock())
    trainer.train()
    spans = zip(marks[::2], marks[1::2], trainer.state.log_history, strict=False)
    return [{**logged, "seconds": end - start} for start, end, logged in spans]


def prescribe_lengths(length_of: Callable[[Request], int]) -> None:
    """Make responses end at a length of our choosing, in place of the model's. The decoding itself is real."""
    submit, poll = Engine.submit, Engine.poll

    def shortened(request: Request) -> Request:
        tokens = min(request.sampling.max_tokens, length_of(request) - len(request.response_ids))
        return replace(request, stop_ids=(), sampling=request.sampling.model_copy(update={"max_tokens": tokens}))

    def marked(done: Completion) -> Completion:
        if len(done.request.response_ids) + len(done.token_ids) == length_of(done.request):
            done.finish = "stop"
        return done

    Engine.submit = lambda self, requests, priority=0: submit(self, list(map(shortened, requests)), priority)
    Engine.poll = lambda self: [marked(done) for done in poll(self)]


def share_of_matmul_peak(model: Path, weight_uses: float, seconds: float, precision: str) -> float:
    """Return the share of the peak that a step reached, if it took `weight_uses` operations for each weight.

    A token takes two to generate, and six to train on. Prompts and attention are not counted.
    """
    return count_parameters(model) * weight_uses / seconds / matmul_peak(precision)


def matmul_peak(precision: str) -> float:
    """Measure the operations a second in a large matmul, by the faster of torch's default kernel and oneDNN."""
    size = 8192 if ON_GPU else 2048
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if ON_GPU else "cpu")
    times = []
    for multiply in (torch.nn.functional.linear, linear) * 4:
        start = now()
        multiply(matrix, matrix)
        times.append(now() - start)
    return 2 * size**3 / min(times)
