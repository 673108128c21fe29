"""A clear takes the pages of one tenant, one model or all from the store, and what it cannot delete is unreachable."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

import pytest

from spillover.hicache.sidecar.erasure import ClearError
from spillover.storage_backends.file import FileBackend
from spillover.storage_backends.interface import StorageBackend
from spillover.storage_backends.registry import backend_class
from tests.checkout import FIXTURES
from tests.engines import greedy, start, tiers
from tests.hicache.ranks import NUM_PAGES, RANK_BYTES, Rank, new_memory
from tests.servers import MooncakeServer, ValkeyServer

SERVERS = {"valkey": ValkeyServer, "mooncake": MooncakeServer}


class MinimalBackend(FileBackend):
    """Has only what a plug-in must. With no listing it writes no labels, so its pages are like the first release's."""

    list_keys = StorageBackend.list_keys
    remove = StorageBackend.remove


@pytest.fixture(scope="module", params=["file", "valkey", "mooncake", "minimal"])
def store(request, tmp_path_factory):
    """Its kind, and what makes a rank on it. Those share a client, since Mooncake takes a second to close one."""
    with ExitStack() as stack:
        if request.param in SERVERS:
            server = stack.enter_context(SERVERS[request.param]())
            backend, settings = backend_class(server.backend), server.settings
        else:
            backend = FileBackend if request.param == "file" else MinimalBackend
            settings = {"path": str(tmp_path_factory.mktemp("store"))}
        memory, starts = new_memory(16), count(0, RANK_BYTES)
        client = stack.enter_context(closing(backend(settings, memory)))
        yield request.param, lambda *args, **more: Rank(lambda _: client, *args, memory=memory[next(starts) :], **more)


@pytest.fixture
def files(tmp_path):
    return partial(FileBackend, {"path": str(tmp_path)})


@pytest.fixture
def minimal(tmp_path):
    return partial(MinimalBackend, {"path": str(tmp_path)})


def markers(folder):
    return list(folder.rglob("erased-*.kv"))


@pytest.mark.parametrize("protection", ["none", "encrypt"])
def test_a_clear_takes_a_tenant_or_a_model_or_all_and_no_more(store, protection):
    kind, new_rank = store
    rank, replica = new_rank(protection), new_rank(protection)
    other_model = new_rank(protection, model=b"b")
    rank.clear(every_model=True)
    other_model.put("support")
    rank.put("sales")
    for _ in range(2):  # The tenant's new pages hit, and can be erased in their turn.
        rank.put("support")
        assert replica.hits("support") == NUM_PAGES
        note = rank.clear("support")
        assert ("unreachable" in note) == (kind == "minimal" or (kind, protection) == ("mooncake", "none"))
        assert [rank.hits("support"), replica.hits("support"), replica.hits("sales")] == [0, 0, NUM_PAGES]
    assert new_rank(protection).hits("support") == 0

    assert ("unreachable" in rank.clear()) == (kind == "minimal")
    assert [replica.hits("sales"), other_model.hits("support")] == [0, NUM_PAGES]
    assert rank.clear(every_model=True) == ""
    assert other_model.hits("support") == 0


def test_replicas_that_erase_at_once_go_on_sharing_pages(store):
    ranks = [store[1](model=b"c") for _ in range(3)]
    for _ in range(3):
        ranks[0].put("support")
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda rank: rank.clear("support"), ranks))
        assert [rank.hits("support") for rank in ranks] == [0] * 3
    ranks[0].put("support")
    assert [rank.hits("support") for rank in ranks] == [NUM_PAGES] * 3


@pytest.mark.parametrize("protection", ["none", "encrypt"])
def test_an_erased_tenant_leaves_nothing_in_a_store_that_can_list(files, tmp_path, protection):
    rank = Rank(files, protection)
    rank.put("sales")
    before = set(tmp_path.rglob("*.kv"))
    rank.put("support")
    Rank(files).put("support", "from before the secret")
    assert rank.clear("support") == ""
    assert set(tmp_path.rglob("*.kv")) == before


