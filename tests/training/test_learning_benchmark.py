"""The arithmetic behind the figures of benchmarks/learning.py."""

import runpy
from pathlib import Path

import pytest

CURVES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "learning_curves.py"))


def seeds(seconds_a_checkpoint, *accuracies):
    seconds = [0, seconds_a_checkpoint, 2 * seconds_a_checkpoint]
    return [{"responses": [0, 96, 192], "seconds": seconds, "accuracy": accuracy} for accuracy in accuracies]


def test_the_ratio_is_of_the_times_to_a_level_that_both_mean_curves_reach(tmp_path):
    runs = {
        "longthink": seeds(10, [0.1, 0.7, 0.9], [0.3, 0.7, 0.7]),
        "trl": seeds(30, [0.1, 0.4, 0.7], [0.3, 0.6, 0.7]),
    }

    result = CURVES["compare"](runs)

    # Both start at 0.2, and TRL ends lower, at 0.7. Four fifths of that gain is 0.6.
    assert result["same_accuracy"] == pytest.approx(0.6)
    assert result["seconds_to_it"] == pytest.approx({"longthink": 8, "trl": 45})
    assert (result["ratio"], result["ratio_per_response"]) == pytest.approx((45 / 8, 3))
    assert result["agree_per_response"]
    CURVES["draw"]({**result, "runs": runs, "settings": {"model": "a/$b_$"}}, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_trainer_that_learns_nothing_gives_no_ratio_and_no_agreement():
    runs = {
        "longthink": seeds(10, [0.2, 0.2, 0.2], [0.2, 0.21, 0.19]),
        "trl": seeds(30, [0.2, 0.5, 0.8], [0.2, 0.5, 0.8]),
    }

    result = CURVES["compare"](runs)

    assert (result["ratio"], result["agree_per_response"]) == (None, False)
