import pytest
from hypothesis import given
from hypothesis import strategies as st

from longthink.core import Problem, PromptFormat

texts = st.text("ab {}\\\n", min_size=1).map(str.strip).filter(bool)


@given(texts, texts, st.booleans())
def test_a_target_splits_back_into_its_trace(reasoning, conclusion, prefilled):
    target = PromptFormat().target(Problem("p", "q", reasoning=reasoning, conclusion=conclusion), prefilled=prefilled)
    assert PromptFormat().split(target) == (reasoning, conclusion)


@pytest.mark.parametrize("response", ["<think>it is \\boxed{2}", "<think>a</think>\\boxed{2}<think>or"])
def test_unfinished_thinking_has_no_conclusion(response):
    assert PromptFormat().split(response)[1] is None
