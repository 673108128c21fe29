"""Sends one request and times its reply. Any failure is returned in the `RequestResult`, never raised."""

import asyncio
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter

import aiohttp
from msgspec import DecodeError, json

from spillover.bench.serving.protocols import ReplyEvent, ReportedUsage, RequestInput
from spillover.bench.serving.target import Target, one_line, refusal
from spillover.client import Json

_MAX_REPLY_BYTES = 64 << 20  # of a whole reply, or of one event
_KEEP_ALIVE_S = 2.0  # Below uvicorn's 5, so that no request goes out on a connection that the server is closing.


@dataclass(slots=True)
class RequestResult:
    """What came back for one request, and when. Times are from `perf_counter`."""

    sent_at: float
    ended_at: float = 0.0
    token_times: "array[float]" = field(default_factory=lambda: array("d"))  # of a stream's events that carry tokens
    pieces: list[str] = field(default_factory=list)
    usage: ReportedUsage = field(default_factory=ReportedUsage)
    finish_reason: str | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class RequestOptions:
    stream: bool = True
    ignore_eos: bool = True
    extra_body: Json = field(default_factory=dict)
    timeout_s: float = 3600.0


class _FailedError(Exception):
    pass


class Sender:
    def __init__(self, session: aiohttp.ClientSession, target: Target, options: RequestOptions) -> None:
        self._session, self._target, self._options = session, target, options
        self._protocol, self._key = target.backend.protocol, target.api_key

    async def send(self, prompt: RequestInput) -> RequestResult:
        options, url = self._options, self._target.url + self._target.route
        body = self._protocol.body(prompt, self._target.model, options.stream, options.ignore_eos)
        data = json.encode(_merged(body, options.extra_body))
        result = RequestResult(perf_counter())
        try:
            async with (
                asyncio.timeout(options.timeout_s),
                self._session.post(url, data=data, allow_redirects=False) as response,
            ):
                await self._receive(response, result)
        except _FailedError as error:
            result.error = str(error)
        except (DecodeError, UnicodeError, RecursionError) as error:
            result.error = f"the reply is not this backend's: {one_line(error, self._key)}"
        except aiohttp.ClientPayloadError:
            result.error = "the reply was cut"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            is_late = isinstance(error, TimeoutError) and error.errno is None
            cause = one_line(error, self._key) or type(error).__name__
            result.error = f"not finished within {options.timeout_s:g} s" if is_late else cause
        if result.error:
            result.ended_at = perf_counter()
        return result

    async def _receive(self, response: aiohttp.ClientResponse, result: RequestResult) -> None:
        if response.status != 200:
            raise _FailedError(refusal(response.status, await _whole(response), self._key))
        if self._options.stream and response.content_type != "application/json":
            await self._receive_stream(response, result)
        else:
            content = await _whole(response)
            self._take(self._protocol.read(content), perf_counter(), result)
            del result.token_times[:]
        if not result.ended_at:
            raise _FailedError("the reply has no output")

    async def _receive_stream(self, response: aiohttp.ClientResponse, result: RequestResult) -> None:
        """Each `data:` line is an event."""
        rest, is_done, is_error = b"", False, False
        async for chunk in response.content.iter_any():
            now = perf_counter()
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > _MAX_REPLY_BYTES:
                raise _FailedError("an event is over 64 MiB")
            for line in filter(None, lines):
                name, _, value = line.partition(b":")
                value = value.strip()
                if name == b"error" or (is_error and name == b"data"):
                    raise _FailedError(f"error event: {one_line(value.decode(errors='replace'), self._key)}")
                if name == b"event":
                    is_error = value == b"error"
                elif name == b"data" and value == b"[DONE]":
                    is_done = True
                elif name == b"data" and value:
                    self._take(self._protocol.read(value), now, result)
        is_done = is_done or rest.split() == [b"data:", b"[DONE]"]
        if not is_done and (rest.strip() or (self._protocol.marks_its_end and not result.finish_reason)):
            raise _FailedError("the reply was cut")
        if result.ended_at and not result.token_times:  # Its only token came with the finish reason, and has no text.
            result.token_times.append(result.ended_at)

    def _take(self, event: ReplyEvent, now: float, result: RequestResult) -> None:
        if event.error:
            raise _FailedError(f"error event: {one_line(event.error, self._key)}")
        if event.finish_reason in ("abort", "error"):
            raise _FailedError(f"the server ended it with the reason {event.finish_reason}")
        if event.text or (event.text is not None and not result.finish_reason):  # Usage may come in an empty choice.
            if self._protocol.is_cumulative:
                result.pieces.clear()
            result.pieces.append(event.text)
            result.token_times.append(now)
            result.ended_at = now
        if event.finish_reason:
            result.finish_reason, result.ended_at = one_line(event.finish_reason, self._key), now
        if event.usage:
            result.usage = event.usage


@asynccontextmanager
async def connect(target: Target, options: RequestOptions) -> AsyncIterator[Sender]:
    """Opens a session with no proxy, cookies or compression, and no connection limit, which would be a hidden queue."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        headers=headers | ({"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Sender(session, target, options)


async def _whole(response: aiohttp.ClientResponse) -> bytes:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > _MAX_REPLY_BYTES:
            raise _FailedError("the reply is over 64 MiB")
    return bytes(content)


def _merged(body: Json, extra: Json) -> Json:
    """Merges `extra` into `body`, recursively. A null in `extra` removes that field."""
    for name, value in extra.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, dict) and isinstance(body.get(name), dict):
            _merged(body[name], value)
        else:
            body[name] = value
    return body
