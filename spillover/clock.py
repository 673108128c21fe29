"""Time, for code that may not read a clock."""

import math


class Clock:
    """The driver sets the time and runs the pure code. It must run that code again no later than `alarm`."""

    def __init__(self) -> None:
        self.now = 0.0
        self.alarm = math.inf

    def set(self, now: float) -> None:
        self.now = now
        self.alarm = math.inf

    def reached(self, moment: float) -> bool:
        """Whether the moment has come. If not, sets the alarm for it."""
        if self.now >= moment:
            return True
        self.alarm = min(self.alarm, moment)
        return False
