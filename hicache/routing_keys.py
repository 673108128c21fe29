"""The keys by which replicas tell routers of their pages. They are never stored, and only steer routing.

A key's low 64 bits are chained as page names are, but with XXH3, since a router hashes every prompt whole and BLAKE3
would be half of its work. A client could forge a collision of XXH3. So the high 64 bits come from the namespace's seed,
and a forged key can match only the client's own pages, which costs it time, never an answer.
"""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

KEY_BYTES = 16
_CHAIN = (1 << 64) - 1


def first_key(seed: bytes) -> int:
    """The key that comes before a namespace's first page."""
    return int.from_bytes(seed[:KEY_BYTES])


def next_key(previous: int, packed_tokens: bytes) -> int:
    return previous & ~_CHAIN | xxh3_64_intdigest(packed_tokens, previous & _CHAIN)


def page_keys(seed: bytes, packed_pages: Iterable[bytes]) -> list[int]:
    """Repeats `next_key` over the pages, in half the time."""
    namespace, chain = first_key(seed) & ~_CHAIN, first_key(seed) & _CHAIN
    return [namespace | (chain := xxh3_64_intdigest(page, chain)) for page in packed_pages]


def pack_keys(keys: Iterable[int]) -> bytes:
    return b"".join([key.to_bytes(KEY_BYTES) for key in keys])


def unpack_keys(packed: bytes) -> list[int]:
    return [int.from_bytes(packed[start : start + KEY_BYTES]) for start in range(0, len(packed), KEY_BYTES)]
