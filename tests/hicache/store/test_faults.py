"""The real engine over a store that lies, breaks and stalls. It may cost time, never an answer."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spillover import ReplicaError
from spillover.hicache.memory.layout import seal
from spillover.hicache.names import Namespace, chain_seed, pack_tokens, page_key, page_name
from spillover.workers.messages import Abort, Generate, Sampling
from tests.engines import PAGE, ask, assert_clean, greedy, prompt, start, wait_for
from tests.faulty_store import FaultyStore

pytestmark = pytest.mark.waits

NUM_PAGES = 5
HEADS = range(3)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield FaultyStore(tmp_path_factory.mktemp("faulty"), patch)


@pytest.fixture(scope="module")
def shared_engine(tiny, faulty):
    with start(tiny, server=faulty, tp_size=2, store={"batch_size": 2, "timeout_s": 3}) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, faulty):
    wait_for(shared_engine, lambda status: status.cache.store.up)
    yield shared_engine
    faulty.set()
    assert_clean(shared_engine)


@pytest.fixture
def stored(engine, request):
    """A prompt that is in the store and in no pool."""
    tokens = prompt(request.node.name, NUM_PAGES * PAGE + 3)
    engine.generate(tokens, greedy(1))
    engine.flush_cache()
    return tokens


def key(engine, tokens, page, head):
    name = chain_seed(engine.info.root, Namespace())
    for index in range(page + 1):
        name = page_name(name, pack_tokens(tokens[index * PAGE : (index + 1) * PAGE]))
    return f"{page_key(engine.info.root, name)}/{head}"


def errors(engine, reason):
    return engine.status().cache.counters.storage_errors.get(reason, 0)


def test_wrong_kv_that_passed_its_check_would_change_the_answer(engine, faulty, stored, tiny_reference):
    target = key(engine, stored, 1, 0)
    forged = bytearray(faulty.file(key(engine, stored, 3, 1)).read_bytes())
    seal(target, memoryview(forged))
    faulty.file(target).write_bytes(forged)
    completion = engine.generate(stored, greedy())
    assert completion.cached.storage == NUM_PAGES * PAGE
    with pytest.raises(AssertionError):
        tiny_reference.assert_same(stored, completion)


@pytest.mark.parametrize(("page", "heads"), [(0, HEADS), (2, HEADS), (4, HEADS), (3, [1]), (1, [2])])
def test_hits_stop_at_a_page_that_the_store_withholds(engine, faulty, stored, tiny_reference, page, heads):
    faulty.set(withhold=[key(engine, stored, page, head) for head in heads])
    assert ask(engine, tiny_reference, stored).get("storage", 0) == page * PAGE


DAMAGE = {
    "flipped bit": lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "flipped trailer bit": lambda data, other: data[:-1] + b"\1",
    "truncated": lambda data, other: data[:-1],
    "extended": lambda data, other: data + b"\0",
    "empty": lambda data, other: b"",
    "swapped": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_counted_and_one_pass_heals_it(engine, faulty, stored, tiny_reference, damage):
    other = faulty.file(key(engine, stored, 0, 2)).read_bytes()
    for page, head in [(2, 2), (3, 0), (4, 1)]:
        file = faulty.file(key(engine, stored, page, head))
        file.write_bytes(DAMAGE[damage](file.read_bytes(), other))
    before = errors(engine, "damaged")
    assert ask(engine, tiny_reference, stored) == {"storage": 2 * PAGE}
    assert errors(engine, "damaged") > before
    engine.flush_cache()
    assert ask(engine, tiny_reference, stored) == {"storage": NUM_PAGES * PAGE}


@pytest.mark.parametrize(
    ("fault", "reason"), [({"crash": True}, "crashed"), ({"delay_s": 600}, "timeout"), ({"fail": True}, "error")]
)
def test_one_ranks_store_failing_costs_a_recompute_and_hits_return(
    engine, faulty, stored, tiny_reference, fault, reason
):
    before = errors(engine, reason)
    faulty.set(heads=[2], **fault)
    assert ask(engine, tiny_reference, stored) == {}
    assert errors(engine, reason) > before
    faulty.set()
    wait_for(engine, lambda status: status.cache.store.up)
    engine.flush_cache()
    assert ask(engine, tiny_reference, stored) == {"storage": NUM_PAGES * PAGE}


@pytest.mark.parametrize("fault", [{"delay_s": 0.02}, {"fail": True}])
def test_cancellations_while_one_ranks_store_is_bad_leave_nothing_behind(engine, faulty, tiny_reference, fault):
    documents = [prompt((fault, index), 6 * PAGE + index) for index in range(16)]
    engine.generate_batch(documents, greedy(1))
    engine.flush_cache()
    faulty.set(heads=[2], **fault)
    churn(engine, documents, num_requests=80)
    for tokens in documents[:3]:
        ask(engine, tiny_reference, tokens)


def test_a_thousand_cancellations_leave_room_for_a_prompt_that_fills_the_pool(tiny, tiny_reference, faulty):
    with start(tiny, server=faulty, chunked_prefill_size=24, hicache_ratio=1) as engine:
        documents = [prompt(("cancel", index), 6 * PAGE + index) for index in range(16)]
        engine.generate_batch(documents, greedy(1))
        faulty.set(delay_s=0.005)
        churn(engine, documents, num_requests=1000)
        faulty.set()
        assert assert_clean(engine).cache.counters.transfers["fetch"].size_bytes
        ask(engine, tiny_reference, prompt("fills", engine.info.device_tokens - 2), 2)


def churn(engine, documents, num_requests):
    """Aborts each request at a random moment: queued, fetching, prefilling or decoding."""
    rng = random.Random(0)
    live = []
    for index in range(num_requests):
        tokens = rng.choice(documents) + prompt(index, rng.choice([1, 60]))
        live.append(f"churn-{index}")
        engine._replica.send(Generate(request_id=live[-1], prompt=tokens, sampling=Sampling(max_tokens=200, seed=0)))
        time.sleep(rng.choice([0, 0, 0.002, 0.01]))
        while len(live) > rng.randrange(12):
            engine._replica.send(Abort(live.pop(rng.randrange(len(live)))))
    for request_id in live:
        engine._replica.send(Abort(request_id))


def test_a_read_that_returns_after_its_request_gave_up_overwrites_nothing(tiny, tiny_reference, faulty):
    tuning = {"prefetch_timeout_base": 0.2, "prefetch_timeout_per_ki_token": 0, "timeout_s": 60}
    options = {"hicache_storage_prefetch_policy": "timeout", "hicache_ratio": 0.25}
    late, *others = [prompt(("late", index), 4 * PAGE + 1) for index in range(4)]
    with start(tiny, server=faulty, store=tuning, **options) as engine:
        engine.generate(late, greedy(1))
        engine.flush_cache()
        faulty.set(delay_s=2, corrupt=True)
        assert ask(engine, tiny_reference, late) == {}
        for tokens in others:  # These want every page of the host pool.
            ask(engine, tiny_reference, tokens)
        counters = assert_clean(engine).cache.counters
        faulty.set()
        assert counters.skipped_fetches["deadline"] >= 1
        assert counters.storage_errors["damaged"] >= 1
        engine.flush_cache("device")
        for tokens in reversed(others):
            assert sum(ask(engine, tiny_reference, tokens).values()) == 4 * PAGE


def test_the_store_can_be_swapped_and_cleared_under_traffic(tiny, tiny_reference, tmp_path):
    tokens = prompt("swap", 3 * PAGE + 1)
    with start(tiny) as engine, ThreadPoolExecutor(1) as background:
        streams = background.submit(lambda: [engine.generate(prompt(index, 40), greedy(200)) for index in range(3)])
        for folder, hits in [("a", {}), ("b", {}), ("a", {"storage": 3 * PAGE})]:
            engine.attach_store("file", {"path": str(tmp_path / folder)})
            assert ask(engine, tiny_reference, tokens, cache_salt="swap") == hits
            engine.flush_cache()
        engine.clear_store()
        assert ask(engine, tiny_reference, tokens, cache_salt="swap") == {}
        engine.flush_cache()
        engine.detach_store()
        assert engine.status().cache.store is None
        assert ask(engine, tiny_reference, tokens, cache_salt="swap") == {}
        for index, completion in enumerate(streams.result()):
            tiny_reference.assert_same(prompt(index, 40), completion)
        assert_clean(engine)


def test_a_store_that_fails_its_self_test_is_not_attached(tiny, tiny_reference, faulty, tmp_path):
    tokens = prompt("self-test", 2 * PAGE + 1)
    with start(tiny, tmp_path) as engine:
        engine.generate(tokens, greedy(1))
        engine.flush_cache()
        faulty.set(corrupt=True)
        with pytest.raises(ReplicaError, match="did not come back intact"):
            engine.attach_store(faulty.backend, faulty.settings)
        faulty.set()
        assert wait_for(engine, lambda status: status.cache.store.up).cache.store.backend == "file"
        assert ask(engine, tiny_reference, tokens) == {"storage": 2 * PAGE}


def test_the_file_stores_folder_may_vanish(tiny, tiny_reference, tmp_path):
    tokens = prompt("vanish", 2 * PAGE + 1)
    with start(tiny, tmp_path / "store") as engine:
        for turn in range(2):
            (tmp_path / "store").rename(tmp_path / f"gone-{turn}")  # In one step, since the sidecar may be writing.
            assert ask(engine, tiny_reference, tokens) == {}
            engine.flush_cache()
        assert ask(engine, tiny_reference, tokens) == {"storage": 2 * PAGE}
