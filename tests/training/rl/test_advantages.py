import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longthink.training.rl.advantages import critic_bonus, gae, group_advantages, rediscounted, whiten
from longthink.training.rl.critic import bootstrap_weights

KINDS = ["grpo", "dr_grpo", "rloo"]
numbers = st.floats(-10, 10)


@pytest.mark.parametrize(
    ("kind", "first", "others"), [("grpo", 1.499700, -0.499900), ("dr_grpo", 0.75, -0.25), ("rloo", 1, -0.333333)]
)
def test_one_right_of_four(kind, first, others):
    assert group_advantages([1, 0, 0, 0], kind) == pytest.approx([first, others, others, others], abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [3, 7, 64])
def test_equal_rewards_give_exactly_zero(kind, size):
    assert not group_advantages([0.2] * size, kind).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_seven_to_one_group_stays_bounded(kind):
    assert np.abs(group_advantages([0.2] * 7 + [1.0], kind)).max() <= 7 / 8**0.5


@given(st.lists(numbers, min_size=2, max_size=12))
def test_rloo_subtracts_the_mean_of_the_others(rewards):
    expected = [reward - np.mean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]
    assert group_advantages(rewards, "rloo") == pytest.approx(expected, abs=1e-9)


def test_t1_normalises_reward_and_kl_by_leave_one_out():
    penalised = np.array([1, 0, -1, 1]) - 0.1 * np.array([2, 1, 4, 1])
    assert group_advantages(penalised, "rloo") == pytest.approx([1, -0.2, -1.933333, 1.133333], abs=1e-6)


def test_gae_by_hand():
    values = np.array([0.5, 0.6, 0.8])
    advantages = gae(np.array([0.0, 0, 1]), values, 1.0, 0.95)
    assert advantages == pytest.approx([0.4705, 0.39, 0.2])
    assert advantages + values == pytest.approx([0.9705, 0.99, 1])


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=20), st.floats(0, 1), st.floats(0, 1))
def test_gae_follows_its_recursion(steps, gamma, lam):
    expected, following, next_value = [], 0.0, 0.0
    for reward, value in reversed(steps):
        following, next_value = reward + gamma * next_value - value + gamma * lam * following, value
        expected.insert(0, following)
    assert gae(*np.array(steps).T, gamma, lam) == pytest.approx(expected, abs=1e-9)


def test_a_penalty_keeps_its_own_discount_under_another_gamma():
    rewards = rediscounted(np.array([0.0, 0.0, -1.0]), own_gamma=0.5, gamma=1.0)
    assert gae(rewards, np.zeros(3), 1.0, 1.0) == pytest.approx([-0.25, -0.5, -1])


def test_critic_bonus_by_hand():
    heads = np.array([[0.4, 0.6], [0.2, 1.0], [0.7, 0.9]])
    advantages = gae(np.array([0.0, 0, 1]), heads.mean(1), 1.0, 1.0)
    assert advantages == pytest.approx([0.5, 0.4, 0.2])
    bonus = critic_bonus(advantages, heads, kappa=3, alpha=0.5)
    assert advantages + bonus == pytest.approx([0.666667, 0.45, 0.2], abs=1e-6)


def test_whitening_spans_the_tokens_of_all_responses():
    long, short = whiten([np.array([1.0, 2.0]), np.array([3.0])])
    assert [*long, *short] == pytest.approx([-1, 0, 1])


def test_each_head_draws_its_own_share_with_replacement():
    counts = bootstrap_weights(responses=40, heads=8, share=0.5, seed=0) * (0.5 * 8 * 40)
    assert counts.sum(0) == pytest.approx([20] * 8)
    assert counts.max() > 1.5
    assert len({tuple(column) for column in counts.T}) == 8
    assert bootstrap_weights(4, 1, 1.0, 0).tolist() == [[0.25]] * 4
