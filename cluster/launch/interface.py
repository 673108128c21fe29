"""What a router needs from whatever started its replicas."""

from typing import Protocol

from msgspec import Struct

from spillover.cluster.wire import Address
from spillover.hicache.config import StoreConfig

CLOSE_TIMEOUT_S = 6.5  # a replica takes up to 5 s to let its writes land


class OpenStore(Struct, frozen=True):
    """A store whose services are running on every machine that has a replica."""

    handle: str
    config: StoreConfig  # as the user gave it
    by_replica: list[StoreConfig]  # as each replica reaches it


class Launcher(Protocol):
    addresses: list[Address]  # by replica id; the replicas may still be loading
    store: OpenStore | None  # the one that they started with

    async def exited(self, replica_id: int) -> tuple[int, str]:
        """Waits for any of the replica's ranks to end. Returns which, and how: "was killed by SIGKILL"."""

    async def stop(self, replica_id: int) -> None:
        """Ends whatever is left of a replica."""

    async def open_store(self, config: StoreConfig) -> OpenStore:
        """Starts a store's services beside any that are running. If it raises, it has started none."""

    async def close_store(self, store: OpenStore) -> None: ...
