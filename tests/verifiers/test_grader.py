import pytest
from pydantic import ValidationError

from longthink.core import InputError, Problem, StageError, Verdict
from longthink.verifiers import Grader, VerifierSettings

CHECKS = """
from longthink.core import Verdict

def by_response(problem, response):
    results = {"yes": True, "no": False, "half": 0.5, "pass": None, "own": Verdict(True, reason="mine"), "ten": 10}
    return results[response]
"""


def test_one_batch_mixes_domains_and_keeps_its_order():
    no_comma = {"constraints": [{"kind": "punctuation:no_comma", "args": {}}]}
    rows = [
        (Problem("1", "", "4"), "It is 4.", True),
        (Problem("2", "", "B", verifier="choice", spec={"choices": ["x", "y"]}), "A", False),
        (Problem("3", "", verifier=None), "Hello.", None),
        (Problem("4", "", verifier="instructions", spec=no_comma), "<think>a, b</think>Hello.", True),
        (Problem("5", "", "4"), "It is 5.", False),
        (Problem("6", "", "Ab", verifier="exact"), "Ab", True),
        (Problem("7", "", None), "4", None),
    ]
    problems, responses, expected = zip(*rows, strict=True)
    with Grader() as grader:
        assert tuple(verdict.correct for verdict in grader.grade(problems, responses)) == expected
    assert grader.counts() == {
        "right": 3,
        "wrong": 2,
        "unjudged": 2,
        "unjudged_reasons": {"no verifier": 1, "no gold answer": 1},
    }


def test_use_replaces_each_problems_verifier():
    with Grader(VerifierSettings(use="exact")) as grader:
        assert grader.grade([Problem("p", "", "0.5")], ["1/2"])[0].correct is False


@pytest.mark.parametrize(
    ("verifier", "fix"), [("maths", "Did you mean `math`"), ("judge", "verifier.judge"), ("os:system", "plugins")]
)
def test_a_verifier_that_cannot_run_is_reported_before_any_sampling(verifier, fix):
    with pytest.raises(InputError, match=fix):
        Grader().prepare([Problem("p", "", "1", verifier=verifier)])


@pytest.mark.parametrize("settings", [{"use": "maths"}, {"judge_when": "always"}, {"language": "english"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        VerifierSettings(**settings)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"use": "checks.py:by_response"}, "math"),
        ({"plugins": ["checks.py:by_response"]}, "checks:by_response"),
        ({"plugins": {"mine": "checks:by_response"}}, "mine"),
    ],
)
def test_a_users_function_is_a_verifier(tmp_path, settings, name):
    (tmp_path / "checks.py").write_text(CHECKS)
    grader = Grader(VerifierSettings.model_validate(settings, context={"folder": tmp_path}))
    problem = Problem("p7", "", verifier=name)
    verdicts = grader.grade([problem] * 5, ["yes", "no", "half", "pass", "own"])
    assert [(v.correct, v.score) for v in verdicts[:4]] == [(True, 1), (False, 0), (False, 0.5), (None, 0)]
    assert verdicts[4] == Verdict(True, 1.0, None, "mine")
    for response, complaint in [("other", "raised KeyError"), ("ten", "returned 10")]:
        with pytest.raises(StageError, match=f"p7.*{complaint}"):
            grader.grade([problem], [response])
