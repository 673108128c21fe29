"""Threads for work that would stall the event loop. Small jobs never wait behind large ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


class SizedExecutor:
    def __init__(self, name: str, *, inline: int, small: int) -> None:
        """Jobs up to the size `inline` run on the event loop, so they must take only a few milliseconds.

        Jobs larger than `small` run one at a time, which bounds both their memory and their share of the GIL.
        """
        self.pending_size = 0  # of the jobs that are on a thread, or waiting for one
        self._inline, self._small = inline, small
        self._small_jobs = ThreadPoolExecutor(2, name)
        self._large_jobs = ThreadPoolExecutor(1, f"{name}-large")

    async def run(self, work: Callable[[], _T], size: int) -> _T:
        if size <= self._inline:
            return work()
        threads = self._small_jobs if size <= self._small else self._large_jobs
        self.pending_size += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self.pending_size -= size

    def close(self) -> None:
        for threads in self._small_jobs, self._large_jobs:
            threads.shutdown(wait=False, cancel_futures=True)
