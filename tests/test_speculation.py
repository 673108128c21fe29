"""Speculation changes no answer. Each engine here is compared with one that does not speculate."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover import ConfigError, Engine, SamplingParams
from spillover.workers.scheduler.speculation.ngram import NgramDrafter
from tests.engines import PAGE, always_draft, ask, assert_clean, prompt, start
from tests.forked_ranks import ForkedRank, start_fork_server
from tests.models import tiny_model

pytestmark = pytest.mark.slow

END = 257
FEW = dict.fromkeys([7, 8, 9], 20)  # With this bias the tiny model repeats itself, as a real one does.
OPTIONS = {"chunked_prefill_size": 24, "max_total_tokens": 14 * PAGE}  # A few long requests overflow the pool.
CASES = {
    "greedy": {"temperature": 0, "logit_bias": FEW},
    "sampled": {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "logit_bias": FEW},
    "penalties": {"temperature": 0.5, "logit_bias": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.05},
    "min_tokens": {"temperature": 0, "logit_bias": FEW | {END: 100}, "min_tokens": 21},
    "a grammar": {"temperature": 1, "top_k": 3, "regex": "((ab|cd), ){9}", "frequency_penalty": 0.2},
    "a stop string": {"temperature": 0, "regex": "(abcd ){6}x(abcd ){3}", "stop": ["xabc"]},
    "a stop token": {"temperature": 1, "logit_bias": FEW, "min_tokens": 12, "stop_token_ids": [7]},
}


@pytest.fixture(scope="module", autouse=True)
def cheap_drafts():
    with pytest.MonkeyPatch.context() as patch:
        always_draft(patch)
        yield


def edited(model, folder, edit):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def draft_model(tiny, tmp_path_factory):
    """The model with a little noise, so that some of its drafts are right."""
    noise = torch.Generator().manual_seed(0)

    def blur(weights):
        for weight in weights.values():
            weight += 0.01 * torch.randn(weight.shape, generator=noise)

    return edited(tiny, tmp_path_factory.mktemp("draft") / "model", blur)


@pytest.fixture(scope="module", params=["ngram", "standalone", "standalone at TP 2"])
def engines(request, tiny, draft_model, tmp_path_factory):
    """One that speculates, and one that does not."""
    options = OPTIONS | {"tp_size": 2 if "TP" in request.param else 1}
    drafter = {} if request.param == "ngram" else {"speculative_draft_model_path": str(draft_model)}
    start_fork_server()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr("spillover.engine.spawn_rank", ForkedRank)
        engine = stack.enter_context(start(tiny, tmp_path_factory.mktemp("store"), **options, **drafter))
        yield engine, stack.enter_context(start(tiny, **options, speculative_algorithm="none"))


def answer(completion):
    return completion.token_ids, completion.text, completion.finish_reason, list(completion.logprobs)


def params_of(case, seed=0):
    return SamplingParams(max_tokens=40, seed=seed, logprobs=2, **CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_logprobs_are_the_same_to_the_bit(engines, case):
    (engine, plain), tokens = engines, prompt(case, PAGE + 3)
    before = engine.status()
    assert answer(engine.generate(tokens, params_of(case))) == answer(plain.generate(tokens, params_of(case)))
    assert assert_clean(engine).num_drafted_tokens > before.num_drafted_tokens
    assert plain.status().num_drafted_tokens == 0


def test_they_are_the_same_in_a_mixed_batch_with_preemption(engines):
    engine, plain = engines
    prompts = [prompt(index, PAGE + index) for index in range(len(CASES))]
    params = [params_of(case, seed) for seed, case in enumerate(CASES)]
    before, completions = engine.status(), engine.generate_batch(prompts, params)
    assert list(map(answer, completions)) == list(map(answer, plain.generate_batch(prompts, params)))
    after = assert_clean(engine)
    assert after.num_preemptions > before.num_preemptions
    drafted = after.num_drafted_tokens - before.num_drafted_tokens
    assert 0 < after.num_accepted_tokens - before.num_accepted_tokens < drafted


def test_the_pages_that_held_rejected_tokens_are_right_in_every_tier(engines, tiny_reference):
    engine, tokens = engines[0], prompt("rejected", 5)
    before = engine.status()
    tokens += engine.generate(tokens, replace(params_of("sampled"), max_tokens=4 * PAGE)).token_ids
    after = engine.status()
    assert after.num_drafted_tokens - before.num_drafted_tokens > after.num_accepted_tokens - before.num_accepted_tokens
    for flush, tier in [(None, "device"), ("device", "host"), ("all", "storage")]:
        if flush:
            engine.flush_cache(flush)
        assert ask(engine, tiny_reference, tokens, 2)[tier] >= 4 * PAGE


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_drafted_token_that_computes_nan_fails_nothing(tiny, tiny_reference, tmp_path, monkeypatch, backend):
    tokens, bad = [1, 2, 3], 77
    expected, _ = tiny_reference.greedy(tokens, 12)
    assert bad not in expected
    model = edited(tiny, tmp_path / "model", lambda weights: weights["model.embed_tokens.weight"][bad].fill_(torch.nan))
    monkeypatch.setattr(NgramDrafter, "chances", lambda drafter, request, size, *_: [1] * min(size, 2))
    monkeypatch.setattr(
        NgramDrafter,
        "draft",
        lambda _, step_id, choice: {
            r: [expected[len(r.tokens) - len(tokens)], bad][:n] for r, n in choice.sizes.items()
        },
    )
    with start(model, attention_backend=backend) as engine:
        ask(engine, tiny_reference, tokens, 12)
        status = assert_clean(engine)
        assert (status.num_non_finite, status.num_healed) == (0, 0)
        assert status.num_accepted_tokens >= 3


@pytest.mark.parametrize("vocab_size", [259, 320])
def test_a_draft_model_may_be_of_another_family_with_another_padding_and_a_shorter_context(tmp_path, vocab_size):
    model = tiny_model(tmp_path / "model", vocab_size=288)
    draft = tiny_model(tmp_path / "draft", "qwen2", vocab_size=vocab_size, max_position_embeddings=2 * PAGE)
    params = SamplingParams(max_tokens=3 * PAGE, seed=0, temperature=50, logprobs=0, ignore_eos=True)
    with (
        start(model, speculative_draft_model_path=str(draft)) as engine,
        start(model, speculative_algorithm="none") as other,
    ):
        assert answer(engine.generate([280, 1], params)) == answer(other.generate([280, 1], params))
        assert engine.status().num_accepted_tokens  # At this temperature the shared noise decides most draws.


def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, draft := tmp_path / "draft")
    spec = json.loads((draft / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {text: 255 - token for text, token in spec["model"]["vocab"].items()}
    (draft / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ConfigError, match="--speculative-draft-model-path: its tokenizer is not the model's"):
        start(tiny, speculative_draft_model_path=str(draft))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_algorithm": "STANDALONE"}, "standalone needs speculative-draft-model-path"),
        ({"speculative_algorithm": "ngram", "speculative_draft_model_path": "x"}, "ngram uses no speculative-draft"),
        ({"speculative_algorithm": "EAGLE"}, "change it to ngram, or to standalone"),
        ({"speculative_num_steps": 3}, "leave out speculative_num_steps: a draft is one chain"),
    ],
)
def test_options_that_contradict_or_belong_to_another_server_are_explained(tiny, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny, **options)
