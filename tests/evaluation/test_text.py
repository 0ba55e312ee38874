import json

import pytest

from longthink.core.measures import loops
from longthink.evaluation.text import count_behaviours, foreign_share, repeated_share, text_measures, words
from support.evaluation import sample


@pytest.mark.parametrize(
    ("text", "behaviour"),
    [
        ("<think>Wait, 7 is odd.", "backtracking"),
        ("So x = 2. That can’t be right.", "backtracking"),
        ("Let me quickly verify the sum.", "verification"),
        ("Plugging x = 3 back in gives 9.", "verification"),
        ("**Step 2:** add the rest.", "subgoals"),
        ("First, find the radius.", "subgoals"),
        ("Alternatively, use symmetry.", "perspective_changes"),
        ("They wait 5 minutes, and pay by check on the first day of the next month.", None),
        ("Wait time is 10 minutes.", None),
    ],
)
def test_a_cue_counts_for_its_own_behaviour_alone(text, behaviour):
    assert {name: count for name, count in count_behaviours(text).items() if count} == (
        {behaviour: 1} if behaviour else {}
    )


def test_a_loop_is_not_taken_for_backtracking():
    looping = "Wait, that is 4. " * 50
    assert count_behaviours(looping)["backtracking"] == 1
    assert loops(words(looping))
    assert not loops(words(" ".join(f"Wait, that is {number}." for number in range(50))))


def test_repeated_share_counts_ngrams_seen_before():
    assert repeated_share(words("a b c d a b c d")) == pytest.approx(1 / 5)
    assert repeated_share(words("a b")) == 0


def test_the_rate_of_a_behaviour_allows_for_length():
    measures = text_measures([sample("a", response="Wait, no. " + "so " * 98), sample("b", response="so " * 100)])
    counts = measures["behaviours"]["backtracking"]
    assert (counts["per_response"], counts["per_1000_words"], counts["share"]) == (0.5, 5, 0.5)


@pytest.mark.parametrize(
    ("response", "question", "share"),
    [
        ("so the 答案 is", "What is it?", 2 / 5),
        ("значит the sum is", "What is it?", 1 / 4),
        ("the angle θ is π, déjà vu $αβ$ `привет`", "What is it?", 0),
        ("<think>答案是 \\frac{1}{2}</think>", "一半是多少？", 0),
        ("答案 is", "一半是多少？", 1 / 3),
        ("it is five", "2+3", 0),
    ],
)
def test_language_mixing_is_judged_against_the_question(response, question, share):
    assert foreign_share(response, question) == pytest.approx(share)


def test_a_real_reasoning_model_backtracks_and_worked_solutions_do_not(shared):
    def rate(file, text_of):
        rows = [json.loads(line) for line in (shared / "data" / file).read_text().splitlines()[:100]]
        samples = [sample(str(index), response=text_of(row)[:5000]) for index, row in enumerate(rows)]
        return text_measures(samples)["behaviours"]["backtracking"]["per_1000_words"]

    assert rate("graded/aime24_think_rollouts.jsonl", lambda row: row["completion"]) > 1
    assert rate("benchmarks/gsm8k_test.jsonl", lambda row: row["answer"]) == 0