def test_with_a_secret_pages_from_before_it_are_reported_and_go_with_the_model(files, minimal, tmp_path):
    Rank(minimal).put("support")
    rank = Rank(files, "encrypt")
    assert "before it had a secret" in rank.clear("support")
    assert not markers(tmp_path)
    assert rank.clear() == ""
    assert not list(tmp_path.rglob("*.kv"))


def test_a_store_that_refuses_to_delete_says_so_and_its_pages_are_unreachable(files, tmp_path):
    class Refusing(FileBackend):
        def clear(self):
            raise PermissionError("not allowed")

    Rank(files, "encrypt", model=b"b").put()
    note = Rank(partial(Refusing, {"path": str(tmp_path)})).clear(every_model=True)
    assert "not allowed" in note
    assert "unreachable" in note
    assert Rank(files, "encrypt", model=b"b").hits() == 0


def test_a_clear_that_can_neither_delete_nor_hide_fails(minimal):
    rank = Rank(minimal)
    rank.backend.batch_set = lambda keys, buffers, replace: [False]
    with pytest.raises(ClearError, match="neither"):
        rank.clear("support")
    with pytest.raises(ClearError, match="one model"):
        rank.clear("support", every_model=True)


@pytest.mark.parametrize("fault", ["lost", "rolled back", "damaged"])
def test_erased_pages_stay_unreachable_when_the_marker_is_lost_or_changed(minimal, tmp_path, fault):
    rank = Rank(minimal)
    rank.put("support")
    rank.clear("support")
    [marker] = markers(tmp_path)
    earlier = marker.read_bytes()
    rank.put("support")
    rank.clear("support")
    if fault == "lost":
        marker.unlink()
    else:
        marker.write_bytes(earlier if fault == "rolled back" else b"\0")
    assert rank.hits("support") == 0
    assert Rank(minimal).hits("support") == 0


def test_a_full_store_evicts_the_pages_that_a_marker_hides_and_keeps_the_marker(tmp_path):
    connect = partial(MinimalBackend, {"path": str(tmp_path), "max_size": 20_000})
    rank = Rank(connect)
    rank.put("support")
    hidden = list(tmp_path.rglob("*.kv"))
    rank.clear("support")
    for number in range(8):
        rank.put("sales", str(number))
    assert markers(tmp_path)
    assert not any(path.exists() for path in hidden)


def test_a_lookup_that_misses_is_one_call_and_one_with_no_names_still_asks(files):
    rank, calls = Rank(files), []
    rank.backend.exists = lambda keys: calls.append(keys) or [False] * len(keys)
    assert rank.store.exists([bytes(32)], "support") == rank.store.exists([]) == 0
    assert len(calls) == 2
    assert all(calls)


def test_a_lookup_with_no_names_fails_on_a_folder_that_cannot_be_read(files, tmp_path):
    rank = Rank(files)
    shutil.rmtree(folder := tmp_path / "spillover-v1")
    folder.touch()
    with pytest.raises(NotADirectoryError):
        rank.store.exists([])


def test_a_tenant_of_the_first_release_is_erased_and_the_other_still_hits(tmp_path):
    fixture = FIXTURES / "format-1"
    expected = json.loads((fixture / "expected.json").read_text())
    kept, erased = sorted(expected["requests"], key=lambda fields: fields.get("tenant", ""))
    folder = shutil.copytree(fixture / "store", tmp_path / "store")
    hit = {"storage": 2 * expected["page_size"]}
    with start(fixture / "model", folder, skip_tokenizer_init=True, page_size=expected["page_size"]) as engine:

        def hits(fields):
            engine.flush_cache()
            return tiers(engine.generate(expected["prompt"], greedy(1), **fields))

        assert "unreachable" in engine.clear_store(tenant=erased["tenant"])
        engine.attach_store("file", {"path": folder})  # A new sidecar knows only what the store tells it.
        assert [hits(kept), hits(erased), hits(erased)] == [hit, {}, hit]
