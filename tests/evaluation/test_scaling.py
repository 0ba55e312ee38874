import pytest
from hypothesis import given
from hypothesis import strategies as st

from longthink.core import PromptFormat
from longthink.evaluation.scaling import cut, default_budgets, filler_of, mask_answers, reasoning_of
from support.evaluation import sample


@pytest.mark.parametrize(
    ("text", "answer", "masked"),
    [
        ("6*2=12, not 112, 12.5 or 0.12. So 12.", "12", "6*2=?, not 112, 12.5 or 0.12. So ?."),
        ("It is $1,200.00 in all", "1200", "It is $? in all"),
        ("we get -25", "-025", "we get -?"),
        (r"so \dfrac{1}{ 2 } or 1/2, not 1/25", r"\frac{1}{2}", "so ? or ?, not 1/25"),
        (r"at \left( 3, \pi \right) then", r"(3,\pi)", "at ? then"),
        (r"\boxed{\frac{3}{4}} or \boxed{7", "1", r"\boxed{?} or \boxed{?"),
        ("Evelyn wins", r"\text{Evelyn}", "? wins"),
    ],
)
def test_every_form_of_the_answer_is_masked_and_nothing_else(text, answer, masked):
    assert mask_answers(text, [answer]) == masked


def test_a_cut_through_the_answer_does_not_show_its_start():
    assert mask_answers("it is 1234 then", ["1234"], length=9) == "it is ?"


@given(st.text("0123456789 .,+=\\{}boxed()", max_size=30), st.text("0123456789.,-\\{}()*[ $", max_size=6))
def test_masking_takes_any_text_and_only_removes(text, answer):
    kept = iter(text)
    assert all(character in kept for character in mask_answers(text, [answer]).replace("?", ""))


@pytest.mark.parametrize(
    ("response", "reasoning"),
    [("<think>\nab\n</think>\n1", "ab"), ("<think>ab", "ab"), ("ab, so 1", "ab, so 1"), ("\\boxed{1}", "")],
)
def test_the_reasoning_is_found_with_or_without_tags(response, reasoning):
    assert reasoning_of(sample(response=response), PromptFormat()) == reasoning


def test_reasoning_is_truncated_by_the_budget_or_by_the_length_limit():
    def truncated(response, finish, budget):
        return cut(sample(response=response, finish=finish), "ab", [1, 2], budget).truncated

    assert truncated("<think>ab</think>1", "stop", 1) and truncated("<think>ab", "length", 9)
    assert not truncated("<think>ab</think>1", "stop", 2) and not truncated("<think>ab</think>so", "length", 9)


def test_filler_has_the_asked_length_even_where_repeats_merge():
    filler = filler_of(".", lambda text: list(range(4, len(text) + 1, 4)), longest=10)
    assert (filler(0), filler(10)) == ("", "." * 40)


def test_default_budgets_end_with_the_longest_reasoning_whole():
    assert default_budgets(100) == [0, 8, 16, 32, 64, 128]
    assert default_budgets(0) == [0, 1]
