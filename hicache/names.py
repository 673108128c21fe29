"""Page names. A name says what a page holds, so pages with equal names are interchangeable anywhere.

    root  = BLAKE3(format version, numerics epoch, page size, all that determines the model's KV)
    seed  = BLAKE3(root, the namespace's tenant and salt)
    name  = BLAKE3(the previous page's name or the seed, the page's token ids)

Stored pages are found by these names: a change here strands them, and needs a new format version.
"""

import json
import struct
from collections.abc import Mapping, Sequence

from blake3 import blake3
from msgspec import Struct

FORMAT_VERSION = 1
NUMERICS_EPOCH = 1  # Raise this when fixing a bug that made KV wrong, so that the wrong pages are never read.
TOKEN_BYTES = 4


class Namespace(Struct, frozen=True):
    """All that roots a hash chain beside the model. Only requests with equal namespaces share pages."""

    tenant: str = ""
    salt: str = ""


def chain_root(model: Mapping[str, object], page_size: int) -> bytes:
    """`model` is all that determines KV, as JSON values: digests of the weights, configuration and dtypes."""
    identity = {"format": FORMAT_VERSION, "epoch": NUMERICS_EPOCH, "page_size": page_size, "model": model}
    return blake3(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).digest()


def chain_seed(root: bytes, namespace: Namespace) -> bytes:
    # The hash is keyed, so that no choice of salt makes a seed equal to a page's name.
    return blake3(json.dumps([namespace.tenant, namespace.salt], separators=(",", ":")).encode(), key=root).digest()


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def page_name(previous: bytes, packed_tokens: bytes) -> bytes:
    return blake3(previous + packed_tokens).digest()


def page_names(seed: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The name of each whole page."""
    packed, size = pack_tokens(tokens), page_size * TOKEN_BYTES
    names, name = [], seed
    for end in range(size, len(packed) + 1, size):
        names.append(name := page_name(name, packed[end - size : end]))
    return names


def page_key(root: bytes, name: bytes) -> str:
    return f"{root[:16].hex()}/{name.hex()}"
