import json
import random
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from longthink.core import Reporter, Resources, Sampling, StageError
from longthink.modeling.backends.distributed import World
from longthink.modeling.engines import kv_cache, shared_prompt_cache
from longthink.modeling.engines.base import LoopStop, Request, generate
from longthink.modeling.engines.local import open_decoder
from longthink.modeling.engines.local_replicas import LocalReplicas
from longthink.modeling.engines.queue import Engine
from longthink.modeling.engines.sampler import sample, uniforms
from support.models import SHAPES, save_tiny_model

PROMPTS = [(5, 6, 7), (5, 6, 7), (9,), tuple(range(20, 60)), (8, 8, 3, 1, 2)]
NEEDS_GENERATE = {"minimax", "granite"}


def decoder_for(folder, report=None, **resources):
    return open_decoder(folder, Resources(device="cpu", precision="fp32", **resources), report or Reporter())


def own_logprobs(model, completion, temperature):
    prompt, tokens = completion.request.prompt_ids + completion.request.response_tuple(), completion.token_ids.tolist()
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


@pytest.fixture(params=[0, 10**9], ids=["shared prompts", "whole sequences"])
def either_cache(request, monkeypatch):
    monkeypatch.setattr(shared_prompt_cache, "_WORTH_A_PROMPT", request.param)


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("architecture", SHAPES)
def test_greedy_output_equals_generate_while_sequences_leave_and_join(tmp_path, architecture):
    folder, report = save_tiny_model(tmp_path, architecture=architecture), Reporter()
    lengths = [3, 12, 7, 9, 14]
    requests = [Request(p, Sampling(temperature=0, max_tokens=n), 0, ()) for p, n in zip(PROMPTS, lengths, strict=True)]

    completions = generate(decoder_for(folder, report, max_sequences=3), requests)

    model = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, length, completion in zip(PROMPTS, lengths, completions, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False, eos_token_id=None)
        assert completion.token_ids.tolist() == expected[0, len(prompt) :].tolist()
        assert completion.finish == "length"
    assert any("runs on `generate`" in event["message"] for event in report.events) == (architecture in NEEDS_GENERATE)


@pytest.mark.parametrize(
    ("architecture", "width"), [("llama", 32), ("llama", 400), ("gpt2", 32), ("qwen3_moe", 32), ("minimax", 32)]
)
@pytest.mark.parametrize("drops_first", [False, True])
def test_logprobs_follow_the_temperature_and_new_weights(tmp_path, architecture, width, drops_first):
    engine = decoder_for(save_tiny_model(tmp_path / "old", 0, architecture, width))
    requests = [
        Request(prompt, Sampling(temperature=0.6, max_tokens=6), seed, ()) for seed, prompt in enumerate(PROMPTS)
    ]
    generate(engine, requests)  # a prompt seen under the old weights must not be served from them

    new = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "new", 1, architecture, width))
    if drops_first:
        engine.drop_weights()
        with pytest.raises(RuntimeError, match="has not been loaded again"):
            engine.submit(requests)
    engine.load_weights(new.named_parameters())

    for completion in generate(engine, requests):
        torch.testing.assert_close(
            torch.tensor(completion.logprobs), own_logprobs(new, completion, 0.6), atol=2e-4, rtol=0
        )


def test_short_sequences_attend_apart_only_where_that_saves_enough():
    lengths = [400, 100, 390, 20, 30, 10]
    assert kv_cache.spans_of(lengths, key_width=128) == [(slice(0, 3), 400), (slice(3, 6), 30)]
    assert kv_cache.spans_of(lengths, key_width=64) == [(slice(0, 6), 400)]


@pytest.mark.usefixtures("either_cache")
def test_attending_in_spans_changes_no_logprob(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "_WORTH_A_CALL", 0)
    folder = save_tiny_model(tmp_path)
    requests = [Request(prompt, Sampling(max_tokens=4 + 3 * n), n, ()) for n, prompt in enumerate(PROMPTS[::-1] * 2)]

    model = AutoModelForCausalLM.from_pretrained(folder)
    for completion in generate(decoder_for(folder, max_sequences=6), requests):
        expected = own_logprobs(model, completion, 1)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-4, rtol=0)


def test_a_shared_prompt_is_held_once_while_requests_come_and_go(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_prompt_cache, "_WORTH_A_PROMPT", 0)
    folder, rng = save_tiny_model(tmp_path), random.Random(0)
    engine, done = decoder_for(folder, max_sequences=7), []
    engine.submit([Request(PROMPTS[3], Sampling(max_tokens=9), seed, ()) for seed in range(3)])
    engine.poll()
    assert engine.cache.capacity == 9

    for seed in range(30):
        begun = tuple(rng.choices(range(50), k=rng.choice([0, 0, 5])))
        sampling = Sampling(max_tokens=rng.randint(2, 8 + seed))
        engine.submit([Request(rng.choice(PROMPTS), sampling, seed, (), response_ids=begun)])
        done += engine.poll()
        assert len(set(engine.cache._prompts)) == len({each.request.prompt_ids for each in engine.live})
    while engine.live or engine.waiting:
        done += engine.poll()

    assert len(done) == 33
    model = AutoModelForCausalLM.from_pretrained(folder)
    for each in done:
        torch.testing.assert_close(torch.tensor(each.logprobs), own_logprobs(model, each, 1), atol=2e-4, rtol=0)


