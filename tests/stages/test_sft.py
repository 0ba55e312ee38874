import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longthink.core import Artifact, Problem
from support.models import save_tiny_model
from support.training import problems_at, run_stage

# As in SmolLM2's, one token ends every turn, ends the response and pads.
TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def test_where_the_stop_token_also_pads_it_is_attended_to_in_the_prompt_and_taught_at_the_end(tmp_path):
    folder = save_tiny_model(tmp_path / "model", initializer_range=0.5)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    chats = [Problem(text, text, conclusion=text.upper(), verifier=None) for text in ("hi", "a longer one")]
    inputs = {"base": Artifact(kind="model", path=folder), "chats": problems_at(tmp_path / "chats", chats)}

    run = run_stage("sft", tmp_path, inputs, traces="chats", steps=1, batch_size=2)

    model, tokenizer = (auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    losses = []
    for chat in chats:  # one at a time, so with no padding and no mask
        prompt, response = tokenizer.encode(f"{chat.question}<|end|>>"), tokenizer.encode(f"{chat.conclusion}<|end|>")
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="none").tolist()
    assert tokenizer.pad_token_id == prompt[-2] == response[-1]
    assert run.series("loss") == pytest.approx([sum(losses) / len(losses)], rel=1e-5)
