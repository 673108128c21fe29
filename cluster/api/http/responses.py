"""A reply over HTTP, for any dialect: noticing that the client has gone, whole replies, and server-sent events.

A long reply is written a piece at a time, so that no write stalls other streams and a client that stops reading shows.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Raw, json

from spillover.cluster.api.http.errors import describe
from spillover.cluster.api.service import Service, reply_cost
from spillover.cluster.inputs.generation import Delta
from spillover.cluster.router.stream_group import Disconnection, StreamGroup, num_entries
from spillover.errors import SpilloverError

_WRITE_BYTES = 256 * 1024
_ENTRIES_IN_ONE_PART = 1 << 17  # of an event; encoding and copying these takes tens of milliseconds

_Part = bytes | Raw | memoryview


class SlicedJson(list[bytes]):
    """`encoded`, for a value that may be too large to copy in one go. Its keys must be strings.

    Only this module can write it, and only within dicts and lists of its like.
    """

    def __init__(self, value: object) -> None:
        super().__init__(_rechunked(deque(_parts(value))))


def disconnection(request: Request) -> Disconnection:
    """ASGI also reports a disconnect once the response is over, so no path can leave a request running."""

    async def left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return left


def encoded(value: object) -> Raw:
    """A reply's parts are encoded as they are made. One call for all would hold the GIL, and objects take more room."""
    return Raw(json.encode(value))


def whole_response(group: StreamGroup, payload: object) -> Response:
    return json_response(payload, _headers(group))


def json_response(payload: object, headers: Mapping[str, str] | None = None) -> Response:
    parts = deque(_parts(payload))
    if (size := sum(map(len, parts))) <= _WRITE_BYTES:
        return Response(b"".join(parts), headers=headers, media_type="application/json")
    headers = {**(headers or {}), "content-length": str(size)}
    return StreamingResponse(_writes(parts), headers=headers, media_type="application/json")


async def event_response(
    service: Service,
    group: StreamGroup,
    chunks: Callable[[int, list[Delta]], Iterable[Any]],
    ending: Callable[[], Iterable[Any]] = tuple,
    *,
    is_cumulative: bool = False,
) -> Response:
    """An event for each of `chunks(index, deltas)`, then for each of `ending()`, then `[DONE]`.

    No header is sent before the first token, so a failure up to then has its proper status. A later one is an event.
    `is_cumulative` says that each event repeats all of its generation so far.
    """

    def worded(index: int, deltas: list[Delta]) -> bytes:
        return _events(chunks(index, deltas))

    def in_parts(index: int, deltas: list[Delta]) -> deque[_Part]:
        return deque(part for chunk in chunks(index, deltas) for part in (b"data: ", *_parts(chunk), b"\n\n"))

    async def writes() -> AsyncIterator[bytes]:
        try:
            async for arrivals in group:
                unsent = b""
                for index, deltas in arrivals:
                    num_new = num_entries(deltas)
                    size = reply_cost([group.streams[index].generation]) if is_cumulative else num_new
                    if size > _ENTRIES_IN_ONE_PART:
                        parts = await service.run(partial(in_parts, index, deltas), size)
                        parts.appendleft(unsent)
                    else:
                        unsent += await service.run(partial(worded, index, deltas), num_new)
                        if len(unsent) <= _WRITE_BYTES:
                            continue
                        parts = deque([unsent])
                    unsent = b""
                    async for piece in _writes(parts):
                        yield piece
                if unsent:
                    yield unsent
            last = _events(ending())
        except SpilloverError as error:
            last = _events([describe(error).body()])
        yield last + b"data: [DONE]\n\n"

    await group.first_token()
    headers = _headers(group) | {"cache-control": "no-cache"}
    return StreamingResponse(writes(), headers=headers, media_type="text/event-stream")


def _parts(value: object) -> Iterator[_Part]:
    """The value as JSON, without a copy of what is `encoded` already."""
    if isinstance(value, Raw):
        yield value
    elif isinstance(value, SlicedJson):
        yield from value
    elif isinstance(value, dict) and value:
        for index, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", json.encode(key))
            yield from _parts(member)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], Raw | SlicedJson):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _parts(item)
        yield b"]"
    else:
        yield json.encode(value)


async def _writes(parts: deque[_Part]) -> AsyncIterator[bytes]:
    for piece in _rechunked(parts):
        yield piece
        await asyncio.sleep(0)


def _rechunked(parts: deque[_Part]) -> Iterator[bytes]:
    """Regroups `parts` into pieces of at most `_WRITE_BYTES`. It empties `parts`, so that each is freed once used."""
    while parts:
        piece = bytearray()
        while parts and (room := _WRITE_BYTES - len(piece)):
            part = memoryview(parts.popleft())
            piece += part[:room]
            if len(part) > room:
                parts.appendleft(part[room:])
        yield bytes(piece)


def _headers(group: StreamGroup) -> dict[str, str]:
    return {"x-spillover-replica": group.replicas}


def _events(payloads: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % json.encode(payload) for payload in payloads])
