"""Parses a JSON body within stated limits, and a large one in slices.

A native parser holds the GIL until it returns, so merely moving it to a thread would still stall every stream. A large
text is therefore cut at its commas, and between slices the other threads have their turn.
"""

import json
import re
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from spillover.errors import RequestError

MAX_DEPTH = 200  # also the native parser's own limit
MAX_VALUES = 5 * 2**19  # a quarter more than the token ids that a call may have
MAX_STRINGS = 2**20  # names of fields too
MAX_CONTAINERS = 2**17  # arrays and objects, which the garbage collector must walk
# Parsing this much takes a few milliseconds. A body this small cannot exceed the three limits above.
SLICE_BYTES = 128 * 1024

_TOO_DEEP = f"the body is nested too deeply; the limit is {MAX_DEPTH} levels"
_SPACE = re.compile(rb"\s*")
_KEY = re.compile(rb'\s*"[^"]*"\s*:')


def parse(text: bytes, slice_bytes: int = SLICE_BYTES) -> Any:
    """Unlike the standard library's parser, this refuses NaN and lone surrogates."""
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":  # as Windows saves a file for `curl -d @FILE`
            text = text.decode(encoding).encode()
        return _whole(text) if len(text) <= slice_bytes else _Slices(text, slice_bytes).value(0, len(text), depth=1)
    except RequestError:
        raise
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(_TOO_DEEP if "recursion" in str(error) else f"the body is not valid JSON: {error}") from None


def _whole(text: bytes) -> Any:
    return from_json(text, allow_inf_nan=False)


class _Slices:
    def __init__(self, text: bytes, slice_bytes: int) -> None:
        self._text = text
        self._slice_bytes = slice_bytes
        # The same length, and every quote that is left begins or ends a string.
        self._unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._commas = _comma_depths(self._unescaped, slice_bytes)
        msgspec.json.decode(text, type=msgspec.Raw)  # checks the syntax, which the cuts rely on, and builds nothing

    def value(self, start: int, stop: int, depth: int) -> Any:
        """The value between two positions. If it is an array or an object, its own commas are at `depth`."""
        text = self._text
        start = _end(_SPACE, text, start)
        opening = text[start : start + 1]
        if stop - start <= self._slice_bytes or opening not in (b"[", b"{"):
            return _whole(text[start:stop])

        closing = b"]" if opening == b"[" else b"}"
        items, members = list[Any](), dict[str, Any]()
        start, stop = start + 1, text.rindex(closing, start, stop)
        while _end(_SPACE, text, start) < stop:
            end = self._next_cut(start, stop, depth)
            if end - start <= self._slice_bytes:
                run = _whole(opening + text[start:end] + closing)
                items.extend(run) if opening == b"[" else members.update(run)
            elif opening == b"[":
                items.append(self.value(start, end, depth + 1))
            else:
                value_start = _end(_KEY, self._unescaped, start)
                members[_whole(text[start : value_start - 1])] = self.value(value_start, end, depth + 1)
            start = end + 1
        return items if opening == b"[" else members

    def _next_cut(self, start: int, stop: int, depth: int) -> int:
        """After as many entries as fit in a slice, or else after one."""
        if stop - start <= self._slice_bytes:
            return stop
        if (cut := self._commas.rfind(depth, start, start + self._slice_bytes)) < 0:
            cut = self._commas.find(depth, start, stop)
        return stop if cut < 0 else cut


def _comma_depths(unescaped: bytes, slice_bytes: int) -> bytearray:
    """A byte for each of the text's: how deep the comma there lies, or 0. Checks the limits."""
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        raise RequestError(f"the body has too many strings; the limit is {MAX_STRINGS}")
    found = bytearray()
    begins_in_string, depth, num_containers, num_commas = False, 0, 0, 0
    for start in range(0, len(unescaped), slice_bytes):  # numpy holds the GIL while it accumulates.
        codes = np.frombuffer(unescaped[start : start + slice_bytes], np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ begins_in_string
        codes = codes * ~in_string
        opens = (codes == ord("[")) | (codes == ord("{"))
        closes = (codes == ord("]")) | (codes == ord("}"))
        commas = codes == ord(",")
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) + depth
        if depths.max() > MAX_DEPTH:
            raise RequestError(_TOO_DEEP)
        if (num_containers := num_containers + int(np.count_nonzero(opens))) > MAX_CONTAINERS:
            raise RequestError(f"the body has too many arrays and objects; the limit is {MAX_CONTAINERS}")
        if (num_commas := num_commas + int(np.count_nonzero(commas))) >= MAX_VALUES:
            raise RequestError(f"the body has too many values; the limit is {MAX_VALUES}")
        found += (depths.astype(np.uint8) * commas).data
        begins_in_string, depth = bool(in_string[-1]), int(depths[-1])
    return found


def _end(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = pattern.match(text, start)
    assert match, "the syntax has been checked"
    return match.end()
