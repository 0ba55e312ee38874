"""Runs everything that one GPU can show, in parts of under ten minutes, and adds each part's results to a JSON file.

It needs no network. Without a GPU it rehearses the same steps at a tiny size, and the timings then mean nothing.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from shaped_models import save_problems
from sides import figures_in

from longthink.infra.files import write_atomically
from longthink.infra.versions import default_vllm_python, library_versions

Results = dict[str, dict[str, Any]]  # by the name of a test or a side. Each has an `outcome`.

BENCHMARKS = Path(__file__).resolve().parent
VARIABLES = {"HF_HUB_OFFLINE": "1", "LONGTHINK_TEST_REHEARSAL": "1"}
GRACE_SECONDS = 20  # for pytest to write its report after an interrupt
ASK_DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'cpu')"


@dataclass(frozen=True)
class Job:
    """The model's shape, the length of a response, and the steps to run."""

    shape: str
    tokens: int
    steps: int


# `sft-small` has the size at which SFT was once half as fast as TRL's, and where launching kernels is the cost.
JOBS = {
    "sft": Job("qwen3-1.7b", 4096, 9),
    "sft-small": Job("smollm2-135m", 128, 30),
    "grpo": Job("qwen3-1.7b", 4096, 2),
}
REHEARSAL = Job("tiny", 32, 2)


@dataclass
class Part:
    """What the commands of one part share."""

    on_gpu: bool
    scratch: Path
    deadline: float

    def run(self, *arguments: object) -> tuple[str, str]:
        """Run Python until the deadline. Return `passed`, `failed` or `out of time`, and what it printed."""
        if time.monotonic() >= self.deadline:
            return "out of time", ""
        variables = {**os.environ, **VARIABLES, "LONGTHINK_TEST_VLLM_PYTHON": default_vllm_python() or ""}
        command = [sys.executable, *map(str, arguments)]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            child = subprocess.Popen(
                command, stdout=log, stderr=log, env=variables, cwd=BENCHMARKS.parent, start_new_session=True
            )
            try:
                outcome = "failed" if child.wait(self.deadline - time.monotonic()) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            finally:
                stop(child)
            log.seek(0)
            return outcome, log.read()

    def job(self, name: str) -> Job:
        return JOBS[name] if self.on_gpu else REHEARSAL

    def side(self, script: str, side: str, job: Job, *options: object) -> dict[str, Any]:
        """Measure one side of a benchmark on the job's model, which is made on first use."""
        model, problems = self.scratch / job.shape, self.scratch / "problems.jsonl"
        if not (model / "tokenizer.json").exists():
            outcome, printed = self.run(BENCHMARKS / "shaped_models.py", job.shape, model)
            if outcome != "passed":
                return {"outcome": outcome, "log": printed[-3000:]}
        save_problems(problems, job.tokens)
        precision = "bf16" if self.on_gpu else "fp32"
        inputs = ["--model", model, "--problems", problems, "--precision", precision, "--steps", job.steps]
        outcome, printed = self.run(BENCHMARKS / script, "--side", side, *inputs, *options)
        return {"outcome": outcome, **(figures_in(printed) if outcome == "passed" else {"log": printed[-3000:]})}


