import ctypes
import mmap
import os
import random
from typing import AnyStr, Generic

import pytest

from spillover.hicache.memory.layout import TRAILER_BYTES, HeadShare, HostLayout, RunningChecksum
from spillover.hicache.names import page_key
from spillover.hicache.sidecar.page_store import PageStore, staging_bytes
from spillover.storage_backends import file
from spillover.storage_backends.file import FileBackend
from spillover.storage_backends.mooncake import MooncakeBackend
from tests.servers import MooncakeServer

NUM_PAGES = 40
NAMES = [bytes([index]) * 32 for index in range(NUM_PAGES)]
PAGES = list(range(NUM_PAGES))


class Rank:
    def __init__(self, folder, seed, heads=(0, 1), backend=FileBackend, **settings):
        shares = [HeadShare(head) for head in heads]
        self.layout = HostLayout(
            root=bytes(32), heads=shares, num_pages=NUM_PAGES, payload_bytes=512, page_size=8, num_runs=4
        )
        self.pool = memoryview(mmap.mmap(-1, self.layout.size_bytes))
        self.pool[:] = random.Random(seed).randbytes(len(self.pool))
        staging = [memoryview(bytearray(staging_bytes(self.layout, "none", NUM_PAGES))) for _ in range(2)]
        self.store = PageStore(backend({"path": str(folder), **settings}, self.pool), self.layout, self.pool, staging)

    def payload(self, local_head, page):
        return bytes(self.layout.object(self.pool, local_head, page)[:-TRAILER_BYTES])


def test_a_rank_reads_its_heads_bit_for_bit_into_any_pages(tmp_path):
    writer, reader = Rank(tmp_path, 1), Rank(tmp_path, 2, heads=[1])
    assert writer.store.batch_set(NAMES, PAGES) == NUM_PAGES
    assert reader.store.batch_get(NAMES, PAGES[::-1]) == (NUM_PAGES, False)
    assert [reader.payload(0, page) for page in PAGES[::-1]] == [writer.payload(1, page) for page in PAGES]


def test_trimming_zeroes_the_slots_after_a_tails_tokens_in_every_run_and_nothing_else(tmp_path):
    rank = Rank(tmp_path, 1)
    expected = bytearray(rank.pool)
    for head in 0, 1:
        payload = rank.layout.object(memoryview(expected), head, 5)
        for run in range(4):
            payload[128 * run + 3 * 16 : 128 * (run + 1)] = bytes(5 * 16)
    rank.store.trim(NAMES[0], 5, num_tokens=3)
    assert rank.pool == expected


@pytest.mark.parametrize("gap", [0, 3, 4, 36, 39])
def test_lookups_and_gets_stop_at_the_first_page_that_lacks_a_head(tmp_path, gap):
    rank = Rank(tmp_path, 1)
    rank.store.batch_set(NAMES, PAGES)
    assert rank.store.exists(NAMES) == NUM_PAGES
    (tmp_path / rank.store.backend.path_of(f"{page_key(bytes(32), NAMES[gap])}/1")).unlink()
    assert rank.store.exists(NAMES) == gap
    assert rank.store.batch_get(NAMES, PAGES) == (gap, False)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_set_skips_keys_that_exist_unless_it_overwrites(tmp_path, overwrite):
    first, second, reader = (Rank(tmp_path, seed) for seed in range(3))
    first.store.batch_set(NAMES[:1], [0])
    assert second.store.batch_set(NAMES[:2], [0, 1], overwrite=overwrite) == 2
    reader.store.batch_get(NAMES[:2], [0, 1])
    assert reader.payload(0, 0) == (second if overwrite else first).payload(0, 0)
    assert reader.payload(0, 1) == second.payload(0, 1)


@pytest.mark.parametrize("tenant", ["", "acme"])
def test_a_tail_that_cannot_fit_takes_no_room_from_a_put_that_it_overtook(tmp_path, monkeypatch, tenant):
    page_bytes = 2 * (512 + TRAILER_BYTES) + (TRAILER_BYTES if tenant else 0)
    store = Rank(tmp_path, 1, max_size=6 * page_bytes - 1).store
    store.note_order(NAMES[:6], [b"", *NAMES[:5]], [tenant] * 6, 2 * 512)

    def put(start):
        store.batch_set(NAMES[start : start + 2], PAGES[start : start + 2], [tenant] * 2)

    def put_the_middle_meanwhile(*args):
        monkeypatch.undo()
        put(2)
        file._write(*args)

    put(0)
    monkeypatch.setattr(file, "_write", put_the_middle_meanwhile)
    put(4)
    assert store.exists(NAMES, tenant) == 5


