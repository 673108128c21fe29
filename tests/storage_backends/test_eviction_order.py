"""A store that must evict gives up the tails of prompts, and keeps their heads and the records of what was erased."""

import random
import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest

from spillover.storage_backends.page_order import PageOrder, page_of
from tests.servers import MooncakeServer, ValkeyServer
from tests.storage_backends.stores import KIB, Store, new_keys

SIZE = 128 * KIB
NUM_HEADS = 2
PAGE_BYTES = NUM_HEADS * SIZE


def new_pages(count):
    return [page_of(key) for key in new_keys(count)]


def keys_of(pages, heads=range(NUM_HEADS)):
    return [f"{page}/{head}" for page in pages for head in heads]


def note(store, prompt, start=0, end=None):
    pairs = pairwise(prompt[max(0, start - 1) : end])
    store.backend.note_order({page: parent for parent, page in pairs}, PAGE_BYTES)


def put(store, pages, heads=range(NUM_HEADS)):
    keys = keys_of(pages, heads)
    return store.backend.batch_set(keys, store.buffers(len(keys), SIZE))


def put_prompt(store, prompt, start=0, batch_size=4):
    """As a sidecar does: a batch at a time, each after its own order."""
    for first in range(start, len(prompt), batch_size):
        note(store, prompt, first, first + batch_size)
        put(store, prompt[first : first + batch_size])


def held(store, prompt):
    return [all(store.exists(keys_of([page]))) for page in prompt]


def head(num_held, prompt):
    return [index < num_held for index in range(len(prompt))]


@pytest.fixture
def open_files(tmp_path):
    """Each call is a restart, on a store of 31 pages."""
    return lambda: Store("file", {"path": str(tmp_path), "max_size": 31 * PAGE_BYTES})


@pytest.mark.parametrize("batch_size", [1, 16])
def test_files_keep_the_head_of_a_prompt_twice_their_size(open_files, batch_size):
    store, prompt = open_files(), new_pages(62)
    put_prompt(store, new_pages(20))
    put_prompt(store, prompt, batch_size=batch_size)
    assert held(store, prompt) == head(31, prompt)


def test_files_keep_the_head_when_two_ranks_put_their_batches_in_any_order(open_files):
    ranks, prompt = [open_files(), open_files()], new_pages(62)
    calls = [(rank, first) for rank in range(2) for first in range(0, 62, 4)]
    random.Random(0).shuffle(calls)
    for store in ranks:
        note(store, prompt)
    for rank, first in calls:
        put(ranks[rank], prompt[first : first + 4], heads=[rank])
    assert held(ranks[0], prompt) == head(31, prompt)


def test_after_a_restart_files_still_evict_a_prompt_from_its_end(open_files):
    prompt = new_pages(31)
    put_prompt(open_files(), prompt)
    store = open_files()
    for start in range(0, 31, 4):  # A fetch uses the head first, so the head is the least recently used.
        store.fetch(keys_of(prompt[start : start + 4]), SIZE)
    for num_held in (21, 11, 1):
        put_prompt(store, new_pages(10))
        assert held(store, prompt) == head(num_held, prompt)


def test_a_later_turn_keeps_the_oldest_pages_in_the_files(open_files):
    store, prompt, other = open_files(), new_pages(25), new_pages(21)
    put_prompt(store, prompt[:10])
    put_prompt(store, other)
    put_prompt(store, prompt, start=10)
    assert (held(store, prompt), held(store, other)) == (head(25, prompt), head(6, other))


def test_a_shared_head_stays_in_the_files_until_its_last_branch_goes(open_files):
    store, shared = open_files(), new_pages(5)
    old, new = shared + new_pages(13), shared + new_pages(13)
    put_prompt(store, old)
    put_prompt(store, new, start=5)
    put_prompt(open_files(), new_pages(20))
    assert (held(store, old), held(store, new)) == (head(5, old), head(11, new))
    put_prompt(open_files(), new_pages(31))
    assert not any(held(store, new))


def test_a_damaged_page_is_replaced_in_files_that_its_own_prompt_fills(open_files):
    store, prompt = open_files(), new_pages(31)
    put_prompt(store, prompt)
    keys = keys_of(prompt[-2:])
    assert store.put(keys, [b"n" * SIZE] * 4, replace=True) == [True] * 4
    assert (store.fetch(keys, SIZE), all(held(store, prompt))) == ([b"n" * SIZE] * 4, True)


def test_an_index_of_version_1_is_extended_and_its_pages_are_kept(open_files, tmp_path):
    prompt = new_pages(40)
    put(open_files(), prompt[:20])
    with closing(sqlite3.connect(tmp_path / "spillover-v1/index.sqlite")) as db:
        db.executescript("DROP TRIGGER unlinked; DROP TABLE parents; PRAGMA user_version = 1")
    store = open_files()
    put(store, new_pages(11))
    note(store, prompt)
    put_prompt(store, prompt, start=20)
    assert held(store, prompt) == head(31, prompt)


@pytest.fixture(params=["valkey", "mooncake"])
def small_server(request):
    """Of 32 MiB, which is the size of 128 pages."""
    flags = ("--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru")
    with ValkeyServer(*flags) if request.param == "valkey" else MooncakeServer(segment_size="32MiB") as server:
        yield server


def test_a_server_keeps_the_head_of_a_prompt_twice_its_size(small_server):
    with Store(small_server.backend, small_server.settings) as store:
        prompt = new_pages(256)
        put_prompt(store, prompt, batch_size=16)
        assert all(held(store, prompt[:80]))


def test_valkey_lets_a_later_turn_renew_the_pages_before_it_and_never_expires_a_record():
    with ValkeyServer() as server, Store("valkey", {**server.settings, "ttl": 5000}) as store:
        client, prompt = store.backend._client, new_pages(8)
        put_prompt(store, prompt[:4])
        client.expire(f"spillover:{prompt[0]}/1", 1000)
        put_prompt(store, prompt, start=4)
        assert client.ttl(f"spillover:{prompt[0]}/1") > 4000

        for replace in (True, False):
            store.put(["erased/a"], [b"mark"], replace=replace)
        assert (store.exists(["erased/a"]), store.fetch(["erased/a"], 4)) == ([True], [b"mark"])
        assert client.ttl("spillover:erased/a") == -1


def assert_a_record_outlasts_newer_pages(store, num_pages):
    store.put(["erased/a"], [b"mark"], replace=True)
    for _ in range(num_pages // 8):
        put(store, new_pages(8))
    assert store.fetch(["erased/a"], 4) == [b"mark"]
    store.backend.clear()
    assert store.exists(["erased/a"]) == [False]


def test_files_never_evict_a_record(open_files):
    assert_a_record_outlasts_newer_pages(open_files(), 64)


def test_mooncake_never_evicts_a_record():
    with MooncakeServer(segment_size="32MiB") as server, Store("mooncake", server.settings) as store:
        assert_a_record_outlasts_newer_pages(store, 256)


def test_renewals_grow_with_a_prompt_and_never_leave_much_of_it_younger_than_its_head():
    order, prompt = PageOrder(), new_pages(600)
    order.note({page: parent for parent, page in pairwise(prompt)}, PAGE_BYTES)
    num_renewals = last_depth = 0
    for depth, page in enumerate(prompt, 1):
        if renewed := order.keys_to_renew([f"{page}/0"]):
            assert renewed == keys_of(prompt[: depth - 1], [0])[::-1]
            num_renewals, last_depth = num_renewals + len(renewed), depth
        assert depth == 1 or depth - last_depth <= depth / 8
    assert num_renewals < 13 * len(prompt)
