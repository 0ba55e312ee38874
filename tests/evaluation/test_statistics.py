from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from longthink.evaluation import interval, paired_difference, pass_at_k
from longthink.evaluation.statistics import mean, standard_error

# Each draws per-problem pass rates, and has a known mean.
POPULATIONS = {
    "even": (lambda random, n: random.uniform(size=n), 0.5),
    "solved or not": (lambda random, n: random.beta(0.2, 0.6, size=n), 0.25),
    "rarely solved": (lambda random, n: np.where(random.random(n) < 0.05, 1.0, 0.002), 0.0519),
    "nearly always solved": (lambda random, n: random.beta(4.9, 0.1, size=n), 0.98),
}


def test_pass_at_k_has_the_worked_value():
    assert pass_at_k(10, 3, 4) == pytest.approx(0.833333, abs=1e-6)  # the biased form gives 0.7599


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(verdicts, data):
    k = data.draw(st.integers(1, len(verdicts)))
    expected = mean([any(subset) for subset in combinations(verdicts, k)])
    assert pass_at_k(len(verdicts), sum(verdicts), k) == pytest.approx(expected)


def test_pass_at_k_refuses_more_than_was_sampled():
    with pytest.raises(ValueError, match="pass@5"):
        pass_at_k(4, 1, 5)


def test_standard_errors_have_the_worked_values():
    assert standard_error([1, 0.5, 0.25, 0.75]) == pytest.approx(0.161374, abs=1e-6)
    difference = paired_difference([0.25, 0, 0.25, 0.5])
    assert (difference.mean, difference.standard_error) == pytest.approx((0.25, 0.102062), abs=1e-6)


@pytest.mark.parametrize(("right", "problems"), [(0, 1), (1, 1), (0, 30), (30, 30), (3, 30), (640, 1319)])
def test_interval_on_one_sample_a_problem_is_clopper_pearson(right, problems):
    expected = stats.binomtest(right, problems).proportion_ci(method="exact")
    assert interval([1.0] * right + [0.0] * (problems - right)) == pytest.approx((expected.low, expected.high))


def test_interval_on_many_problems_is_the_t_interval():
    scores = np.random.default_rng(0).uniform(size=2000)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert interval(list(scores)) == pytest.approx((expected.low, expected.high), abs=5e-4)


@given(st.lists(st.tuples(st.integers(0, 16), st.integers(0, 5)), min_size=1, max_size=30), st.booleans())
def test_interval_holds_the_mean_and_has_width(rows, clustered):
    scores = [right / 16 for right, _ in rows]
    low, high = interval(scores, [cluster for _, cluster in rows] if clustered else None)
    assert 0 <= low <= mean(scores) <= high <= 1
    assert high - low > 0.05


def test_copies_within_a_cluster_do_not_narrow_the_interval():
    scores = [1, 0, 0.5, 1, 0.25]
    assert interval(scores * 10, list(range(5)) * 10) == pytest.approx(interval(scores))


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("problems", "samples"), [(5, 4), (30, 1), (30, 32), (200, 4)])
def test_interval_covers_the_true_accuracy(population, problems, samples):
    draw, truth = POPULATIONS[population]
    random = np.random.default_rng(0)
    runs = (random.binomial(samples, draw(random, problems)) / samples for _ in range(300))
    covered = mean([low <= truth <= high for low, high in (interval(scores.tolist()) for scores in runs)])
    assert covered >= 0.925  # 95% less two standard errors of the simulation


@pytest.mark.parametrize(("gained", "lost"), [(5, 0), (6, 0), (12, 4), (3, 11), (20, 20)])
def test_paired_p_value_on_one_sample_a_problem_is_mcnemars(gained, lost):
    difference = paired_difference([1] * gained + [-1] * lost + [0] * 100)
    expected = stats.binomtest(gained, gained + lost).pvalue
    assert difference.p_value == pytest.approx(expected, abs=0.004)
    assert difference.significant == (expected < 0.05) == (not difference.interval[0] <= 0 <= difference.interval[1])


def test_paired_interval_on_many_problems_is_the_paired_t_interval():
    differences = np.random.default_rng(0).integers(-4, 6, size=1000) / 8
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert paired_difference(list(differences)).interval == pytest.approx((expected.low, expected.high), abs=1.5e-3)


@pytest.mark.parametrize(("problems", "samples", "gain"), [(10, 1, 0), (30, 16, 0), (200, 4, 0), (100, 4, 0.2)])
def test_paired_interval_covers_the_true_difference(problems, samples, gain):
    random, covered = np.random.default_rng(0), []
    for _ in range(250):
        rates = random.beta(0.5, 0.5, size=problems)
        change = random.binomial(samples, rates + gain * (1 - rates)) - random.binomial(samples, rates)
        low, high = paired_difference((change / samples).tolist(), draws=1000).interval
        covered.append(low <= gain / 2 <= high)
    assert mean(covered) >= 0.92


def test_equal_results_leave_room_for_a_difference():
    difference = paired_difference([0.0] * 30)
    assert not difference.significant
    assert difference.interval == pytest.approx((-0.116, 0.116), abs=0.003)  # Clopper-Pearson on 0 of 30


def test_scores_may_be_an_array_and_have_to_be_shares():
    scores = [1.0, 0.0, 0.5]
    assert interval(np.array(scores)) == interval(scores)
    assert paired_difference(np.array(scores)) == paired_difference(scores)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        interval([100, 0, 50])
