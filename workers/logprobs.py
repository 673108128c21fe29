"""Log-probabilities, which stay packed from the rank that computes them until a reply needs them.

One call can ask for a million, and making or freeing that many objects would stall every stream. A position is packed
as the chosen token's float32, then an int32 id and a float32 for each of the likeliest tokens, all little-endian.
"""

import struct
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

_CHOSEN, _CANDIDATE = struct.Struct("<f"), struct.Struct("<if")


class Logprobs(Struct, frozen=True):
    """One position's log-probabilities under the model, before temperature and truncation. Always finite."""

    chosen: float
    top: list[tuple[int, float]]


def unpack_logprobs(packed: bytes | None) -> Logprobs | None:
    if not packed:
        return None
    return Logprobs(_CHOSEN.unpack_from(packed)[0], list(_CANDIDATE.iter_unpack(packed[_CHOSEN.size :])))


def count_top(packed: bytes) -> int:
    return (len(packed) - _CHOSEN.size) // _CANDIDATE.size


def keep_top(packed: bytes, num_top: int) -> bytes:
    return packed[: _CHOSEN.size + num_top * _CANDIDATE.size]


class PackedLogprobs(Sequence[Logprobs | None]):
    """A prompt's log-probabilities, unpacked as they are read. Empty bytes mark an unscored position."""

    def __init__(self, packed: Sequence[bytes] = ()) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int | slice) -> Any:
        part = self._packed[index]
        return unpack_logprobs(part) if isinstance(part, bytes) else PackedLogprobs(part)
