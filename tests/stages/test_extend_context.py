import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from longthink.core import InputError, PromptFormat
from longthink.modeling.prompter import Prompter
from support.models import save_tiny_model
from support.training import FORMAT, distance, model_at, run_stage


def yarn_frequencies(dim, base, length, factor):
    def pair_with(turns):
        return dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))

    low, high = max(math.floor(pair_with(32)), 0), min(math.ceil(pair_with(1)), dim - 1)
    ramps = [min(max((pair - low) / (high - low), 0), 1) for pair in range(dim // 2)]
    return [base ** (-2 * pair / dim) * (1 - ramp + ramp / factor) for pair, ramp in enumerate(ramps)]


def test_the_formula_gives_the_values_worked_by_hand():
    frequencies = yarn_frequencies(64, 10_000, 2048, 4)
    assert [frequencies[pair] for pair in (0, 16, 31)] == pytest.approx([1, 0.00538462, 3.33380e-5], rel=1e-5)


@pytest.mark.parametrize(("base", "factor", "original"), [(10_000, 4, None), (1_000_000, 1.5, 1500)])
def test_plain_transformers_opens_the_model_with_yarn_and_the_longer_window(tmp_path, base, factor, original):
    rope = {"rope_type": "default", "rope_theta": base}
    source = save_tiny_model(tmp_path / "m", window=2048, head_dim=64, rope_parameters=rope)
    inputs = {"base": model_at(source, prompt=FORMAT)}
    out = run_stage("extend_context", tmp_path, inputs, factor=factor, original_length=original).out

    model, length = AutoModelForCausalLM.from_pretrained(out), original or 2048
    rotary = model.model.rotary_emb
    assert rotary.inv_freq.tolist() == pytest.approx(yarn_frequencies(64, base, length, factor), rel=1e-5)
    assert rotary.attention_scaling == pytest.approx(1 + 0.1 * math.log(factor))
    assert model.config.max_position_embeddings == Prompter(out, FORMAT).window == length * factor
    assert model(torch.ones(1, 2100, dtype=torch.long)).logits.isfinite().all()
    assert distance(out, source) == 0
    assert PromptFormat.of_model(out) == FORMAT
    with pytest.raises(InputError, match="already scaled"):
        run_stage("extend_context", tmp_path / "again", {"base": model_at(out)}, factor=2)


def test_a_model_without_rotary_positions_is_refused(tmp_path):
    inputs = {"base": model_at(save_tiny_model(tmp_path / "m", architecture="gpt2"))}
    with pytest.raises(InputError, match="rotary"):
        run_stage("extend_context", tmp_path, inputs, factor=2)


def test_a_window_alone_lifts_the_limit_and_changes_no_logit(tmp_path):
    source = save_tiny_model(tmp_path / "m")
    out = run_stage("extend_context", tmp_path, {"base": model_at(source)}, window=4096).out
    before, after = (AutoModelForCausalLM.from_pretrained(f)(torch.arange(9)[None]).logits for f in (source, out))
    assert torch.equal(before, after)
    assert Prompter(out, FORMAT).window == 4096
