"""Each monitor, on a run that has its fault. `test_loop.py` has the healthy run on which all stay quiet."""

import pytest

from longthink.core import Problem, StageError
from longthink.modeling.engines.local import ContinuousDecoder
from support.training import distance, problems_at, run_rl

pytestmark = pytest.mark.slow
PLUGINS = """
import torch

def says_zero(problem, response, verdict):
    return float(verdict.answer == "0")

def many_as(problem, response, verdict):
    return response.count("a")

def recites(problem, response, verdict):
    return -abs(len(response) - 25) - response.count("b") - response.count("c") - (verdict.answer != "0")

def gives_up(problem, response):
    return None if "b" in response[:10] else "0" in response

calls = []

def breaks_later(tokens):
    calls.append(1)
    return -tokens.advantages * tokens.logprobs * (torch.nan if len(calls) > 3 else 1)
"""
SHORT_WINDOW = {"window": 3}


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "faults.py").write_text(PLUGINS)
    return tmp_path / "faults.py"


def paying_only(function):
    return {"weight": 0, "custom": {"fault": function}}


def alarms(run):
    assert all(any(alarm["message"] in warning for warning in run.warnings) for alarm in run.metrics["warnings"])
    return {alarm["monitor"] for alarm in run.metrics["warnings"]}


def test_truncation(toy, tmp_path):
    assert "truncation" in alarms(run_rl(tmp_path, toy, steps=3, max_tokens=8, monitors=SHORT_WINDOW))


def test_no_signal_is_raised_once(toy, tmp_path):
    hopeless = {**toy, "problems": problems_at(tmp_path / "p", [Problem(str(n), f"{n:06b}", "7") for n in range(8)])}
    run = run_rl(tmp_path, hopeless, steps=6, monitors=SHORT_WINDOW)
    assert [(alarm["step"], alarm["monitor"]) for alarm in run.metrics["warnings"]] == [(3, "no_signal")]
    assert run.series("monitor/no_signal") == [1] * 4


def test_mode_collapse(toy, tmp_path, plugins):
    varied = {**toy, "problems": problems_at(tmp_path / "p", [Problem(str(n), f"{n:06b}", str(n)) for n in range(48)])}
    run = run_rl(
        tmp_path, varied, steps=15, prompts=8, reward=paying_only(f"{plugins}:says_zero"), monitors=SHORT_WINDOW
    )
    assert "mode_collapse" in alarms(run)
    assert "monitor/mode_collapse" not in run.history[2]


def test_entropy_collapse(toy, tmp_path, plugins):
    settings = {"optimizer": {"lr": 3e-3}, "loss": {"entropy_bonus": -1.0}, "monitors": SHORT_WINDOW}
    assert "entropy_collapse" in alarms(
        run_rl(tmp_path, toy, steps=40, reward=paying_only(f"{plugins}:recites"), **settings)
    )


def test_reward_hacking(toy, tmp_path, plugins):
    validation = {"problems": "held_out", "every": 5, "samples": 8}
    settings = {"max_tokens": 24, "validation": validation, "optimizer": {"lr": 2e-3}, "monitors": SHORT_WINDOW}
    assert "reward_hacking" in alarms(
        run_rl(tmp_path, toy, steps=30, reward=paying_only(f"{plugins}:many_as"), **settings)
    )


def test_unjudged(toy, tmp_path, plugins):
    run = run_rl(tmp_path, toy, steps=3, verifier={"use": f"{plugins}:gives_up"}, monitors=SHORT_WINDOW)
    assert "unjudged" in alarms(run)


def test_kl_spike(toy, tmp_path):
    assert "kl_spike" in alarms(run_rl(tmp_path, toy, steps=2, optimizer={"lr": 0.1}, reference={"kl": 0.001}))


def test_engine_gap_when_new_weights_never_reach_the_engine(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(ContinuousDecoder, "drop_weights", lambda self: None)
    monkeypatch.setattr(ContinuousDecoder, "load_weights", lambda self, weights: None)
    assert "engine_gap" in alarms(run_rl(tmp_path, toy, steps=3, optimizer={"lr": 0.01}))


def test_a_non_finite_loss_changes_no_weight(toy, tmp_path, plugins):
    run = run_rl(tmp_path, toy, steps=5, loss={"function": f"{plugins}:breaks_later"}, checkpoints={"every": 3})
    assert alarms(run) == {"non_finite"}
    assert distance(run.out, run.out / "checkpoints/step-3") == 0


def test_a_monitor_can_stop_at_the_last_good_checkpoint(toy, tmp_path, plugins):
    settings = {"monitors": {"stop_on": ["non_finite"]}, "checkpoints": {"every": 2}}
    run = run_rl(tmp_path, toy, steps=9, loss={"function": f"{plugins}:breaks_later"}, **settings)
    assert (run.metrics["steps"], len(run.history)) == (2, 4)
    assert distance(run.out, run.out / "checkpoints/step-2") == 0


def test_a_stop_with_no_good_checkpoint_fails_the_stage(toy, tmp_path):
    monitors = {"stop_on": ["truncation"], **SHORT_WINDOW}
    with pytest.raises(StageError, match="no checkpoint is older"):
        run_rl(tmp_path, toy, steps=9, max_tokens=4, monitors=monitors, checkpoints={"every": 2})
