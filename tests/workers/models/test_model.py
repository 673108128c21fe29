"""Our Llama against transformers', in each of its variants and under each way of scheduling it."""

import json
import os
import shutil
import signal

import pytest

from spillover import ConfigError, ReplicaError, SamplingParams
from tests.engines import PAGE, ask, assert_clean, greedy, prompt, start
from tests.models import Reference, tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "wide heads": {"head_dim": 24, "num_key_value_heads": 6},
    "one KV head": {"num_key_value_heads": 1},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "sharded": {"max_shard_size": "200KB"},
}
PROMPTS = [prompt(length, length) for length in (1, 7, 33, 90, 64)]


def assert_batch_is_same(engine, reference):
    for tokens, completion in zip(PROMPTS, engine.generate_batch(PROMPTS, greedy(20)), strict=True):
        reference.assert_same(tokens, completion)
    assert_clean(engine)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    folder = tiny_model(tmp_path, **VARIANTS[variant])
    with start(folder) as engine:
        assert_batch_is_same(engine, Reference(folder))


@pytest.mark.usefixtures("forked_ranks")
def test_biases_are_added_once_across_ranks(tmp_path):
    folder = tiny_model(tmp_path, attention_bias=True, mlp_bias=True)
    with start(folder, tp_size=2) as engine:
        assert_batch_is_same(engine, Reference(folder))


@pytest.mark.parametrize(
    "options",
    [
        {"chunked_prefill_size": 7},
        {"max_running_requests": 1},
        {"disable_overlap_schedule": True},
        {"attention_backend": "torch"},
        {"page_size": 4, "max_total_tokens": 120},
    ],
    ids=str,
)
def test_scheduling_and_kernels_do_not_change_the_answer(tiny, tiny_reference, options):
    with start(tiny, **options) as engine:
        assert_batch_is_same(engine, tiny_reference)


def test_a_seeded_request_draws_the_same_tokens_in_any_batch_and_after_preemption(tiny):
    params = [SamplingParams(max_tokens=40, seed=seed, top_p=0.95, ignore_eos=True) for seed in range(4)]
    with start(tiny, max_total_tokens=8 * PAGE) as engine:
        alone = [engine.generate(PROMPTS[1], each).token_ids for each in params]
        together = [completion.token_ids for completion in engine.generate_batch([PROMPTS[1]] * 4, params)]
        assert engine.status().num_preemptions
    assert together == alone
    assert len({tuple(tokens) for tokens in alone}) == 4


@pytest.mark.usefixtures("forked_ranks")
def test_dummy_weights_need_only_a_config_and_follow_their_seed(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    results = []
    for options in [{"random_seed": 1}, {"random_seed": 1, "tp_size": 2}, {"random_seed": 2}]:
        with start(tmp_path, load_format="dummy", skip_tokenizer_init=True, **options) as engine:
            results.append((engine.info.root, engine.generate(PROMPTS[2], greedy()).token_ids))
    assert results[0] == results[1]
    assert results[0][0] != results[2][0]
    assert results[0][1] != results[2][1]


def test_a_dead_rank_fails_requests_rather_than_hanging_them(tiny, tiny_reference):
    with start(tiny, tp_size=2) as engine:
        ask(engine, tiny_reference, PROMPTS[1])
        os.kill(engine.info.pids[1], signal.SIGKILL)
        with pytest.raises(ReplicaError, match="rank"):
            engine.generate(PROMPTS[2], greedy())


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, {}, "MambaForCausalLM, which is not supported; .*Llama"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, r"quantised \(hqq\).*gptq"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, {}, "'dynamic'"),
        ({"hidden_act": "gelu"}, {}, "'gelu'"),
        ({"intermediate_size": 128}, {}, r"down_proj.weight is \[96, 131\] in the checkpoint"),
        ({"num_hidden_layers": 4}, {}, "no tensor model.layers.3"),
        ({}, {"context_length": 4096}, "4096 is more than the model's 2048"),
        ({}, {"tp_size": 7}, "more than the model's 6 heads"),
        ({}, {"hicache_size": "900TB"}, r"not enough memory: 1 replica x \(818.5 TiB host pool"),
        ({}, {"device": "cuda", "tp_size": 1, "dtype": "float32"}, "ask for 1 GPU, but torch sees 0"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, tmp_path, monkeypatch, config, options, message):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    with pytest.raises(ConfigError, match=message):
        start(folder, skip_tokenizer_init=True, **options)
