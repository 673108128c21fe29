"""How the server's tasks end: a request to shut down, and a race in which the first task to end stops the others."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Shutdown:
    """Graceful, as on SIGTERM, or forced, as on Ctrl-C. Use it only on its event loop."""

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self.forced = asyncio.Event()

    def request(self) -> None:
        self.requested.set()

    def force(self) -> None:
        self.requested.set()
        self.forced.set()


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """For work that may download. The process would wait for an executor's thread at exit, and so would Ctrl-C."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="read-model", daemon=True).start()
    return await asyncio.wrap_future(done)


async def first_of(*waits: Awaitable[T]) -> T:
    """Waits for one to end, then cancels the others and waits for them. Returns or raises what that one did."""
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    results = [task.result() for task in tasks if task in done]  # If several ended together, an error wins.
    return results[0]
