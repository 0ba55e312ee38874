"""The whole loss of a micro-batch, against values worked by hand and against TRL."""

import math

import pytest
import torch

from longthink.core import Problem, Verdict
from longthink.core.trajectory import Trajectory
from longthink.training.rl.losses import Tokens, kl_loss, response_weights, value_loss
from longthink.training.rl.settings import RlSettings
from longthink.training.rl.update import PolicyUpdate


def response(logprobs, advantage, *, old=(), engine=None, reference=(), correct=True, versions=None, limit=4):
    size = len(logprobs)
    return Trajectory(
        Problem("p", "q"),
        (1,),
        0,
        limit,
        token_ids=[1] * size,
        trains=[True] * size,
        versions=versions or [0] * size,
        engine_logprobs=list(engine or old or logprobs),
        old_logprobs=list(old),
        reference_logprobs=list(reference),
        advantages=[advantage] * size,
        verdict=Verdict.of(correct),
    )


def loss_and_gradients(responses, logprobs, entropy=None, version=0, **settings):
    settings = RlSettings(steps=1, **settings)
    logprobs = torch.tensor(logprobs, requires_grad=True)
    entropy = torch.tensor(entropy or [1.0] * len(logprobs), requires_grad=True)
    lengths, limits = [sum(r.trains) for r in responses], [r.limit for r in responses]
    weights = response_weights(lengths, limits, settings.loss.reduction)
    loss, _ = PolicyUpdate(settings, None).loss(responses, weights, logprobs, entropy, version)
    loss.backward()
    return loss.item(), logprobs.grad.tolist(), entropy.grad


LOGPROBS, RATIOS = [-1.0, -0.5, -2.0, -1.0], [1.5, 1.1, 0.5, 1.5]
OLD = [logprob - math.log(ratio) for logprob, ratio in zip(LOGPROBS, RATIOS, strict=True)]
MEAN_RATIO = (1.5 * 1.1 * 0.5) ** (1 / 3)


@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [
        ({}, 0.283333, [0, -0.183333, -0.083333, 0.75]),
        ({"reduce": "fixed"}, -0.1625, [0, -0.1375, -0.0625, 0.1875]),
        ({"reduce": "token", "clip_high": 0.28}, -0.345, [0, -0.275, -0.125, 0.375]),
        ({"kind": "cispo", "clip_high": 0.28}, 0.3875, [-0.32, -0.275, -0.125, 0.32]),
        ({"kind": "reinforce"}, (1.5 + 0.55 + 1 - 1.5) / 2, [-0.75, -0.55, -0.25, 0.75]),
        ({"kind": "gspo"}, (1.5 - MEAN_RATIO) / 2, [-MEAN_RATIO / 6] * 3 + [0.75]),
    ],
    ids=["grpo", "dr_grpo", "dapo", "cispo", "rloo", "gspo"],
)
def test_losses_and_gradients_by_hand(loss, value, gradient):
    responses = [response(LOGPROBS[:3], 1.0, old=OLD[:3]), response(LOGPROBS[3:], -1.0, old=OLD[3:])]
    got, got_gradient, _ = loss_and_gradients(responses, LOGPROBS, loss=loss, updates=2)
    assert got == pytest.approx(value, abs=1e-6)
    assert got_gradient == pytest.approx(gradient, abs=1e-6)


def test_gspo_clips_a_whole_response_at_once():
    responses = [response([-1.0, -1.0], 1.0, old=[-1.0, -2.0])]  # ratios 1 and e, so their geometric mean is 1.65
    assert loss_and_gradients(responses, [-1.0, -1.0], loss={"kind": "gspo"}, updates=2)[:2] == (
        pytest.approx(-1.2),
        [0, 0],
    )


@pytest.mark.parametrize(
    ("estimator", "value", "gradient"),
    [("k2", 0.240227, math.log(2)), ("k3", 0.193147, 0.5), ("weighted_k3", 0.193147, math.log(2))],
)
def test_kl_estimators_by_hand(estimator, value, gradient):
    logprobs = [math.log(0.5)]
    responses = [response(logprobs, 0.0, reference=[math.log(0.25)])]
    got = loss_and_gradients(responses, logprobs, reference={"kl": 1.0, "estimator": estimator})
    assert (got[0], *got[1]) == pytest.approx((value, gradient), abs=1e-6)