@pytest.mark.usefixtures("either_cache")
def test_a_sample_depends_on_its_seed_alone(tmp_path):
    folder = save_tiny_model(tmp_path)
    requests = [Request((5, 6), Sampling(max_tokens=10), seed, ()) for seed in range(6)]

    together = [c.token_ids.tolist() for c in generate(decoder_for(folder), requests)]
    one_by_one = [c.token_ids.tolist() for c in generate(decoder_for(folder, kv_cache_gb=1e-9), requests)]
    second_half = replace(requests[0], response_ids=tuple(together[0][:4]), sampling=Sampling(max_tokens=6))

    assert together == one_by_one
    assert len(set(map(tuple, together))) == 6
    assert generate(decoder_for(folder), [second_half])[0].token_ids.tolist() == together[0][4:]


@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_an_odd_generation_config_changes_no_sample(tmp_path, architecture):
    folder = save_tiny_model(tmp_path, architecture=architecture)
    requests = [Request((5, 6), Sampling(max_tokens=20), seed, ()) for seed in range(3)]
    before = [c.token_ids.tolist() for c in generate(decoder_for(folder), requests)]
    odd = {
        "repetition_penalty": 9.0,
        "do_sample": True,
        "top_k": 2,
        "eos_token_id": before[0][:5],
        "suppress_tokens": before[1],
    }
    (folder / "generation_config.json").write_text(json.dumps(odd))

    assert [c.token_ids.tolist() for c in generate(decoder_for(folder), requests)] == before


def test_a_stop_token_ends_the_response_and_is_part_of_it(tmp_path):
    engine = decoder_for(save_tiny_model(tmp_path))
    request = Request((5, 6), Sampling(max_tokens=10), 3, ())
    free = generate(engine, [request])[0].token_ids.tolist()

    stopped = generate(engine, [replace(request, stop_ids=(free[4],))])[0]

    assert (stopped.token_ids.tolist(), stopped.finish) == (free[: free.index(free[4]) + 1], "stop")


def test_a_confident_run_stops_early_and_counts_earlier_segments(tmp_path):
    engine = decoder_for(save_tiny_model(tmp_path))
    request = Request(
        (5, 6), Sampling(max_tokens=30, temperature=1e-4), 0, (), loop_stop=LoopStop(8, 0.99, run_so_far=3)
    )

    completion = generate(engine, [request])[0]

    assert (len(completion.token_ids), completion.finish) == (5, "repetition")


def test_an_aborted_request_leaves_the_others_unchanged(tmp_path):
    engine = decoder_for(save_tiny_model(tmp_path))
    requests = [Request(prompt, Sampling(max_tokens=8), 1, ()) for prompt in PROMPTS[1:4]]
    expected = [c.token_ids.tolist() for c in generate(engine, requests)]

    tickets = engine.submit(requests)
    engine.poll()
    engine.abort(tickets[:1])
    finished = [completion for _ in range(10) for completion in engine.poll()]

    assert {c.ticket: c.token_ids.tolist() for c in finished} == {tickets[1]: expected[1], tickets[2]: expected[2]}


def test_longer_and_more_requests_join_a_running_batch(tmp_path):
    folder = save_tiny_model(tmp_path)
    engine = decoder_for(folder)
    engine.submit([Request((5, 6), Sampling(max_tokens=20), 0, ())])
    engine.poll()

    engine.submit([Request(prompt, Sampling(max_tokens=30), 1, ()) for prompt in PROMPTS])
    engine.poll()

    assert [len(completion.token_ids) for completion in engine.live] == [2, 1, 1, 1, 1, 1]
    model = AutoModelForCausalLM.from_pretrained(folder)
    finished = [completion for _ in range(29) for completion in engine.poll()]
    assert len(finished) == 6
    for completion in finished:
        expected = own_logprobs(model, completion, 1)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_after_a_pause_come_the_bytes_that_a_new_engine_gives(tmp_path):
    folder = save_tiny_model(tmp_path)
    paused, fresh = (Engine(LocalReplicas(decoder_for(folder, max_sequences=3), World(), 0)) for _ in range(2))
    paused.submit([Request(prompt, Sampling(max_tokens=40 + 9 * n), n, ()) for n, prompt in enumerate(PROMPTS)])
    paused.poll()

    so_far = paused.pause()
    went_on = {c.ticket: c for _ in range(20) for c in paused.poll()}
    restarted = generate(fresh, [completion.remainder() for completion in so_far])

    assert [len(completion.token_ids) for completion in so_far] == [32, 32, 32, 0, 0]
    for before, rest in zip(so_far, restarted, strict=True):
        assert went_on[before.ticket].token_ids == before.token_ids + rest.token_ids
        assert went_on[before.ticket].logprobs == before.logprobs + rest.logprobs


def test_weights_that_are_not_finite_give_a_message(tmp_path):
    engine = decoder_for(save_tiny_model(tmp_path))
    engine.load_weights([("model.norm.weight", torch.full((32,), torch.nan))])
    with pytest.raises(StageError, match="not finite"):
        generate(engine, [Request((5,), Sampling(max_tokens=2), 0, ())])


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 0.99}, [TopPLogitsWarper(0.99)]),
        ({"min_p": 0.05}, [MinPLogitsWarper(0.05)]),
        (
            {"top_k": 20, "top_p": 0.9, "min_p": 0.1},
            [TopKLogitsWarper(20), TopPLogitsWarper(0.9), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_sampled_tokens_follow_the_distribution_that_transformers_defines(settings, warpers):
    draws, logits = 12_000, torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    filtered = logits / 1.2
    for warper in warpers:
        filtered = warper(None, filtered)
    expected = filtered.double().softmax(-1)[0] * draws

    numbers = uniforms([index // 100 for index in range(draws)], [index % 100 for index in range(draws)])
    tokens, _ = sample(logits.expand(draws, -1), Sampling(temperature=1.2, **settings), numbers)

    counts = tokens.bincount(minlength=600)
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001
