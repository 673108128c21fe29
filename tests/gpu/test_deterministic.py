"""One seed, one answer, to the bit: with the deterministic flag, nothing but the request decides what it gets.

A plain engine computes each request alone, in one chunk, with no cache, drafts or graphs. A busy one uses them all.
"""

from dataclasses import replace

import pytest

from spillover import SamplingParams
from tests.adapters import merged_adapter
from tests.engines import PAGE, always_draft, assert_clean, prompt, tiers
from tests.exactness import PLAIN, SAMPLINGS, answer, through_the_tiers
from tests.gpu.cards import make_room_for_ranks
from tests.models import Reference

LENGTHS = [1, 1500, 7, PAGE, 3 * PAGE + 1, 600, *range(20, 32)]  # The long ones cross attention's splits.


@pytest.mark.parametrize(
    ("family", "has_adapter", "chunk_size", "tp_size"),
    [
        ("llama", True, 23, 1),
        ("gemma2", False, 512, 1),
        ("qwen3_moe", True, 700, 1),
        ("deepseek_v3", False, 130, 1),
        ("glm_moe_dsa", True, 130, 1),
        ("gpt_oss", False, 130, 1),
        ("qwen3_next", False, 130, 1),
        ("llama", False, 130, 3),  # Two ranks' sum is the same in either order.
    ],
)
def test_an_answer_is_the_same_bits_from_any_tier_in_any_batch_and_with_drafts(
    device, start, tiny_of, tmp_path, monkeypatch, family, has_adapter, chunk_size, tp_size
):
    always_draft(monkeypatch)
    make_room_for_ranks(monkeypatch, tp_size, "shared memory")  # On one card, NCCL is too slow for so many steps.
    folder, _ = tiny_of(family)
    options = {"enable_deterministic_inference": True, "max_total_tokens": 128 * PAGE, "tp_size": tp_size}
    options["dtype"] = "bfloat16" if device == "cuda" else "float32"
    if has_adapter:
        options["lora_paths"] = {"tuned": merged_adapter(tmp_path / "adapter", Reference(folder).model)}
    prompts = [prompt((family, index), length) for index, length in enumerate(LENGTHS)]
    common = SamplingParams(max_tokens=24, logprobs=3, ignore_eos=True)
    params = [replace(common, seed=index, **SAMPLINGS[index % len(SAMPLINGS)]) for index in range(len(prompts))]
    adapters = ["tuned" if has_adapter and index % 3 == 2 else None for index in range(len(prompts))]

    def ask(engine, index):
        return engine.generate(prompts[index], params[index], lora_path=adapters[index])

    with start(folder, chunked_prefill_size=2048, **options, **PLAIN) as engine:
        expected = [answer(ask(engine, index)) for index in range(len(prompts))]
    with start(folder, tmp_path / "store", chunked_prefill_size=chunk_size, hicache_ratio=4, **options) as engine:
        for size in (len(prompts), 5, 2):
            engine.flush_cache("all")
            salt = {"cache_salt": str(size)}  # The store outlives a flush.
            found = engine.generate_batch(prompts[:size], params[:size], lora_path=adapters[:size], **salt)
            assert [answer(each) for each in found] == expected[:size]
        assert engine.status().num_accepted_tokens > 0 or engine.info.layout.has_state  # A state has no drafts.
        for index in (1, 5):
            engine.flush_cache("all")
            cold = ask(engine, index)
            assert (answer(cold), tiers(cold)) == (expected[index], {})
            for tier in through_the_tiers(engine):
                warm = ask(engine, index)
                assert (answer(warm), list(tiers(warm))) == (expected[index], [tier])
        assert_clean(engine)
