"""The recent log of the fleet's actor, which `spillover serve` polls and prints.

Ray forwards an actor's stderr too, but late, and it folds similar lines together. A command that is about to return
would miss the banner.
"""

import asyncio
import itertools
import logging
from collections import deque

_MAX_LINES = 1000


class LogFeed(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.is_followed = True  # When no command follows the feed, lines also go to Ray's log file for this actor.
        self.changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._lines: deque[tuple[int, str]] = deque(maxlen=_MAX_LINES)
        self._numbers = itertools.count(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.append(self.format(record))

    def append(self, text: str) -> None:
        """May be called from any thread."""
        if not self.is_followed:
            print(text, flush=True)
        self._lines.append((next(self._numbers), text))
        self._loop.call_soon_threadsafe(self.wake)

    def after(self, number: int) -> list[tuple[int, str]]:
        return [line for line in self._lines.copy() if line[0] > number]

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
