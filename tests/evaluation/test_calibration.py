import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from longthink.evaluation.calibration import auroc, calibration
from support.evaluation import sample

values = st.lists(st.integers(0, 5), min_size=1, max_size=10)


@given(values, values)
def test_auroc_is_the_mann_whitney_statistic(lower, higher):
    expected = stats.mannwhitneyu(higher, lower, method="exact").statistic / len(lower) / len(higher)
    assert auroc(lower, higher) == pytest.approx(expected)


def test_a_gap_that_comes_from_difficulty_vanishes_within_problems():
    easy = [sample("easy", index, index < 3, mean_logprob=-0.2) for index in range(4)]
    hard = [sample("hard", index, index < 1, mean_logprob=-1.0) for index in range(4)]
    measures = calibration(easy + hard)
    assert (measures["surprise_when_right"], measures["surprise_when_wrong"]) == pytest.approx((0.4, 0.8))
    assert (measures["gap"], measures["within_problem"]["gap"]) == pytest.approx((0.4, 0))


def test_there_is_no_calibration_without_log_probabilities():
    assert calibration([sample(), sample(correct=False)]) is None
