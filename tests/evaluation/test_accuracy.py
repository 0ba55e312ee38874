import numpy as np
import pytest

from longthink.core.measures import default_ks
from longthink.evaluation.accuracy import HEADLINE, headline, pass_curve
from longthink.evaluation.length import by_length
from support.evaluation import sample, samples_of


def test_accuracy_is_flat_in_the_number_of_samples():
    verdicts = np.random.default_rng(0).random((400, 8)) < 0.3
    for k in (1, 2, 8):
        samples = samples_of(*verdicts[:, :k].tolist())
        assert headline(samples)["accuracy"] == pytest.approx(0.3, abs=0.05)
        assert pass_curve(samples, [1])[0]["accuracy"] == pytest.approx(headline(samples)["accuracy"])


def test_more_samples_of_settled_problems_do_not_narrow_the_interval():
    assert headline(samples_of([1] * 32, [0] * 32))["interval"] == headline(samples_of([1], [0]))["interval"]


def test_an_unjudged_sample_is_counted_and_not_scored():
    measures = headline(samples_of([1, None], [1, 0], [None, None]))
    assert (measures["accuracy"], measures["unjudged"], measures["problems"]) == (0.75, 3, 3)
    assert tuple(measures) == HEADLINE


def test_truncated_samples_count_against_accuracy_and_skipped_ones_do_not():
    measures = headline([sample("a"), sample("b", 0, False, finish="length"), sample("c", 0, None, finish="skipped")])
    assert (measures["accuracy"], measures["accuracy_when_finished"], measures["truncated"]) == (0.5, 1.0, 0.5)
    assert (measures["skipped"], measures["unjudged"]) == (1, 0)


def test_pass_curve_averages_over_problems():
    curve = pass_curve(samples_of([1, 0, 0, 0], [0, 0, 0, 0]), default_ks(4))
    assert [(point["k"], point["accuracy"]) for point in curve] == [(1, 0.125), (2, 0.25), (4, 0.5)]


def test_accuracy_by_length_falls_in_bands_that_double():
    samples = [sample("a", tokens=8, prompt_tokens=8), sample("b", 0, False, tokens=9, prompt_tokens=100)]
    bands = by_length([*samples, sample("c", tokens=16)])
    assert [(band["tokens"], band["accuracy"]) for band in bands["response"]] == [([5, 8], 1.0), ([9, 16], 0.5)]
    assert [(band["tokens"], band["accuracy"]) for band in bands["context"]] == [([9, 16], 1.0), ([65, 128], 0.0)]
