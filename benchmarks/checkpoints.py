"""What windows save, and what a state costs a conversation, on a real engine with a file store.

    python -m benchmarks.checkpoints conversation|window

conversation  the tokens that each turn computes again, at Qwen3-Next's pattern of layers, from each tier in turn
window        the memory of a request of 32,768 tokens, and the bytes of a hit on it, with gpt-oss-20b's layers and KV
              heads, beside the same model with full layers only

Both count tokens and bytes, which do not depend on the weights. So those are random, and as few as will run.
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spillover import Engine, SamplingParams
from spillover.units import format_size

VOCAB_SIZE = 256
NUM_TURNS = 30
NUM_TOKENS = 32_768

_SMALL = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 131_072}
HYBRID = _SMALL | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 8,
    "full_attention_interval": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
WINDOWED = _SMALL | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
}


@contextmanager
def engine_of(config: dict[str, Any], **options: Any) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with Engine(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            hicache_storage_backend_extra_config={"path": f"{folder}/store"},
            hicache_storage_prefetch_policy="wait_complete",
            **options,
        ) as engine:
            yield engine


def answer_of(num_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=num_tokens, ignore_eos=True, seed=0)


def conversation() -> None:
    with engine_of(HYBRID, max_total_tokens=65_536) as engine:
        for keeps_answers in (True, False):
            rng, prompt, recomputed = random.Random(keeps_answers), list[int](), []
            for turn in range(NUM_TURNS):
                num_known = len(prompt)
                prompt += rng.choices(range(VOCAB_SIZE), k=rng.randint(10, 400))
                completion = engine.generate(prompt, answer_of(rng.randint(10, 200)))
                recomputed.append(num_known - completion.cached.total)
                prompt += completion.token_ids if keeps_answers else []
                if turn % 3:
                    engine.flush_cache("device" if turn % 3 == 1 else "all")
            print(
                f"answers {'kept' if keeps_answers else 'dropped'}: over {NUM_TURNS} turns and {len(prompt):,} tokens, "
                f"a turn recomputed {sum(recomputed[1:]) / (NUM_TURNS - 1):.0f} tokens on average, "
                f"and at most {max(recomputed)}; a page has {engine.info.page_size}"
            )


def measure_long_request(config: dict[str, Any], max_total_tokens: int) -> dict[str, int]:
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=NUM_TOKENS)
    with engine_of(config, max_total_tokens=max_total_tokens, hicache_ratio=1.5) as engine:
        page_bytes, in_use = engine.info.bytes_per_token * engine.info.page_size, 0
        for _ in engine.stream(prompt, answer_of(64)):
            in_use = max(in_use, engine.status().cache.device.in_use)
        engine.flush_cache()
        cached = engine.generate(prompt, answer_of(1)).cached
        assert cached.storage > NUM_TOKENS - 2 * engine.info.page_size, cached
        transfers = engine.status().cache.counters.transfers
        return {
            "the whole device pool": engine.info.device_bytes,
            "device memory while it decodes": in_use * page_bytes,
            "bytes fetched by a hit": transfers["fetch"].size_bytes,
            "bytes loaded by a hit": transfers["load"].size_bytes,
            "bytes put in the store": transfers["put"].size_bytes,
        }


def window() -> None:
    """Each pool has only a few pages to spare, so no moment of the prefill can have used more."""
    windowed = measure_long_request(WINDOWED, NUM_TOKENS + 1024)
    full = measure_long_request(WINDOWED | {"layer_types": ["full_attention"] * 24}, NUM_TOKENS + 64)
    for name, size_bytes in windowed.items():
        print(f"{name}: {format_size(size_bytes)} against {format_size(full[name])}, {size_bytes / full[name]:.1%}")


if __name__ == "__main__":
    {"conversation": conversation, "window": window}[sys.argv[1]]()
