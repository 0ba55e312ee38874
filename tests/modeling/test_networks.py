"""The packed, chunked training pass against each model's own forward pass, one sequence at a time."""

import numpy as np
import pytest
import torch

from longthink.core import Resources
from longthink.modeling import chunked_logprobs, onednn, packing
from longthink.modeling.attention import Layer
from longthink.modeling.hardware import Hardware
from longthink.modeling.model_folder import load_model
from longthink.modeling.networks import PolicyNetwork, ValueNetwork
from support.models import SHAPES, save_tiny_model

FP32 = Hardware(torch.device("cpu"), torch.float32)
END = 256  # the EOS, which is also the pad token
EXAMPLES = [((5, END, 7), (8, 9, END)), ((5, END, 7), (10,)), ((3,), tuple(range(20, 60))), ((5, END, 7), (8, 9, END))]


@pytest.mark.parametrize("worth_a_block", [0, 10**9], ids=["in blocks", "in rectangles"])
@pytest.mark.parametrize(("architecture", "width"), [*((name, 32) for name in SHAPES), ("llama", 320)])
def test_scores_and_gradients_equal_the_naive_ones(tmp_path, monkeypatch, architecture, width, worth_a_block):
    monkeypatch.setitem(chunked_logprobs.HEAD_CHUNK, "cpu", 2000)
    monkeypatch.setitem(chunked_logprobs.HEAD_KEPT, "cpu", 7000)  # two chunks are kept, and three computed again
    monkeypatch.setattr(packing, "_WORTH_A_BLOCK", worth_a_block)
    monkeypatch.setattr(onednn, "_TRAINS_FASTER", True)
    folder = save_tiny_model(tmp_path, architecture=architecture, width=width)  # the wide one goes through oneDNN
    naive, network = load_model(folder), PolicyNetwork(load_model(folder), FP32, Resources())
    rows = [(naive(torch.tensor([p + r])).logits[0, len(p) - 1 : -1] / 0.7).log_softmax(-1) for p, r in EXAMPLES]
    every, targets = torch.cat(rows), torch.tensor([token for _, response in EXAMPLES for token in response])
    expected = every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(-1)

    got = network([*EXAMPLES[:2], *((p, np.array(r, np.int32)) for p, r in EXAMPLES[2:])], temperature=0.7)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 1, len(targets))
    for logprobs, entropy in (got, expected):
        (weights * (logprobs + 0.3 * entropy)).mean().backward()
    for ours, theirs in zip(network.model.parameters(), naive.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_attention_in_blocks_equals_attention_over_each_whole_row(monkeypatch, seed):
    monkeypatch.setattr(packing, "_WORTH_A_BLOCK", 0)
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    prompts = [tuple(random.integers(9, size=random.integers(1, 40)).tolist()) for _ in range(3)]
    rows = [(prompts[random.integers(3)], random.integers(9, size=random.choice([0, 1, 7, 70]))) for _ in range(9)]
    packed = packing.Packed(rows, torch.device("cpu"))
    inputs = [torch.randn(1, heads, packed.ids.shape[1], 8, requires_grad=True) for heads in (6, 2, 2)]

    def naive(places):
        query, key, value = (each[0, :, places].repeat_interleave(6 // each.shape[1], 0) for each in inputs)
        future = torch.full((len(places), len(places)), -torch.inf).triu(1)
        return ((0.4 * query @ key.mT + future).softmax(-1) @ value).transpose(0, 1)

    got = packed.attend(Layer(0, 0.4), *inputs)[0, torch.cat(packed.places)]
    expected = torch.cat([naive(places) for places in packed.places])

    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(each, inputs, weights) for each in (got, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_in_bf16_the_gradient_is_as_near_to_the_exact_one_as_that_of_plain_autocast(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_WORTH_A_BLOCK", 0)
    folder, bf16 = save_tiny_model(tmp_path), Hardware(torch.device("cpu"), torch.bfloat16)

    def gradient(model, logprobs):
        return torch.cat([each.flatten() for each in torch.autograd.grad(logprobs.sum(), list(model.parameters()))])

    def naive_gradient(hardware):
        model = load_model(folder)
        with hardware.autocast():
            logits = torch.cat([model(torch.tensor([p + r])).logits[0, len(p) - 1 : -1] for p, r in EXAMPLES])
        targets = torch.tensor([[token] for _, response in EXAMPLES for token in response])
        return gradient(model, logits.float().log_softmax(-1).gather(1, targets))

    network, exact = PolicyNetwork(load_model(folder), bf16, Resources()), naive_gradient(FP32)
    ours = gradient(network, network(EXAMPLES)[0])
    assert 0 < (ours - exact).norm() < 2 * (naive_gradient(bf16) - exact).norm()


def test_a_second_backward_pass_gives_the_same_gradient(tmp_path):
    network = PolicyNetwork(load_model(save_tiny_model(tmp_path)), FP32, Resources())
    loss = network(EXAMPLES)[0].sum()
    first, second = (torch.autograd.grad(loss, list(network.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)


def test_leaving_out_the_entropy_changes_no_score_or_gradient(tmp_path, monkeypatch):
    monkeypatch.setitem(chunked_logprobs.HEAD_CHUNK, "cpu", 2000)
    network = PolicyNetwork(load_model(save_tiny_model(tmp_path)), FP32, Resources())

    (alone,), (beside_entropy, _) = network(EXAMPLES, with_entropy=False), network(EXAMPLES)

    ours, theirs = (torch.autograd.grad(each.sum(), list(network.parameters())) for each in (alone, beside_entropy))
    torch.testing.assert_close((alone, ours), (beside_entropy, theirs), atol=0, rtol=0)


def test_a_value_is_read_before_its_token(tmp_path):
    network = ValueNetwork(load_model(save_tiny_model(tmp_path)), FP32, Resources(), heads=3, seed=0)
    first, second = network([((5, 6), (7, 8, 9)), ((5, 6), (7, 1, 9))])[0].split(3)
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2], second[2])
    assert first.std(dim=1).min() > 0
