"""The streams of one call, whatever its protocol: admitted together, read together, and ended together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any, Self

from spillover.cluster.generation import Delta, Generation
from spillover.cluster.router import Router
from spillover.cluster.stream import Stream
from spillover.errors import RequestError, SpilloverError

Arrival = tuple[int, list[Delta]]  # a generation's place in the call, and its new deltas
Departure = Callable[[], Coroutine[Any, Any, object]]  # returns once the client has gone

_watchers: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


class Answer:
    """For one reader. When any stream fails, the reader gets its error and the others are cancelled."""

    def __init__(self, router: Router, generations: Sequence[Generation], left: Departure | None) -> None:
        self.streams = router.submit(generations)
        self.on_end = ExitStack()  # closed once the client has gone, or the answer has failed
        self._router = router
        # Bounded, so that what a slow client has not read stays in its streams, where the router limits it.
        self._merged: asyncio.Queue[Arrival | SpilloverError] = asyncio.Queue(len(self.streams))
        self._heard = asyncio.Event()
        self._failure: SpilloverError | None = None
        self._pumps: list[asyncio.Task[None]] = []
        if len(self.streams) > 1:
            self._pumps = [asyncio.create_task(self._pump(*entry)) for entry in enumerate(self.streams)]
        if left is not None:
            watcher = asyncio.create_task(self._cancel_after(left))
            _watchers.add(watcher)
            watcher.add_done_callback(_watchers.discard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel("the client disconnected")

    @property
    def replicas(self) -> str:
        """The ids of those that have given a first token, joined by commas."""
        return ",".join(map(str, sorted({each.replica_id for each in self.streams if each.replica_id is not None})))

    async def begun(self) -> None:
        """Waits for the first token of any stream, so that a failure before it can still have its own status."""
        if not self._pumps:
            return await self.streams[0].begun()
        await self._heard.wait()
        if self._failure:
            raise self._failure
        return None

    async def __aiter__(self) -> AsyncIterator[list[Arrival]]:
        """Yields all that has arrived since last time, until every stream has given a finish reason."""
        if not self._pumps:
            async for deltas in self.streams[0]:
                yield [(0, deltas)]
            return
        num_unfinished = len(self.streams)
        while num_unfinished:
            if self._failure and self._merged.empty():
                raise self._failure
            waiting = [await self._merged.get(), *(self._merged.get_nowait() for _ in range(self._merged.qsize()))]
            if arrivals := [each for each in waiting if not isinstance(each, SpilloverError)]:
                num_unfinished -= sum(deltas[-1].finish_reason is not None for _, deltas in arrivals)
                yield arrivals

    async def whole(self) -> list[list[Delta]]:
        """Every delta of each generation."""
        gathered: list[list[Delta]] = [[] for _ in self.streams]
        async for arrivals in self:
            for index, deltas in arrivals:
                gathered[index] += deltas
        return gathered

    def cancel(self, reason: str) -> None:
        """A reader that is still waiting gets a RequestError with the reason. Does nothing to what has ended."""
        self.on_end.close()
        for stream in self.streams:
            self._router.cancel(stream, reason)
        if any(not pump.done() for pump in self._pumps):
            self._fail(RequestError(reason))

    async def _pump(self, index: int, stream: Stream) -> None:
        try:
            async for deltas in stream:
                await self._merged.put((index, deltas))
                self._heard.set()
        except SpilloverError as error:
            self._fail(error)
            self.cancel("another part of the request failed")

    def _fail(self, error: SpilloverError) -> None:
        self._failure = self._failure or error
        self._heard.set()
        if self._merged.empty():
            self._merged.put_nowait(error)  # wakes the reader
        for pump in self._pumps:
            pump.cancel()

    async def _cancel_after(self, left: Departure) -> None:
        await left()
        self.cancel("the client disconnected")


def num_prompt_entries(arrivals: Sequence[Arrival]) -> int:
    """How many log-probabilities of prompts they bring. A prompt's all come at once, and may take seconds to word."""
    scores = (deltas[0].prompt_logprobs or () for _, deltas in arrivals)
    return sum(len(each) * (1 + len(each[-1].top)) for each in scores if each and each[-1])