def test_kl_stays_finite_far_from_the_reference():
    far = torch.tensor([-200.0])
    assert kl_loss(Tokens(far, far, far, far, torch.tensor([0])), torch.tensor([0.0]), "k3").isfinite().all()


@pytest.mark.parametrize(
    ("target", "gradient"), [(0.2, [0, -1, 0, -1, -1, 1]), (None, [0, -1, 0, 0, -1, 1])], ids=["dynamic", "always"]
)
def test_mastered_tokens_lose_their_gradient_and_stay_in_the_denominator(target, gradient):
    rows = [[math.log(p) for p in row] for row in ([0.995, 0.6, 0.999], [0.995, 0.7], [0.995])]
    responses = [response(rows[0], 1.0), response(rows[1], 1.0), response(rows[2], -1.0, correct=False)]
    loss, got, _ = loss_and_gradients(
        responses,
        [logprob for row in rows for logprob in row],
        entropy=[0.0, 0.3, 0.0, 0.1, 0.5, 0.1],  # means of 0.1, 0.3 and 0.1
        segments={"count": 2},
        loss={"reduce": "token", "mask_mastered": {"target_entropy": target}},
    )
    assert loss == pytest.approx(sum(gradient) / 6)
    assert got == pytest.approx([value / 6 for value in gradient])


def test_the_entropy_bonus_keeps_its_gradient_and_is_reduced_like_the_policy_term():
    responses = [response([-1.0] * 3, 0.0), response([-1.0], 0.0)]
    loss, _, gradient = loss_and_gradients(responses, [-1.0] * 4, [1.0, 2.0, 3.0, 4.0], loss={"entropy_bonus": 0.1})
    assert loss == pytest.approx(-0.1 * (2 + 4) / 2)
    assert gradient.tolist() == pytest.approx([-0.1 / 6] * 3 + [-0.05])


ENGINE = [-1 - math.log(1.5), -1 - math.log(5), -1 - math.log(1.1)]


def test_the_engine_gap_weights_tokens_up_to_the_cap():
    got = loss_and_gradients([response([-1.0] * 3, 1.0, engine=ENGINE)], [-1.0] * 3, loss={"reduce": "sum"})
    assert got[1] == pytest.approx([-1.5, -2, -1.1])


def test_pois_weights_only_the_tokens_of_the_newest_policy():
    stale = response([-1.0] * 3, 1.0, engine=ENGINE, versions=[4, 4, 5])
    got = loss_and_gradients([stale], [-1.0] * 3, version=5, segments={"count": 2}, loss={"reduce": "sum"})
    assert got[1] == pytest.approx([-1, -1, -1.1])


def test_sais_takes_the_ratio_to_the_policy_of_each_segment_and_no_second_weight():
    stale = response([-1.0] * 3, -1.0, old=ENGINE, versions=[4, 4, 5])
    segments = {"count": 2, "importance": "sais"}
    got = loss_and_gradients([stale], [-1.0] * 3, version=5, segments=segments, loss={"reduce": "sum"})
    assert got[1] == pytest.approx([1.5, 5, 1.1])


def test_a_token_that_the_policy_did_not_choose_is_in_neither_loss_nor_denominator():
    with_tool_output = response([-1.0] * 3, 1.0)
    with_tool_output.trains[1] = False
    assert loss_and_gradients([with_tool_output], [-1.0] * 3)[1] == pytest.approx([-0.5, 0, -0.5])


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    values = torch.tensor([1.0, 0.6, 0.0], requires_grad=True)
    loss = value_loss(values, torch.full((3,), 0.5), torch.ones(3), clip=0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.3**2 / 2, 0.4**2 / 2, 0.5])
    assert values.grad.tolist() == pytest.approx([0, -0.4, -1])
