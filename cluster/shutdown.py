"""A request to stop the server: graceful, as on SIGTERM, or forced, as on Ctrl-C."""

import asyncio


class Shutdown:
    """Not thread-safe: use it only on its event loop."""

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self.forced = asyncio.Event()

    def request(self) -> None:
        self.requested.set()

    def force(self) -> None:
        self.requested.set()
        self.forced.set()
