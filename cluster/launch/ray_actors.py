"""The Ray actors, and the launcher through which a router reaches them. No token passes through any of these."""

import asyncio
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from spillover.cluster import wire
from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.interface import OpenStore
from spillover.cluster.listener import listen
from spillover.cluster.replica_server import ReplicaServer, ReplicaSpec
from spillover.errors import ReplicaError, SpilloverError
from spillover.hicache.config import StoreConfig
from spillover.workers.config import ReplicaConfig

Actor = Any  # a handle, whose methods Ray makes up at run time


class FirstRank:
    """Needs two threads: `run` occupies one for as long as the actor lives."""

    def bind(self, key: wire.Key, spans_machines: bool) -> wire.Address:
        listener, address = wire.reserve(ray.util.get_node_ip_address() if spans_machines else "127.0.0.1", key)
        self._server = ReplicaServer(listener, address)
        return address

    def run(self, config: ReplicaConfig, rendezvous: str) -> None:
        self._server.load(ReplicaSpec(config=config, rendezvous=rendezvous, gpu=_own_gpu()))
        threading.Event().wait()

    def close(self) -> None:
        self._server.close()


class OtherRank:
    def run(self, config: ReplicaConfig, rank: int, rendezvous: str) -> None:
        from spillover.workers.rank import run_rank  # Imports torch, which the router must be spared.

        run_rank(config, rank, rendezvous, _own_gpu())


@dataclass
class RayReplica:
    machine: int  # an index into the launcher's machines
    ranks: list[Actor] = field(default_factory=list)
    runs: list["ray.ObjectRef[None]"] = field(default_factory=list)  # each is ready once its rank has ended


@dataclass
class RayLauncher:
    """Holds only handles, so the driver that owns the actors can give a router a copy."""

    machines: list[Actor] = field(default_factory=list)
    replicas: list[RayReplica] = field(default_factory=list)
    addresses: list[wire.Address] = field(default_factory=list)
    store: OpenStore | None = None

    async def exited(self, replica_id: int) -> tuple[int, str]:
        async def end_of(rank: int, run: "ray.ObjectRef[None]") -> tuple[int, str]:
            try:
                await run
            except RayTaskError as error:
                return rank, f"failed: {error.cause}"
            except RayError:
                return rank, "lost its Ray actor, whose process or node has died"
            return rank, "exited"

        ends = [asyncio.create_task(end_of(rank, run)) for rank, run in enumerate(self.replicas[replica_id].runs)]
        return await next(asyncio.as_completed(ends))

    async def stop(self, replica_id: int) -> None:
        for rank in self.replicas[replica_id].ranks:
            ray.kill(rank)

    async def open_store(self, config: StoreConfig) -> OpenStore:
        handle = secrets.token_hex(8)
        try:
            with plain_errors("a machine's store actor"):
                opened = await asyncio.gather(*(each.open_store.remote(handle, config) for each in self.machines))
        except SpilloverError:
            await self._close_store(handle)
            raise
        return OpenStore(handle, config, [opened[replica.machine] for replica in self.replicas])

    async def close_store(self, store: OpenStore) -> None:
        await self._close_store(store.handle)

    async def _close_store(self, handle: str) -> None:
        for closed in [machine.close_store.remote(handle) for machine in self.machines]:
            with suppress(RayError):  # A machine that is gone has no services left.
                await closed


class RouterActor:
    def __init__(self) -> None:
        self._lines: asyncio.Queue[str | None] = asyncio.Queue()
        self._stop = asyncio.Event()

    async def run(self, config: ServerConfig, launcher: RayLauncher) -> None:
        try:
            from spillover.cluster.frontend import run_frontend  # No other actor needs FastAPI.

            with listen(config.host, config.port) as listener:
                await run_frontend(config, launcher, listener, self._lines.put_nowait, self._stop)
        finally:
            self._lines.put_nowait(None)

    async def next_line(self) -> str | None:
        """What the router has to say to the user. None once it has stopped."""
        return await self._lines.get()

    async def stop(self) -> None:
        self._stop.set()


@contextmanager
def plain_errors(actor_name: str) -> Iterator[None]:
    """Takes an error that is meant for the user out of Ray's wrapping."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, SpilloverError):
            raise error.cause from None
        raise
    except RayError as error:
        raise ReplicaError(f"Ray lost {actor_name}: {str(error).strip().splitlines()[0]}") from None


def _own_gpu() -> int:
    """The CUDA index of the GPU that Ray gave this actor, among all those that its node lets it see."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not assigned:
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(assigned[0]) if visible else int(assigned[0])
