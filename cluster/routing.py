"""Which replica gets a request. A pure state machine: no I/O, threads or clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from spillover.cluster.config import RouterPolicy


@dataclass(slots=True)
class Load:
    """What a router has sent a replica and not seen finish. Booked on sending, so that a burst spreads out."""

    requests: int = 0
    queued_requests: int = 0  # those that have no token yet
    queued_tokens: int = 0  # in their prompts

    def sent(self, prompt_tokens: int) -> None:
        self.requests += 1
        self.queued_requests += 1
        self.queued_tokens += prompt_tokens

    def dequeued(self, prompt_tokens: int) -> None:
        self.queued_requests -= 1
        self.queued_tokens -= prompt_tokens

    def finished(self) -> None:
        self.requests -= 1


class Policy(Protocol):
    def choose(self, loads: Mapping[int, Load]) -> int:
        """Picks among the replicas that can take a request, by id. There is at least one."""


class LeastLoaded:
    """Ties go to the lowest id, so that an idle cluster keeps answering from one warm cache."""

    def choose(self, loads: Mapping[int, Load]) -> int:
        return min(loads, key=lambda replica: (loads[replica].requests, loads[replica].queued_tokens, replica))


class RoundRobin:
    def __init__(self) -> None:
        self._last = -1

    def choose(self, loads: Mapping[int, Load]) -> int:
        self._last = min((replica for replica in loads if replica > self._last), default=min(loads))
        return self._last


def make_policy(name: RouterPolicy) -> Policy:
    return RoundRobin() if name == "round_robin" else LeastLoaded()
