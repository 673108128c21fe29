"""One request's answer, as an API reads it. The router fills it, from whichever replica has the request."""

import asyncio
import time
from collections.abc import AsyncIterator

from spillover.cluster.generation import Delta, Generation
from spillover.errors import SpilloverError
from spillover.workers.phases import Phases


class Stream:
    """For one reader."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.replica_id: int | None = None  # that gave the first token
        self.is_repeat = False  # a further sample of a prompt that another stream is charged for
        self.is_cut_short = False  # aborted by name, so its client still gets a reply, with its usage
        self.admitted_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.phases: Phases | None = None  # in the replica that gave the first token
        self.num_migrations = 0
        self.unread: list[Delta] = []
        self._error: SpilloverError | None = None
        self._changed = asyncio.Event()

    async def begun(self) -> None:
        """Waits for the first token, so that an API can still answer a failure before it with an error status."""
        await self._changed.wait()
        if self._error and not self.unread:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived since last time, up to a delta with a finish reason, or raises."""
        while True:
            await self._changed.wait()
            if self.unread:
                deltas, self.unread = self.unread, []
                if self._error is None:
                    self._changed.clear()
                yield deltas
                if deltas[-1].finish_reason:
                    return
            elif self._error:
                raise self._error

    def put(self, delta: Delta) -> None:
        self.unread.append(delta)
        self._changed.set()

    def fail(self, error: SpilloverError) -> None:
        self._error = error
        self._changed.set()
