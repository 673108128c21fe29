"""Page names. A name says what a page holds, so pages with equal names are interchangeable anywhere.

    root  = BLAKE3(format version, numerics epoch, page size, all that determines the model's KV)
    seed  = BLAKE3(root, the namespace's tenant, salt and adapter)
    name  = BLAKE3(the previous page's name or the seed, the page's packed tokens)

Tokens are packed as 4-byte words. A span's digest goes before its first token, as words with the top bit set, which no
token id has. So two prompts whose packed forms agree up to a token have the same KV up to that token.

Stored pages are found by these names: a change here strands them, and needs a new format version.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate

from blake3 import blake3
from msgspec import Struct, to_builtins

from spillover.hicache.groups import CacheLayout

FORMAT_VERSION = 1
GROUPED_FORMAT_VERSION = 3  # of a model with window or state groups
NUMERICS_EPOCH = 1  # Raise this when fixing a bug that made KV wrong, so that the wrong pages are never read.
TOKEN_BYTES = 4

_TOP_BITS = int.from_bytes(b"\0\0\0\x80" * 8)
_TOP_BIT_SET = bytes(range(0x80, 0x100))


class Namespace(Struct, frozen=True):
    """All that roots a hash chain beside the model. Only requests with equal namespaces share pages."""

    tenant: str = ""
    salt: str = ""
    adapter: str = ""  # the digest of a LoRA adapter's content, in hex; empty for the base model


class Span(Struct, frozen=True):
    """A run of a prompt's tokens whose KV depends on more than their ids, as an image's does. Spans never overlap."""

    start: int
    end: int
    digest: bytes  # 32 bytes, of all else that the KV depends on


def chain_root(model: Mapping[str, object], page_size: int, layout: CacheLayout | None = None) -> bytes:
    """`model` is all that determines KV, as JSON values: digests of the weights, configuration and dtypes."""
    identity = {"format": FORMAT_VERSION, "epoch": NUMERICS_EPOCH, "page_size": page_size, "model": model}
    if layout is not None and layout.bounded:
        identity |= {"format": GROUPED_FORMAT_VERSION, "layout": to_builtins(layout)}
    return blake3(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).digest()


def chain_seed(root: bytes, namespace: Namespace) -> bytes:
    parts = [namespace.tenant, namespace.salt, *filter(None, [namespace.adapter])]
    # The hash is keyed, so that no choice of salt makes a seed equal to a page's name.
    return blake3(json.dumps(parts, separators=(",", ":")).encode(), key=root).digest()


def pack_tokens(tokens: Sequence[int], spans: Sequence[Span] = (), start: int = 0) -> bytes:
    """`tokens` are a prompt's from position `start` on, and `spans` are all of the prompt's, in order."""
    words = array("I")  # little-endian, as the pools' KV is
    words.fromlist(tokens if isinstance(tokens, list) else list(tokens))  # a third quicker than the constructor
    packed = words.tobytes()
    for span in reversed(spans):
        if start <= span.start < start + len(tokens):
            packed = _with_digest(packed, span.start - start, span)
    return packed


def pack_pages(tokens: Sequence[int], spans: Sequence[Span], page_size: int) -> list[bytes]:
    """The packed tokens of each whole page."""
    return split_pages(pack_tokens(tokens), spans, page_size)


def split_pages(packed: bytes, spans: Sequence[Span], page_size: int) -> list[bytes]:
    """`pack_pages`, for tokens that have been packed without their spans."""
    size = page_size * TOKEN_BYTES
    pages = [packed[end - size : end] for end in range(size, len(packed) + 1, size)]
    for span in reversed(spans):
        if (index := span.start // page_size) < len(pages):
            pages[index] = _with_digest(pages[index], span.start % page_size, span)
    return pages


def pack_part(number: int) -> bytes:
    """Stands for tokens in the name of a part of an entry. It holds no token, and sorts after any page, by `number`."""
    return b"\xff\xff\xff\xff" + number.to_bytes(3) + b"\x80"


def count_tokens(packed: bytes) -> int:
    """The whole words that are tokens, and not part of a digest."""
    top_bytes = packed[TOKEN_BYTES - 1 :: TOKEN_BYTES]
    if top_bytes.isascii():  # This is the fast path, for a page with no digest.
        return len(top_bytes)
    return len(top_bytes.translate(None, _TOP_BIT_SET))


def page_name(previous: bytes, packed_tokens: bytes) -> bytes:
    return blake3(previous + packed_tokens).digest()


def page_names(seed: bytes, tokens: Sequence[int], page_size: int, spans: Sequence[Span] = ()) -> list[bytes]:
    """The name of each whole page."""
    return list(accumulate(pack_pages(tokens, spans, page_size), page_name, initial=seed))[1:]


def tail_name(previous: bytes, tokens: Sequence[int], page_size: int, spans: Sequence[Span]) -> bytes:
    """Names the tokens after the last whole page, which `previous` names."""
    start = len(tokens) // page_size * page_size
    return page_name(previous, pack_tokens(tokens[start:], spans, start))


def page_key(root: bytes, name: bytes) -> str:
    return f"{root[:16].hex()}/{name.hex()}"


def _with_digest(packed: bytes, index: int, span: Span) -> bytes:
    """Inserts the span's digest before token `index`. No digest may have been inserted before that token yet."""
    words = (int.from_bytes(span.digest) | _TOP_BITS).to_bytes(32)
    return packed[: index * TOKEN_BYTES] + words + packed[index * TOKEN_BYTES :]
