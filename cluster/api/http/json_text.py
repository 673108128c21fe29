"""Parses a JSON body in one native call, once a count has shown that the call will be short.

The parser holds the GIL until it returns, so even on a thread it stalls every stream. Its time depends on how many
objects it makes, not on the size of the text.
"""

import json
from typing import Any

from pydantic_core import from_json

from spillover.errors import RequestError

MAX_DEPTH = 200  # the parser's own limit
MAX_VALUES = 2**21 + 2**18  # the token ids that a call may have, and room for the rest of its body
# These take longer to make than a number, so each counts as several values.
STRING_WEIGHT = 6
CONTAINER_WEIGHT = 16


def parse(text: bytes) -> Any:
    """Refuses NaN and lone surrogates, unlike the standard library's parser. The preprocessor relies on that."""
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":  # as Windows saves a file for `curl -d @FILE`
            text = text.decode(encoding).encode()
        if len(text) * CONTAINER_WEIGHT <= MAX_VALUES or not _has_too_many_values(text):
            return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise RequestError(f"the body is nested too deeply; the limit is {MAX_DEPTH} levels") from None
        raise RequestError(f"the body is not valid JSON: {error}") from None
    raise RequestError(
        f"the body has too many values; the limit is {MAX_VALUES}, where a string or a name counts as "
        f"{STRING_WEIGHT}, and an array or an object as {CONTAINER_WEIGHT}"
    )


def _has_too_many_values(text: bytes) -> bool:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # Every quote that is left opens or closes a string.
    count = (STRING_WEIGHT - 1) * (unescaped.count(b'"') // 2)
    if count > MAX_VALUES:  # Splitting at this many quotes would itself take too long.
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    # Every name and value follows one of these. A bracket counts for its container, and for the first entry in it.
    weights = {b",": 1, b":": 1, b"[": CONTAINER_WEIGHT, b"{": CONTAINER_WEIGHT}
    return count + sum(weight * outside_strings.count(sign) for sign, weight in weights.items()) >= MAX_VALUES
