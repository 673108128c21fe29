"""What a router knows of the fleet, and may ask of it. On Ray the fleet is another actor."""

from typing import Protocol

from msgspec import Struct

from spillover.cluster.link import State
from spillover.cluster.wire import Address
from spillover.hicache.config import StoreConfig
from spillover.workers.messages import ReplicaInfo


class Member(Struct, frozen=True, kw_only=True):
    id: int  # a replacement keeps it
    state: State = "starting"
    address: Address | None = None  # once it has a machine
    num_failures: int = 0
    error: str | None = None  # why the last one with this id failed


class Roster(Struct, frozen=True, kw_only=True):
    version: int
    count: int  # of replicas wanted; more are listed while some drain
    members: list[Member]
    info: ReplicaInfo | None  # the limits that any replica can meet; None until all have first started
    store: StoreConfig | None


class Control(Protocol):
    """Each call raises SpilloverError if it is refused, or if the fleet cannot be reached."""

    async def roster(self, after: int) -> Roster:
        """Waits for a version other than this one."""

    async def scale(self, count: int) -> None: ...

    async def drain(self, replica_id: int) -> None:
        """The replica writes its pages out and hands its streams over, and a new one takes its place."""

    async def set_store(self, store: StoreConfig | None) -> None:
        """Attaches a store in place of the present one, or detaches with None."""

    async def clear_store(self) -> None: ...

    async def shut_down(self) -> None:
        """Begins what SIGTERM would."""
