import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from longthink.core import Artifact, InputError, Problem
from longthink.stages.context import Context
from longthink.verifiers import Grader, VerifierSettings
from longthink.verifiers.reward_model import RewardModel
from support.models import save_tiny_model

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), window=64)


def save_classifier(base, folder, **config):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, **config).eval()
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def logits(response):
        ids = tokenizer(f"user:q;assistant:{response};", add_special_tokens=False)["input_ids"][-64:]
        return model(torch.tensor([ids])).logits[0].tolist()

    return logits


def chats(responses):
    return [[{"role": "user", "content": "q"}, {"role": "assistant", "content": text}] for text in responses]


@pytest.mark.parametrize("pad", [0, None])
def test_a_batch_scores_as_transformers_does_one_by_one(base, tmp_path, pad):
    logits = save_classifier(base, tmp_path, num_labels=1, pad_token_id=pad)
    responses = ["a", "a longer response", "far too long " * 30 + "end", "bb"]
    assert RewardModel(tmp_path).score(chats(responses)) == pytest.approx([logits(r)[0] for r in responses], abs=1e-5)


def test_two_labels_give_the_log_odds_of_the_good_one(base, tmp_path):
    good, bad = save_classifier(base, tmp_path, id2label={0: "POSITIVE", 1: "NEGATIVE"})("a")
    assert RewardModel(tmp_path).score(chats(["a"])) == pytest.approx([good - bad], abs=1e-5)


def test_a_language_model_is_refused_as_its_head_would_be_noise(base):
    with pytest.raises(InputError, match="no trained classifier"):
        RewardModel(base)


def test_the_verifier_scores_the_conclusion_alone(base, tmp_path):
    logits = save_classifier(base, tmp_path / "rm", num_labels=1)
    context = Context.under(tmp_path, {"rm": Artifact(kind="model", path=tmp_path / "rm")})
    grader = Grader(VerifierSettings(reward_model="rm"), models=context)
    (verdict,) = grader.grade([Problem("p", "q", verifier="reward_model")], ["<think>hm</think>a"])
    assert verdict.score == pytest.approx(torch.tensor(logits("a")[0]).sigmoid().item(), abs=1e-5)
    assert verdict.correct is (verdict.score >= 0.5)
