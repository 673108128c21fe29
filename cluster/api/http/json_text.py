"""Parses a JSON body within stated limits, without holding the GIL for long.

A native parser holds the GIL until it returns, so even on a thread it stalls every stream. Its time depends on how many
objects it makes, so a large body's values are counted first.
"""

import json
from itertools import accumulate
from typing import Any

import msgspec
from pydantic_core import from_json

from spillover.errors import RequestError

MAX_DEPTH = 200  # the limit of pydantic's parser
MAX_VALUES = 2**21 + 2**18  # the token ids that a call may have, and room for the rest of its body
# These take longer to make than a number, so each counts as several values.
STRING_WEIGHT = 6
CONTAINER_WEIGHT = 16
MAX_NATIVE_VALUES = 2**19  # These take about 30 ms in one native call.

_TOO_DEEP = f"the body is nested too deeply; the limit is {MAX_DEPTH} levels"
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse(text: bytes) -> Any:
    """Refuses NaN and lone surrogates. The preprocessor relies on that."""
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":  # as Windows saves a file for `curl -d @FILE`
            text = text.decode(encoding).encode()
        if len(text) * CONTAINER_WEIGHT <= MAX_NATIVE_VALUES or _count_values(text) <= MAX_NATIVE_VALUES:
            return from_json(text, allow_inf_nan=False, cache_strings=False)
        msgspec.json.decode(text, type=msgspec.Raw)  # This builds nothing, and is stricter than `json.loads`.
        # The parser calls these for each number, and Python code lets other threads take the GIL.
        return json.loads(text.decode(), parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    except RequestError:
        raise
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(_TOO_DEEP if "recursion" in str(error) else f"the body is not valid JSON: {error}") from None


def _count_values(text: bytes) -> int:
    """Raises RequestError if the body has too many, or nests them too deeply."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # Every quote that is left opens or closes a string.
    count = 1 + (STRING_WEIGHT - 1) * (unescaped.count(b'"') // 2)
    # With too many strings, even splitting at their quotes would take too long.
    outside_strings = b"".join(unescaped.split(b'"')[::2]) if count <= MAX_VALUES else b""
    # Every name and value follows one of these. A bracket counts for its container, and for the first entry in it.
    weights = {b",": 1, b":": 1, b"[": CONTAINER_WEIGHT, b"{": CONTAINER_WEIGHT}
    count += sum(weight * outside_strings.count(sign) for sign, weight in weights.items())
    if count > MAX_VALUES:
        raise RequestError(
            f"the body has too many values; the limit is {MAX_VALUES}, where a string or a name counts as "
            f"{STRING_WEIGHT}, and an array or an object as {CONTAINER_WEIGHT}"
        )
    # Valid JSON within the limit has no more brackets than this. The cut bounds the work on a flood of closing ones.
    brackets = outside_strings.translate(None, _NOT_BRACKETS)[: 2 * MAX_VALUES // CONTAINER_WEIGHT]
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise RequestError(_TOO_DEEP)
    return count
