"""The engine on CUDA, with random weights and no network."""

import json

import pytest
import torch

from tests.engines import PAGE, assert_clean, assert_every_tier_is_same, greedy, prompt, start, tiers
from tests.models import Reference, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), head_dim=64)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_float32_matches_transformers_from_every_tier(model, reference, tmp_path, backend):
    with start(model, tmp_path, device="cuda", attention_backend=backend) as engine:
        for length in (1, PAGE, 20 * PAGE + 3):
            assert_every_tier_is_same(engine, reference, prompt(length, length), 1, cache_salt=str(length))
        assert_every_tier_is_same(engine, reference, prompt("decode", 5 * PAGE + 1), 40)


@pytest.mark.parametrize("one_plan", [False, True])
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_busy_batch_under_constant_eviction_matches_transformers(model, reference, tmp_path, policy, one_plan):
    prompts = [prompt(index % 6, 6 * PAGE) + prompt(index, 1 + index) for index in range(24)]
    options = {"hicache_write_policy": policy, "disable_overlap_schedule": one_plan, "chunked_prefill_size": 50}
    with start(model, tmp_path, device="cuda", hicache_ratio=1, **options) as engine:
        for _ in range(2):
            for tokens, completion in zip(prompts, engine.generate_batch(prompts, greedy(24)), strict=True):
                reference.assert_same(tokens, completion)
        assert assert_clean(engine).cache.counters.transfers["load"].size_bytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(model, reference, tmp_path):
    with start(model, tmp_path, device="cuda", tp_size=2) as engine:
        assert_every_tier_is_same(engine, reference, prompt("tp", 5 * PAGE + 1), 20)


def test_bfloat16_pages_come_back_bit_for_bit_at_llama_3s_layer_shape(tmp_path):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "page_size": 64, "max_total_tokens": 16384}
    tokens, replies = prompt("long", 4097, 128256), []
    with start(tmp_path, tmp_path / "store", device="cuda", **options) as engine:
        engine.generate(tokens, greedy(1))
        for flush, tier in [(None, "device"), ("device", "host"), ("all", "storage")]:
            if flush:
                engine.flush_cache(flush)
            replies.append(engine.generate(tokens, greedy(16)))
            assert tiers(replies[-1]) == {tier: 4096}
    # The three ran steps of the same shapes, so even 16-bit results must be equal.
    assert replies[0].logprobs == replies[1].logprobs == replies[2].logprobs
