"""Where a request's time goes in a replica, up to its first token. Pure.

A request is in one phase at a time. While a load overlaps its first step, the time counts as load. Any time that is not
fetch, load or prefill is queueing.
"""

from typing import Literal

from msgspec import Struct

from spillover.clock import Clock

Phase = Literal["queue", "fetch", "load", "prefill"]


class Phases(Struct, frozen=True, array_like=True):
    fetch_s: float  # admitted, and waiting for the store
    load_s: float  # waiting for pages from the host pool
    prefill_s: float


class Stopwatch:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._phase: Phase = "queue"
        self._since = clock.now
        self._seconds = {"queue": 0.0, "fetch": 0.0, "load": 0.0, "prefill": 0.0}

    def enter(self, phase: Phase) -> None:
        self._seconds[self._phase] += self._clock.now - self._since
        self._phase, self._since = phase, self._clock.now

    def read(self) -> Phases:
        self.enter(self._phase)
        return Phases(self._seconds["fetch"], self._seconds["load"], self._seconds["prefill"])
