"""SmolLM2 in float32 gives the greedy tokens and log-probabilities of transformers, whichever tier serves it."""

import psutil
import pytest

from tests.engines import ask, assert_clean, assert_every_tier_is_same, greedy, start, tiers
from tests.models import Reference, real_model
from tests.servers import require_module

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

PAGE = 64
POOL = {"page_size": PAGE, "max_total_tokens": 6 * PAGE, "hicache_ratio": 4}
TEXT = (
    "The lighthouse keeper wrote down the weather every morning: the wind, the height of the waves, and the ships "
    "that passed. "
)


@pytest.fixture(scope="module")
def reference():
    return Reference(real_model())


@pytest.fixture(scope="module")
def encode():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real_model())
    return lambda title, length: tokenizer.encode(f"{title}. {TEXT * 10}")[:length]


@pytest.mark.parametrize("tp_size", [1, 2])
def test_every_tier_preemption_and_a_restart(reference, encode, tmp_path, monkeypatch, tp_size):
    if tp_size == 1:  # The kernels then run on every core.
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    tokens = encode("Log", 2 * PAGE + 9)
    with start(real_model(), tmp_path, tp_size=tp_size, **POOL) as engine:
        assert_every_tier_is_same(engine, reference, tokens)

        prompts = [encode(title, 2 * PAGE - 4) for title in ("One", "Two", "Three")]  # Each soon needs a third page.
        for each, completion in zip(prompts, engine.generate_batch(prompts, greedy(10)), strict=True):
            reference.assert_same(each, completion)
            assert tiers(completion) == {}
        assert assert_clean(engine).num_preemptions

    with start(real_model(), tmp_path, tp_size=tp_size, hicache_storage_prefetch_policy="auto", **POOL) as engine:
        assert ask(engine, reference, tokens) == {"storage": 2 * PAGE}


def test_three_ranks(reference, encode, tmp_path):
    with start(real_model(), tmp_path, tp_size=3, **POOL) as engine:
        assert_every_tier_is_same(engine, reference, encode("Log", 2 * PAGE + 9))


@pytest.mark.parametrize("tp_size", [1, 2])
def test_mooncake_with_a_master_and_an_owner_of_our_own(reference, encode, tp_size):
    require_module("mooncake")
    store = {
        "hicache_storage_backend": "mooncake",
        "hicache_storage_backend_extra_config": {"global_segment_size": "256MiB"},
    }
    before = set(psutil.Process().children(recursive=True))
    with start(real_model(), tp_size=tp_size, **store, **POOL) as engine:
        assert_every_tier_is_same(engine, reference, encode("Log", 2 * PAGE + 9))
        started = set(psutil.Process().children(recursive=True)) - before
        assert {"mooncake_master", "mooncake_client"} <= {process.name() for process in started}
    assert not psutil.wait_procs(started, timeout=10)[1]
