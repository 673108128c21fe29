"""The real engine gives transformers' answer from every tier, and hits only where a page really is the same."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start, tiers
from tests.models import Reference, tiny_model

LENGTHS = [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE]
TOKENS = prompt("shared", 4 * PAGE + 5)
ALL_STORED = {"storage": 4 * PAGE}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def engine(tiny, store):
    with start(tiny, store) as engine:
        engine.generate(TOKENS, greedy())
        engine.flush_cache()
        yield engine


@pytest.mark.parametrize("length", LENGTHS)
def test_prompts_around_a_page_boundary_are_the_same_from_every_tier(engine, tiny_reference, length):
    assert_every_tier_is_same(engine, tiny_reference, prompt(length, length), 1, cache_salt=str(length))


def test_prompts_around_a_page_boundary_are_the_same_from_every_tier_under_preemption(tiny, tiny_reference, tmp_path):
    prompts = [[index, *prompt(length, length - 1)] for index, length in enumerate(LENGTHS)]
    with start(tiny, tmp_path, max_total_tokens=8 * PAGE, hicache_ratio=8) as engine:
        for flush, tier in [("all", None), ("device", "host"), ("all", "storage")]:
            engine.flush_cache(flush)
            preemptions = engine.status().num_preemptions
            completions = engine.generate_batch(prompts, greedy(3 * PAGE))
            assert engine.status().num_preemptions > preemptions
            for tokens, completion in zip(prompts, completions, strict=True):
                tiny_reference.assert_same(tokens, completion)
            assert tiers(completions[-1]) == ({tier: 2 * PAGE - 1} if tier else {})
            assert tier or not any(map(tiers, completions))
        assert_clean(engine)


def test_reuse_is_exact_to_the_token(engine, tiny_reference):
    first = prompt("exact", 3 * PAGE)
    reply = engine.generate(first, greedy(PAGE // 2), cache_salt="exact").token_ids
    fork = [*first[: PAGE + 5], (first[PAGE + 5] + 1) % 256, 7, 7]
    assert ask(engine, tiny_reference, fork, cache_salt="exact") == {"device": PAGE + 5}
    next_turn = [*first, *reply, 9, 9]
    assert ask(engine, tiny_reference, next_turn, cache_salt="exact") == {"device": len(first) + len(reply) - 1}


def test_an_equal_page_after_a_different_prefix_does_not_hit(engine, tiny_reference):
    engine.flush_cache()
    assert ask(engine, tiny_reference, TOKENS[PAGE:]) == {}


@pytest.mark.parametrize("flush", [None, "device", "all"])
def test_tenants_and_salts_share_nothing_in_any_tier(engine, tiny_reference, flush):
    tokens = prompt(("tenants", flush), 2 * PAGE + 1)
    owner, *others = [("a", f"{flush}"), ("b", f"{flush}"), ("a", f"{flush}!"), (f"a{flush}", ""), ("", f"a{flush}")]
    engine.generate(tokens, greedy(1), tenant=owner[0], cache_salt=owner[1])
    if flush:
        engine.flush_cache(flush)
    for tenant, salt in others:
        assert ask(engine, tiny_reference, tokens, tenant=tenant, cache_salt=salt) == {}
    assert sum(ask(engine, tiny_reference, tokens, tenant=owner[0], cache_salt=owner[1]).values()) == 2 * PAGE


def test_a_request_that_asks_not_to_be_stored_reads_the_cache_but_leaves_nothing(engine, tiny_reference):
    tokens = TOKENS[: 4 * PAGE] + prompt("secret", 2 * PAGE + 1)
    engine.flush_cache()
    assert ask(engine, tiny_reference, tokens, no_store=True) == ALL_STORED
    assert ask(engine, tiny_reference, tokens, no_store=True) == {"device": 4 * PAGE}
    engine.flush_cache()
    assert ask(engine, tiny_reference, tokens) == ALL_STORED


def test_requests_that_arrive_together_compute_a_new_prefix_once(engine, tiny_reference):
    prompts = [[*prompt("together", 6 * PAGE), index, 1] for index in range(4)]
    completions = engine.generate_batch(prompts, greedy(), cache_salt="together")
    for tokens, completion in zip(prompts, completions, strict=True):
        tiny_reference.assert_same(tokens, completion)
    assert sorted(completion.cached.total for completion in completions) == [0, *[6 * PAGE] * 3]


@pytest.mark.parametrize("difference", ["weights", "rope", "dtype", "page_size"])
def test_another_model_does_not_hit(engine, tiny, store, tmp_path, difference):
    folder, options = shutil.copytree(tiny, tmp_path / tiny.name), {}
    if difference == "weights":
        tiny_model(folder, seed=1)
    elif difference == "rope":
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] = 500.0
        (folder / "config.json").write_text(json.dumps(config))
    else:
        options = {"dtype": "float16"} if difference == "dtype" else {"page_size": 2 * PAGE}
    with start(folder, store, **options) as other:
        completion = other.generate(TOKENS, greedy())
        assert not other.status().cache.counters.storage_errors
    assert tiers(completion) == {}
    if difference != "dtype":
        Reference(folder).assert_same(TOKENS, completion)


def test_the_same_weights_in_another_folder_and_process_hit(engine, tiny, store, tmp_path, tiny_reference):
    folder = shutil.copytree(tiny, tmp_path / "elsewhere")
    script = f"""
