import pytest

from longthink.core import Problem
from longthink.verifiers import Grader
from longthink.verifiers.answers import grading_fault

OPTIONS = ["12", "3/4", "A or B", "the mitochondria", "I and II"]


def pick(response, gold="B", options=OPTIONS):
    return Grader().grade([Problem("p", "", gold, verifier="choice", spec={"choices": options})], [response])[0]


@pytest.mark.parametrize(
    ("response", "letters"),
    [
        ("B", "B"),
        ("b)", "B"),
        ("(B) 3/4", "B"),
        ("B. 3/4\n\nThat is what is left.", "B"),
        (r"So \boxed{\text{(B)}}.", "B"),
        (r"\boxed{\textbf{B}.\ 3/4}", "B"),
        (r"\boxed{0.75}", "B"),
        ("<answer>B</answer>", "B"),
        ("A quarter is gone, so the answer is B.", "B"),
        ("The correct option is **B** because A is too large.", "B"),
        ("**Answer:** B", "B"),
        ("Answer: A", "A"),
        ("Half of 24.\nANS: A", "A"),
        ("I would choose option D.", "D"),
        ("The answer is the mitochondria.", "D"),
        ("The answer is I and II", "E"),
        ("The answer is C. A or B", "C"),
        ("Option A is wrong, and option B fits.", "B"),
        ("So she ate 3/4 of it.", "B"),
        ("The answer is A. No wait, the answer is B.", "B"),
        ("The answer is A or D.", "A, D"),
        ("The answer is B, or maybe D.", "B, D"),
        ("The answer is B. It could also be D.", "B, D"),
        (r"\boxed{A} \boxed{B}", "A, B"),
        ("A, B, C, D", "A, B, C, D"),
        ("A. 12\nB. 3/4\nC. A or B", None),
        ("The answer is a matter of taste.", None),
        ("A hard question.", None),
        ("The answer is not B.", None),
        ("The answer is Z.", None),
        ("<think>The answer is B.", None),
    ],
)
def test_the_picked_option_is_found(response, letters):
    verdict = pick(response)
    assert (verdict.answer, verdict.correct) == (letters, letters == "B")


def test_a_question_with_several_right_options_needs_them_all():
    assert [pick(response, gold="A, D").correct for response in ("D and A", "A")] == [True, False]


def test_an_option_that_is_listed_twice_is_right_under_either_letter():
    assert pick("C", gold="A", options=["5", "6", "5"]).correct


def test_a_gold_letter_beyond_the_options_is_unusable():
    assert grading_fault(Problem("p", "", "F", verifier="choice", spec={"choices": OPTIONS}))
    assert pick("A", gold="F").correct is None


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("007", "007", True),
        ("007", "7", False),
        ("New York", 'The answer is "New  York".', True),
        ("New York", "**Answer:** New York", True),
        ("New York", r"\boxed{\text{New York}}", True),
        ("New York", "new york", False),
        ("New York", "New York or Boston", False),
        ("U.S.", "<answer>U.S.</answer>", True),
        ("a\nb", "<think>c</think><answer>\na\nb\n</answer>", True),
        ("the answer is no", "the answer is no", True),
    ],
)
def test_exact_answers_match_letter_for_letter(gold, response, correct):
    assert Grader().grade([Problem("p", "", gold, verifier="exact")], [response])[0].correct is correct
