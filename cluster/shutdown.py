"""Asking a server to stop: gently, as SIGTERM does, or at once, as Ctrl-C does."""

import asyncio


class Shutdown:
    """For use on its event loop."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.hurried = asyncio.Event()

    def gently(self) -> None:
        self.asked.set()

    def now(self) -> None:
        self.asked.set()
        self.hurried.set()
