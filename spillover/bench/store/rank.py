"""Calls a store as a rank does, through a host pool and the real sidecar, but with no model."""

import mmap
import os
import queue
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from spillover.errors import SpilloverError
from spillover.hicache.memory.layout import HostLayout
from spillover.hicache.sidecar.supervisor import Supervisor
from spillover.hicache.transfers import Done, Remove, StoreCall
from spillover.terminal import printable

_FILL_BYTES = 16 << 20


class StoreFailure(SpilloverError):
    """A store call failed, or handled fewer pages than it was given."""

    def __init__(self, call: StoreCall | Remove, done: Done) -> None:
        cause = printable(done.detail) if done.failure else "a page that was just put is gone"
        super().__init__(f"{type(call).__name__.lower()} failed: {cause}")
        self.failure = done.failure


class CallTimes(NamedTuple):
    elapsed_s: float
    calls_s: list[float]


@contextmanager
def random_pool(size_bytes: int) -> Iterator[tuple[int, memoryview]]:
    """Yields a host pool's memfd and memory. It is full of random bytes, which no store can compress or deduplicate."""
    with os.fdopen(os.memfd_create("spillover-bench-pool"), "r+b") as file:
        for start in range(0, size_bytes, _FILL_BYTES):
            file.write(os.urandom(min(_FILL_BYTES, size_bytes - start)))
        file.flush()
        yield file.fileno(), memoryview(mmap.mmap(file.fileno(), size_bytes))


class StoreClient:
    def __init__(self, layout: HostLayout, pool_fd: int) -> None:
        self._ids = count(1)
        self._answers: queue.SimpleQueue[tuple[Done, float]] = queue.SimpleQueue()
        self._supervisor = Supervisor(layout, pool_fd, lambda done: self._answers.put((done, time.perf_counter())))

    def run(self, calls: Iterable[StoreCall | Remove], max_in_flight: int = 1) -> CallTimes:
        """Keeps that many calls in flight. A failure is raised once all have been answered."""
        waiting = iter(calls)
        under_way: dict[int, tuple[StoreCall | Remove, float]] = {}
        failure = None
        calls_s = []
        started_at = ended_at = time.perf_counter()
        while True:
            while failure is None and len(under_way) < max_in_flight and (call := next(waiting, None)) is not None:
                call.id = next(self._ids)
                under_way[call.id] = call, time.perf_counter()
                self._supervisor.submit(call)
            if not under_way:
                break
            done, ended_at = self._answers.get()
            answered, sent_at = under_way.pop(done.id)
            calls_s.append(ended_at - sent_at)
            if done.failure or done.num_pages < len(getattr(answered, "names", ())):
                failure = failure or StoreFailure(answered, done)
        if failure:
            raise failure
        return CallTimes(ended_at - started_at, calls_s)

    def close(self) -> None:
        self._supervisor.close()
