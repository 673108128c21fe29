"""An answer over HTTP, for any dialect: noticing that the client has gone, and server-sent events."""

from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from msgspec import json

from spillover.cluster.answer import Answer, Arrival, Departure, num_prompt_entries
from spillover.cluster.api.errors import describe
from spillover.cluster.generation import Delta
from spillover.cluster.service import Service
from spillover.errors import SpilloverError


def departure(request: Request) -> Departure:
    """ASGI also reports a disconnect once the response is over, so no path can leave a request running."""

    async def left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return left


def whole_response(answer: Answer, payload: object) -> Response:
    return Response(json.encode(payload), headers=_headers(answer), media_type="application/json")


async def event_response(
    service: Service,
    answer: Answer,
    chunks: Callable[[int, list[Delta]], Iterable[Any]],
    ending: Callable[[], Iterable[Any]] = tuple,
) -> Response:
    """An event for each of `chunks(index, deltas)`, then for each of `ending()`, then `[DONE]`.

    No header is sent before the first token, so a failure up to then has its proper status. A later one is an event.
    """

    def worded(arrivals: list[Arrival]) -> bytes:
        return _events(chunk for arrival in arrivals for chunk in chunks(*arrival))

    async def writes() -> AsyncIterator[bytes]:
        try:
            async for arrivals in answer:
                if events := await service.over_tokens(partial(worded, arrivals), num_prompt_entries(arrivals)):
                    yield events
            last = _events(ending())
        except SpilloverError as error:
            last = _events([describe(error).body()])
        yield last + b"data: [DONE]\n\n"

    await answer.begun()
    headers = _headers(answer) | {"cache-control": "no-cache"}
    return StreamingResponse(writes(), headers=headers, media_type="text/event-stream")


def _headers(answer: Answer) -> dict[str, str]:
    return {"x-spillover-replica": answer.replicas}


def _events(payloads: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % json.encode(payload) for payload in payloads])
