import json

import pytest

from longthink.core import InputError
from longthink.evaluation import compare
from support.evaluation import result_of, sample, samples_of


def one_each(*verdicts):
    return samples_of(*([verdict] for verdict in verdicts))


def test_pairing_finds_a_regression_that_overlapping_intervals_hide(tmp_path):
    champion = result_of(tmp_path, "a", one_each(*[1] * 50, *[0] * 50))
    challenger = result_of(tmp_path, "b", one_each(*[1] * 42, *[0] * 58)[::-1])
    comparison = compare(champion, challenger)
    assert (comparison.verdict, comparison.difference, comparison.warnings) == ("worse", -0.08, [])
    assert [flip.problem_id for flip in comparison.lost] == [f"p{number}" for number in range(42, 50)]
    assert compare(challenger, champion).verdict == "better"
    assert json.loads(json.dumps(comparison.to_json()))["lost"][0]["a"] == 1


def test_three_more_problems_of_thirty_are_noise(tmp_path):
    before, after = one_each(*[1] * 4, *[0] * 26), one_each(*[1] * 7, *[0] * 23)
    comparison = compare(result_of(tmp_path, "a", before), result_of(tmp_path, "b", after))
    assert (comparison.verdict, len(comparison.gained), comparison.lost) == ("noise", 3, [])


def test_unequal_protocols_are_named_and_a_seed_is_not(tmp_path):
    a = result_of(tmp_path, "a", one_each(1), {"seed": 0, "sampling": {"max_tokens": 64, "top_p": 1}})
    b = result_of(tmp_path, "b", one_each(1), {"seed": 1, "sampling": {"max_tokens": 128, "top_p": 1}})
    assert compare(a, b).warnings == ["The protocols differ in sampling.max_tokens: 64 against 128."]


def test_only_shared_judged_problems_count_and_the_rest_are_reported(tmp_path):
    a = result_of(tmp_path, "a", one_each(1, 0, 0))
    b = result_of(tmp_path, "b", samples_of([1], [None], gold="2"))
    comparison = compare(a, b)
    assert (comparison.problems, comparison.a, comparison.b) == (1, 1, 1)
    assert [word in " ".join(comparison.warnings) for word in ("shared", "reference answer", "no verdict")] == [
        True
    ] * 3


def test_results_on_different_problems_are_refused(tmp_path):
    with pytest.raises(InputError, match="no judged problem in common"):
        compare(result_of(tmp_path, "a", [sample("x")]), result_of(tmp_path, "b", [sample("y")]))


def test_a_gain_on_long_prompts_shows_in_their_band_alone(tmp_path):
    short = [sample(f"short{number}", prompt_tokens=20) for number in range(10)]
    a, b = ([*short, *(sample(f"long{n}", 0, right, prompt_tokens=900) for n in range(10))] for right in (False, True))
    bands = compare(result_of(tmp_path, "a", a), result_of(tmp_path, "b", b)).by_length
    assert [(band["tokens"], band["difference"]) for band in bands] == [((17, 32), 0), ((513, 1024), 1)]