def test_a_get_that_claims_success_and_writes_nothing_is_not_believed(tmp_path):
    class Idle(FileBackend):
        def batch_get(self, keys, buffers):
            return [len(buffer) for buffer in buffers]

    rank = Rank(tmp_path, 1, backend=Idle)
    rank.store.batch_set(NAMES, PAGES)
    assert rank.store.batch_get(NAMES, PAGES) == (0, True)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(file, "_BLOCK_BYTES", 128)
    monkeypatch.setattr("spillover.hicache.sidecar.protection._WHOLE_BYTES", 192)


def test_a_file_is_checked_block_by_block_as_it_is_read(tmp_path, monkeypatch, small_blocks):
    writer, reader, events = Rank(tmp_path, 1, heads=[0]), Rank(tmp_path, 2, heads=[0]), []
    writer.store.batch_set(NAMES[:1], [0])
    readv, advance = os.readv, RunningChecksum.advance
    monkeypatch.setattr(os, "readv", lambda *args: events.append("read") or readv(*args))
    monkeypatch.setattr(RunningChecksum, "advance", lambda self, size: events.append(size) or advance(self, size))
    assert reader.store.batch_get(NAMES[:1], [3]) == (1, False)
    assert events == ["read", 128, "read", 256, "read", 384, "read", 512]
    assert reader.payload(0, 3) == writer.payload(0, 0)


def test_damage_to_any_byte_or_to_the_length_of_a_file_that_is_read_by_blocks_is_caught(tmp_path, small_blocks):
    rank = Rank(tmp_path, 1, heads=[0])
    rank.store.batch_set(NAMES[:1], [0])
    path = tmp_path / rank.store.backend.path_of(f"{page_key(bytes(32), NAMES[0])}/0")
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for content in [*flipped, *(sound[:size] for size in range(0, len(sound), 32)), sound + b"\0", sound]:
        path.write_bytes(content)
        assert rank.store.batch_get(NAMES[:1], [0]) == ((1, False) if content is sound else (0, True))


class Renaming:
    def batch_get(self, keys, buffers):
        return super().batch_get([f"{key}0" for key in keys], buffers)

    def batch_set(self, keys, buffers, *, replace=False):
        return super().batch_set([f"{key}0" for key in keys], buffers, replace=replace)


class ByMixin(Renaming, FileBackend):
    pass


class ByOverride(FileBackend):
    def batch_get(self, keys, buffers):
        return super().batch_get([f"{key}0" for key in keys], buffers)

    def batch_set(self, keys, buffers, *, replace=False):
        return super().batch_set([f"{key}0" for key in keys], buffers, replace=replace)


class ByParent(ByMixin, Generic[AnyStr]):
    pass


@pytest.mark.parametrize("backend", [ByOverride, ByMixin, ByParent[str]])
def test_a_plug_in_that_changes_how_files_are_read_is_not_bypassed_by_blocks(tmp_path, backend, small_blocks):
    rank = Rank(tmp_path, 1, backend=backend)
    rank.store.batch_set(NAMES[:2], [0, 1])
    assert rank.store.batch_get(NAMES[:2], [2, 3]) == (2, False)


def test_every_pointer_handed_to_mooncake_lies_inside_the_host_pool():
    handed = []

    class Spy:
        def __init__(self, client):
            self._client = client

        def __getattr__(self, name):
            def call(*args):
                if name in ("batch_put_from", "batch_get_into"):
                    handed.append((name, list(zip(args[1], args[2], strict=True))))
                return getattr(self._client, name)(*args)

            return call

    with MooncakeServer() as server:
        rank = Rank(None, 1, backend=lambda _, pool: MooncakeBackend(server.settings, pool))
        backend = rank.store.backend
        backend._store = Spy(backend._store)
        assert rank.store.batch_set(NAMES[:2], [5, 3]) == 2
        assert rank.store.batch_get(NAMES[:2], [7, 0]) == (2, False)
        backend.close()

    base, size = ctypes.addressof(ctypes.c_char.from_buffer(rank.pool)), rank.layout.object_bytes
    assert handed == [
        (name, [(base + (head * NUM_PAGES + page) * size, size) for page in pages for head in (0, 1)])
        for name, pages in [("batch_put_from", [5, 3]), ("batch_get_into", [7, 0])]
    ]