from tests.engines import greedy, start
with start({str(folder)!r}, {str(store)!r}, skip_tokenizer_init=True) as engine:
    completion = engine.generate({TOKENS}, greedy())
print([completion.cached.storage, completion.token_ids])"""
    env = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True).stdout
    assert json.loads(printed) == [4 * PAGE, tiny_reference.greedy(TOKENS, 6)[0]]


@pytest.mark.parametrize("tp_size", [2, 3, 4])  # 3 KV heads: uneven, even, and more ranks than heads
@pytest.mark.usefixtures("forked_ranks")
def test_any_tp_size_reads_what_another_wrote(engine, tiny, store, tiny_reference, tp_size):
    written = prompt(("tp", tp_size), 6 * PAGE + 1)
    with start(tiny, store, tp_size=tp_size) as other:
        assert ask(other, tiny_reference, TOKENS) == ALL_STORED
        assert_every_tier_is_same(other, tiny_reference, written, cache_salt="tp")
    assert ask(engine, tiny_reference, written, cache_salt="tp") == {"storage": 6 * PAGE}


@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_every_write_policy_gives_the_same_answers(tiny, tiny_reference, tmp_path, policy):
    with start(tiny, tmp_path, hicache_write_policy=policy) as engine:
        assert_every_tier_is_same(engine, tiny_reference, TOKENS)


def test_a_host_pool_half_the_size_of_the_device_pool_adds_hits_under_write_back(tiny, tiny_reference):
    documents = [[index, *prompt(index, 4 * PAGE - 1)] for index in range(10)]  # 40 pages, over pools of 32 and 16
    with start(tiny, hicache_write_policy="write_back", hicache_ratio=0.5) as engine:
        for tokens in documents:
            engine.generate(tokens, greedy(1))
        hits = [ask(engine, tiny_reference, tokens, 1) for tokens in documents]
    assert [sum(hit.values()) for hit in hits] == [4 * PAGE - 1] * 10
    assert all("host" in hit for hit in hits)


def test_a_staging_area_passes_pages_through_and_keeps_none(tiny, tiny_reference, tmp_path):
    with start(tiny, tmp_path, hicache_ratio=0) as engine:
        engine.generate(TOKENS, greedy())
        engine.flush_cache("device")
        assert ask(engine, tiny_reference, TOKENS) == ALL_STORED
        assert assert_clean(engine).cache.host.cached == 0


def test_with_the_cache_disabled_nothing_hits_and_nothing_is_stored(tiny, tiny_reference, tmp_path):
    with start(tiny, tmp_path, disable_radix_cache=True) as engine:
        assert [ask(engine, tiny_reference, TOKENS) for _ in range(2)] == [{}, {}]
        cache = assert_clean(engine).cache
    assert (cache.device.cached, cache.host.total, cache.store) == (0, 0, None)
    assert not list(tmp_path.iterdir())
