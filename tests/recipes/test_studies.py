"""The bundled studies, and the tasks that they run on."""

import random
import re
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import pytest

from longthink.core import Problem
from longthink.core.plugins import Plugin
from longthink.data_pipeline import read_problems
from longthink.flows import run_study
from longthink.flows.recipe.catalog import BUNDLED_STUDIES, bundled_studies
from longthink.flows.studies.loader import load_study
from support.servers import use_workspace  # noqa: F401


def function(name):
    return Plugin.parse(f"tasks/{name}", BUNDLED_STUDIES).load()


def drawn(name, count=300, **config):
    draw = function(name)
    return [draw(random.Random(seed), **config) for seed in range(count)]


def is_true(question, answer, **_):
    return int(answer) == sum(map(int, question.rstrip("_"))) % 10


def test_a_sums_label_is_wrong_only_as_often_as_asked():
    clean, noisy = drawn("sums.py:problem"), drawn("sums.py:problem", wrong_labels=0.4)

    assert all(is_true(**row) and row["reasoning"][-1] == row["answer"] for row in clean)
    assert [row["question"] for row in noisy] == [row["question"] for row in clean]
    assert fmean(is_true(**row) for row in noisy) == pytest.approx(0.6, abs=0.08)


def test_countdown_is_graded_as_python_computes_it():
    grade, verdicts = function("countdown.py:reaches_target"), []
    for row in drawn("countdown.py:problem", gives_up=0.4):
        a, b, c, _, target = row["question"]
        for first, second in (row["answer"], re.findall(r"[-+*]", row["conclusion"])):
            verdicts.append(grade(Problem("", row["question"]), f"\\boxed{{{first}{second}}}"))
            assert verdicts[-1] == (eval(f"({a}{first}{b}){second}{c}") % 10 == int(target))

    assert all(verdicts[::2])
    assert 0.2 < fmean(verdicts[1::2]) < 0.6
    assert not grade(Problem("", "345>2"), "<think>+7-2")


def test_a_dialogue_makes_the_same_tries_as_a_monologue():
    spoken = [re.sub("[AB]", "", row["reasoning"]).split("!") for row in drawn("countdown.py:problem", dialogue=1)]
    assert spoken == [row["reasoning"].split(",") for row in drawn("countdown.py:problem")]


def test_string_functions_apply_from_left_to_right():
    orders = {"r": (4, 3, 2, 1, 0), "t": (1, 2, 3, 4, 0), "w": (4, 1, 2, 3, 0)}
    for row in drawn("strings.py:problem", depths=[0, 1, 1]):
        names, word = row["question"].replace("_", "").split(":")
        for name in names:
            shifted = [chr((ord(letter) - 96) % 10 + 97) for letter in word]
            word = shifted if name == "s" else [word[place] for place in orders[name]]
        assert ("".join(word), len(row["reasoning"].split(","))) == (row["answer"], len(names) - 1)


@pytest.mark.parametrize(("given", "score"), [("abcde", 1), ("abcxx", 0.6), ("abcd", 0)])
def test_each_right_letter_earns_a_fifth(given, score):
    assert function("strings.py:letters_right")(Problem("", "", "abcde"), f"\\boxed{{{given}}}") == score


def test_a_storys_solution_follows_its_question_in_many_wordings():
    rows = drawn("stories.py:problem")
    for row in rows:
        signed = re.sub(r"(Remove|Take out|Give away|takes) ", "-", row["question"])
        start, *changes = map(int, re.findall(r"-?\d+", signed))
        totals = list(accumulate(changes, initial=start))
        steps = re.findall(r"(\d+) ([-+]) (\d+) \w+ (\d+)\.", row["conclusion"])
        assert [(int(old), int(sign + amount), int(new)) for old, sign, amount, new in steps] == list(
            zip(totals, changes, totals[1:], strict=False)
        )
        assert row["conclusion"].endswith(f"\\boxed{{{totals[-1]}}}") and row["answer"] == str(totals[-1])
    assert len({re.sub(r"[-+\d]", "", row["conclusion"]) for row in rows}) > 250


def test_filler_is_never_graded_and_no_guess_is_safe():
    grade, rows = function("filler.py:is_lucky"), drawn("filler.py:problem", count=1000)

    def pass_rate(response):
        return fmean(grade(Problem("", row["question"]), response) for row in rows)

    assert pass_rate("<think>abc</think>\\boxed{03}") == pass_rate("\\boxed{03}") == pytest.approx(0.5, abs=0.06)
    assert pass_rate("\\boxed{23}") == 0
    assert fmean(row["reasoning"] == "letmethinkthisthrough" for row in rows) == pytest.approx(0.998**21, abs=0.02)


def stages(arm):
    return {name: node.config for name, node in arm.recipes[0].stages.items()}


def test_ulorl_and_cde_share_their_control_on_the_pretrained_model():
    ulorl, cde = (load_study(name, seeds=1, size="135m") for name in ("ulorl", "cde"))
    assert stages(ulorl.arms[ulorl.control]) == stages(cde.arms[cde.control])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, None) for name in bundled_studies()),
        *((name, "135m") for name in ("ulorl", "t1", "cde")),
        ("ulorl", "filler"),
    ],
)
def test_no_arm_of_a_bundled_study_repeats_the_one_that_it_is_against(name, size):
    study = load_study(name, seeds=1, size=size)

    pairs = [(arm, study.arms[arm.against]) for arm in study.arms.values() if arm.against]
    assert len(pairs) >= (1 if size else 2)
    assert [arm.name for arm, control in pairs if stages(arm) == stages(control)] == []


@pytest.mark.slow
def test_a_bundled_study_finds_the_wrong_labels_and_learns(use_workspace, monkeypatch, tmp_path):  # noqa: F811
    use_workspace(monkeypatch, tmp_path)
    arm = run_study("ulorl", arms=["cleaned"], seeds=1, out=tmp_path / "out").arms["cleaned"]
    kept = read_problems(Path(arm.runs[0].stages["checked"]["path"]))

    assert 550 < len(kept) < 650  # of 1,000
    assert fmean(is_true(problem.question, problem.answer) for problem in kept) > 0.99
    assert arm.measures["accuracy"].mean > 0.6  # from under 0.4
