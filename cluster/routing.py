"""Which replica gets a request. A pure state machine: no I/O, threads or clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from spillover.cluster.config import RouterPolicy
from spillover.hicache.journal import PageEvents
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import Generate, ReplicaInfo


@dataclass(slots=True)
class Load:
    """What a router has sent a replica and not seen finish. Booked on sending, so that a burst spreads out."""

    requests: int = 0
    queued_requests: int = 0  # those that have no token from it yet
    queued_tokens: int = 0  # in their prompts


@dataclass(eq=False, slots=True)
class Booking:
    """One request's share of a replica's load."""

    replica_id: int
    load: Load
    num_tokens: int
    predicted: CachedTokens = field(default_factory=CachedTokens)
    is_queued: bool = True


class Routing:
    def __init__(self, policy: RouterPolicy) -> None:
        self.loads: dict[int, Load] = {}  # of the replicas that have joined
        self._policy = policy
        self._last = -1

    @property
    def wants_pages(self) -> bool:
        """Whether replicas should be sent `WatchPages`."""
        return self._policy == "cache_aware"

    def join(self, replica_id: int, info: ReplicaInfo, node: str) -> None:
        self.loads[replica_id] = Load()

    def leave(self, replica_id: int) -> None:
        """Its bookings are still ended by `finish`."""
        del self.loads[replica_id]

    def apply(self, replica_id: int, events: PageEvents) -> bool:
        """False if some were missed. The replica's pages are then forgotten, and it must be sent `WatchPages`."""
        return True

    def book(self, command: Generate, candidates: Sequence[int], now: float) -> Booking:
        """Picks among the replicas that can take a request. There is at least one."""
        if self._policy == "round_robin":
            chosen = self._last = min((each for each in candidates if each > self._last), default=min(candidates))
        else:
            chosen = min(candidates, key=lambda each: (self.loads[each].requests, self.loads[each].queued_tokens, each))
        booking = Booking(chosen, self.loads[chosen], len(command.prompt) + len(command.output))
        booking.load.requests += 1
        booking.load.queued_requests += 1
        booking.load.queued_tokens += booking.num_tokens
        return booking

    def begin(self, booking: Booking) -> None:
        """The request has its first token from this replica."""
        booking.is_queued = False
        booking.load.queued_requests -= 1
        booking.load.queued_tokens -= booking.num_tokens

    def finish(self, booking: Booking) -> None:
        if booking.is_queued:
            self.begin(booking)
        booking.load.requests -= 1
