"""Sends one request and times its reply. Any failure is returned in the `RequestResult`, never raised."""

import asyncio
from array import array
from dataclasses import dataclass, field
from time import perf_counter

import aiohttp
from msgspec import DecodeError, json

from spillover.bench.serving.protocols import BenchPrompt, ReplyEvent, ReportedUsage
from spillover.bench.serving.target import Target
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


class _FailedError(Exception):
    pass


class Sender:
    """Has no proxy, cookies or compression, and no limit on connections, which would be a hidden queue."""

    def __init__(self, target: Target) -> None:
        self._target, self._protocol, self._one_line = target, target.backend.protocol, target.client.one_line
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"} | target.client.headers,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, prompt: BenchPrompt) -> RequestResult:
        target = self._target
        body = self._protocol.body(prompt, target.model, target.stream, target.ignore_eos)
        data = json.encode(_merged(body, target.extra_body))
        result = RequestResult(perf_counter())
        try:
            async with (
                asyncio.timeout(target.timeout_s),
                self._session.post(target.url, data=data, allow_redirects=False) as response,
            ):
                await self._receive(response, result)
        except _FailedError as error:
            result.error = str(error)
        except (DecodeError, UnicodeError, RecursionError) as error:
            result.error = f"the reply is not this backend's: {self._one_line(error)}"
        except aiohttp.ClientPayloadError:
            result.error = "the reply was cut"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            is_late = isinstance(error, TimeoutError) and error.errno is None
            cause = self._one_line(error) or type(error).__name__
            result.error = f"not finished within {target.timeout_s:g} s" if is_late else cause
        if result.error:
            result.ended_at = perf_counter()
        return result

    async def _receive(self, response: aiohttp.ClientResponse, result: RequestResult) -> None:
        if response.status != 200:
            raise _FailedError(self._target.client.refusal(response.status, await _whole(response)))
        if self._target.stream and response.content_type != "application/json":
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
                    raise _FailedError(f"error event: {self._one_line(value.decode(errors='replace'))}")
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
            raise _FailedError(f"error event: {self._one_line(event.error)}")
        if event.finish_reason in ("abort", "error"):
            raise _FailedError(f"the server ended it with the reason {event.finish_reason}")
        if event.text or (event.text is not None and not result.finish_reason):  # Usage may come in an empty choice.
            if self._protocol.is_cumulative:
                result.pieces.clear()
            result.pieces.append(event.text)
            result.token_times.append(now)
            result.ended_at = now
        if event.finish_reason:
            result.finish_reason, result.ended_at = self._one_line(event.finish_reason), now
        if event.usage:
            result.usage = event.usage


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
