"""What a router knows of the fleet, and may ask of it. On Ray the fleet is another actor."""

from typing import Protocol

from msgspec import Struct

from spillover.cluster.transport.link import State
from spillover.cluster.transport.wire import Address
from spillover.hicache.config import StoreConfig
from spillover.workers.messages import ReplicaInfo


class Member(Struct, frozen=True, kw_only=True):
    id: int  # a replacement keeps it
    state: State = "starting"
    address: Address | None = None  # once it has a machine
    num_failures: int = 0
    error: str | None = None  # why the last one with this id failed
    failed_at: float | None = None  # and when, in Unix time


class Roster(Struct, frozen=True, kw_only=True):
    version: int
    count: int  # of replicas wanted; more are listed while some drain
    members: list[Member]
    info: ReplicaInfo | None  # the limits that any replica can meet; None until all have first started
    store: StoreConfig | None


class Cleared(Struct, frozen=True):
    erased_pages: int  # a tenant's, from the pools of all replicas
    notes: list[str]  # what fell short of a deletion, or looks like a mistake


class Control(Protocol):
    """Each call raises SpilloverError if it is refused, or if the fleet cannot be reached."""

    async def roster(self, after: int) -> Roster:
        """Waits for a version other than this one."""

    async def scale(self, count: int) -> None: ...

    async def drain(self, replica_id: int) -> None:
        """The replica writes its pages out and hands its streams over, and a new one takes its place."""

    async def set_store(self, store: StoreConfig | None) -> None:
        """Attaches a store in place of the present one, or detaches with None."""

    async def clear_store(self, tenant: str | None, every_model: bool) -> Cleared:
        """As `ClearStore`, on every replica."""

    async def shut_down(self) -> None:
        """Begins what SIGTERM would."""

    def say(self, text: str) -> None:
        """Adds a line to the deployment's log. It neither waits nor raises."""
