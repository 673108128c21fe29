"""The byte layout of a rank's host pool. Each KV head of each page is one object in the store. It imports no torch.

    pool     [head, page, object], then an object of scratch for each holder's sidecar
    object   [layer, K/V, token, dim], then a 64-byte trailer
    trailer  magic (4), format version (u32), payload size (u64), XXH3-128 of key and payload (16), zeros

An object is contiguous, so the store reads and writes the pool in place. This trailer is that of format 1. A store with
a secret has the trailer in hicache/sidecar/ciphers.py.
"""

import struct
from functools import partial

import xxhash
from msgspec import Struct

from spillover.hicache.names import FORMAT_VERSION

MAGIC = b"SPKV"
_TRAILER = struct.Struct("<4sIQ16s32x")
TRAILER_BYTES = _TRAILER.size
_NO_TRAILER = bytes(TRAILER_BYTES)
_pack_trailer = partial(_TRAILER.pack, MAGIC, FORMAT_VERSION)  # takes the payload's size and checksum


class HeadShare(Struct, frozen=True):
    """A KV head that a rank holds.

    With more ranks than KV heads, as under MLA with TP, several ranks hold one head. These *holders* share a host pool.
    Each loads every page, but they divide the offloads, lookups, fetches and puts among them.
    """

    head: int
    holder: int = 0
    num_holders: int = 1

    def stores(self, name: bytes) -> bool:
        """Whether this rank is the one to look the page up, fetch it and put it."""
        return self.num_holders == 1 or int.from_bytes(name[:4]) % self.num_holders == self.holder

    def offloads(self, host_page: int) -> bool:
        return host_page % self.num_holders == self.holder

    def part_of(self, size: int) -> range:
        """This holder's share of what belongs to the head. If that is uneven, the first holders have one more."""
        base, extra = divmod(size, self.num_holders)
        start = self.holder * base + min(self.holder, extra)
        return range(start, start + base + (self.holder < extra))


class HostLayout(Struct, frozen=True, kw_only=True):
    root: bytes
    heads: list[HeadShare]
    num_pages: int
    payload_bytes: int
    page_size: int = 1
    num_runs: int = 1  # of `page_size` slots in a payload: one for each layer's K, and one for its V

    @property
    def object_bytes(self) -> int:
        return self.payload_bytes + TRAILER_BYTES

    @property
    def size_bytes(self) -> int:
        return (len(self.heads) * self.num_pages + self.heads[0].num_holders) * self.object_bytes

    def object(self, pool: memoryview, local_head: int, page: int) -> memoryview:
        size_bytes = self.object_bytes
        start = (local_head * self.num_pages + page) * size_bytes
        return pool[start : start + size_bytes]

    def zero_after(self, stored: memoryview, num_tokens: int) -> None:
        """Zeroes an object's slots after its first `num_tokens`."""
        assert 0 < num_tokens < self.page_size
        run_bytes = self.payload_bytes // self.num_runs
        zeros = bytes(run_bytes // self.page_size * (self.page_size - num_tokens))
        for end in range(run_bytes, self.payload_bytes + 1, run_bytes):
            stored[end - len(zeros) : end] = zeros

    def scratch(self, pool: memoryview) -> memoryview:
        return self.object(pool, len(self.heads), self.heads[0].holder)


class RunningChecksum:
    """An object's checksum, which can take in each block as it arrives, while the CPU still caches it."""

    def __init__(self, key: str, stored: memoryview) -> None:
        self._payload, self._trailer = stored[:-TRAILER_BYTES], stored[-TRAILER_BYTES:]
        self._hash = xxhash.xxh3_128(key.encode())
        self._hashed_bytes = 0

    def advance(self, size_bytes: int) -> None:
        """Takes in the object's first `size_bytes`."""
        self._hash.update(self._payload[self._hashed_bytes : size_bytes])
        self._hashed_bytes = size_bytes

    def is_intact(self) -> bool:
        self.advance(len(self._payload))
        return _pack_trailer(len(self._payload), self._hash.digest()) == bytes(self._trailer)


def seal(key: str, stored: memoryview) -> None:
    stored[-TRAILER_BYTES:] = _trailer(key, stored[:-TRAILER_BYTES])


def unseal(stored: memoryview) -> None:
    stored[-TRAILER_BYTES:] = _NO_TRAILER


def is_intact(key: str, stored: memoryview) -> bool:
    return _trailer(key, stored[:-TRAILER_BYTES]) == bytes(stored[-TRAILER_BYTES:])


def _trailer(key: str, payload: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(payload)
    return _pack_trailer(len(payload), checksum.digest())
