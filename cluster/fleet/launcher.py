"""What a fleet needs from whatever runs its replicas."""

from typing import Protocol

from spillover.cluster.transport.wire import Address
from spillover.hicache.config import StoreConfig
from spillover.workers.config import ReplicaConfig


class Placement(Protocol):
    """Room for one life of a replica, on one machine. Calls raise SpilloverError if the machine is lost."""

    address: Address

    async def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        """Starts the store's services on this machine, unless they run. Returns how a replica here reaches it."""

    async def start(self, config: ReplicaConfig) -> None:
        """Starts the ranks, and returns while they load."""

    async def exited(self) -> tuple[int, str]:
        """Waits for any rank to end. Returns which, and how: "was killed by SIGKILL"."""

    async def stop(self) -> None:
        """Kills whatever is left, and gives the room back."""


class Launcher(Protocol):
    async def check(self, count: int) -> None:
        """Raises ConfigError if there can never be room for this many replicas."""

    async def place(self, replica_id: int, count: int) -> Placement:
        """Waits for room for one of `count` replicas. If it raises or is cancelled, it holds none."""

    async def close_store(self, handle: str) -> None:
        """Stops a store's services on every machine."""


def most_to_stop_s(drain_s: float) -> float:
    """How long a deployment may take to stop: routers drain, then replicas do, and then the stores' services end."""
    return 2 * drain_s + 60