def stop(child: subprocess.Popen) -> None:
    """End a command and whatever it has started, so that the next one has the GPU to itself."""
    with contextlib.suppress(ProcessLookupError):
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def run_tests(*selection: str, part: Part) -> Results:
    """Run pytest, and return each test's outcome with the figures that it recorded."""
    report = part.scratch / "report.xml"
    report.unlink(missing_ok=True)
    options = ["--junitxml", report, "-o", "junit_family=xunit1", "--tb=short", "--continue-on-collection-errors"]
    outcome, printed = part.run("-m", "pytest", *options, *selection)
    results: Results = {} if outcome == "passed" else {"pytest": {"outcome": outcome, "log": printed[-1000:]}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        result = {"outcome": "passed", "seconds": float(case.get("time", 0))}
        for detail in case.iter():
            if detail.tag == "property":
                result[detail.attrib["name"]] = json.loads(detail.attrib["value"])
            elif detail.tag == "skipped":
                result |= skipped(detail.attrib["message"])
            elif detail.tag in ("failure", "error"):
                result |= {"outcome": "failed", "log": (detail.text or "")[-3000:]}
        if "name" in case.attrib:  # an interrupted test has none
            results[case.attrib["name"]] = result
    return results


def skipped(reason: str) -> dict[str, Any]:
    return {"outcome": "skipped", "reason": reason}


def sft(name: str, part: Part) -> Results:
    """Time SFT on eight traces. At full length both sides take one trace a pass, which fits 80 GB."""
    job = part.job(name)
    one_a_pass = ["--peer-micro-batch", 1, "--resources", json.dumps({"micro_batch_tokens": job.tokens})]
    options = one_a_pass if name == "sft" else ["--peer-micro-batch", 8]
    results = {side: part.side("sft.py", side, job, *options) for side in ("longthink", "trl")}
    for side in ("longthink, no Liger", "trl, Liger"):
        has_liger = part.on_gpu and find_spec("liger_kernel")
        results[side] = (
            part.side("sft.py", side, job, *options) if has_liger else skipped("needs liger-kernel and a GPU")
        )
    return results


def grpo(part: Part) -> Results:
    """Time GRPO on 4 prompts with 8 responses each, on both engines."""
    job = part.job("grpo")

    def on(engine: dict[str, Any]) -> dict[str, Any]:
        resources = {"micro_batch_tokens": job.tokens, "max_sequences": 32, "engine": engine}
        return part.side("rl_step.py", "longthink", job, "--tokens", job.tokens, "--resources", json.dumps(resources))

    results = {"longthink": on({"kind": "local"})}
    results["longthink, vLLM"] = on({"kind": "vllm"}) if default_vllm_python() else skipped("needs vLLM")
    return results


def grpo_by_trl(part: Part) -> Results:
    """Time the same steps in TRL, whose sampling takes most of a part."""
    job = part.job("grpo")
    return {"trl": part.side("rl_step.py", "trl", job, "--tokens", job.tokens, "--peer-micro-batch", 1)}


ENGINE_TESTS = "tests/modeling/engines"
PARTS: dict[str, Callable[..., Results]] = {
    "tests": partial(run_tests, "tests/modeling", "tests/training", "-m", "gpu", "-k", "not vllm and not test_one_gpu"),
    "ranks": partial(run_tests, "tests/training/test_one_gpu.py", "-k", "two_ranks"),
    "experts": partial(run_tests, "tests/training/test_one_gpu.py", "-k", "mixture"),
    "sft": partial(sft, "sft"),
    "sft-small": partial(sft, "sft-small"),
    "grpo": grpo,
    "grpo-trl": grpo_by_trl,
    "vllm": partial(run_tests, ENGINE_TESTS, "-m", "gpu", "-k", "vllm and not test_vllm_families"),
    "vllm-families": partial(run_tests, f"{ENGINE_TESTS}/test_vllm_families.py", "-m", "gpu"),
    "vllm-rl": partial(run_tests, "tests/training/rl/test_with_vllm.py", "-m", "gpu"),
}


def ratios(parts: dict[str, Results]) -> dict[str, float]:
    """Return each of longthink's rates in tokens a second, over that of TRL's fastest side."""
    found = {}
    for name, peers_part in {"sft": "sft", "sft-small": "sft-small", "grpo": "grpo-trl"}.items():
        sides = parts.get(name, {}) | parts.get(peers_part, {})
        rates = {side: result["tokens"] / result["seconds"] for side, result in sides.items() if "tokens" in result}
        if peer := max((rate for side, rate in rates.items() if side.startswith("trl")), default=None):
            found |= {f"{name}: {side}": rate / peer for side, rate in rates.items() if side.startswith("longthink")}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="in the order to run them")
    parser.add_argument("--out", type=Path, default=Path("one-gpu.json"), help="other parts' results in it are kept")
    parser.add_argument("--seconds", type=float, default=540, help="after which a part is cut short")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):  # either ends the running command too, even under `nohup … &`
        signal.signal(number, signal.default_int_handler)

    device = subprocess.check_output([sys.executable, "-c", ASK_DEVICE], text=True).strip()
    record = json.loads(arguments.out.read_text()) if arguments.out.exists() else {"device": device, "parts": {}}
    if record["device"] != device:
        sys.exit(f"{arguments.out} has results from {record['device']}, and this is {device}. Give another --out.")
    record["versions"] = library_versions()

    is_sound = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            results = PARTS[name](part=Part(device != "cpu", Path(scratch), time.monotonic() + arguments.seconds))
            record["parts"][name] = results
            record["times_trl"] = ratios(record["parts"])
            write_atomically(arguments.out, json.dumps(record, indent=1))
            outcomes = Counter(result["outcome"] for result in results.values())
            print(f"{name}: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.items())}", flush=True)
            is_sound &= outcomes.keys() <= {"passed", "skipped"}
    for name, ratio in record["times_trl"].items():
        print(f"{name}: {ratio:.2f} times TRL")
    sys.exit(0 if is_sound else f"Some of it failed or ran out of time. {arguments.out} has the logs.")


if __name__ == "__main__":
    main()
