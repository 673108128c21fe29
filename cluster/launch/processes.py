"""Launches replicas as child processes of the router."""

import asyncio
import logging
import os
import secrets
import signal
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.machine import Machine
from spillover.cluster.launch.rank_0 import Assignment
from spillover.cluster.launch.standby import Standby
from spillover.cluster.tasks import in_daemon_thread
from spillover.cluster.transport import wire
from spillover.hicache.config import StoreConfig
from spillover.hicache.memory.machine import host_memory
from spillover.process import children
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.rendezvous import spawn_rank
from spillover.workers.loading.checkpoint import with_folders
from spillover.workers.sizing import check_memory

_POLL_S = 0.1

logger = logging.getLogger("spillover")


class ProcessLauncher:
    def __init__(self, config: ServerConfig, standby: Standby | None = None) -> None:
        self.config = config
        self._standby = standby
        self.key = wire.Key.generate()
        self.machine = Machine()
        self.router_is_imported = asyncio.Event()

    async def check(self, count: int) -> None:
        check_memory(replace(self.config.replica, replicas_on_machine=count), {}, host_memory().limit_bytes)

    async def place(self, replica_id: int, count: int) -> "_ProcessPlacement":
        return _ProcessPlacement(self, replica_id, count)

    def take_standby(self) -> Standby:
        standby, self._standby = self._standby or Standby(), None
        return standby

    async def locate(self, config: ReplicaConfig) -> ReplicaConfig:
        """Asks the hub while a new rank 0 imports torch, so that the rank need neither import its client nor wait."""
        await self.router_is_imported.wait()  # Two threads that import the same packages at once can deadlock.
        return await in_daemon_thread(partial(with_folders, config))

    async def close_store(self, handle: str) -> None:
        await asyncio.to_thread(self.machine.close_store, handle)


class _ProcessPlacement:
    def __init__(self, launcher: ProcessLauncher, replica_id: int, count: int) -> None:
        self._listener, self.address = wire.reserve("127.0.0.1", launcher.key)
        self._launcher = launcher
        self._id = replica_id
        self._count = count
        self._ranks: list[children.Child] = []

    async def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        return await asyncio.to_thread(self._launcher.machine.open_store, handle, config)

    async def start(self, config: ReplicaConfig) -> None:
        config = replace(config, replicas_on_machine=self._count)
        rendezvous, gpu = secrets.token_hex(16), self._id * config.tp_size
        standby, server = self._launcher.take_standby(), self._launcher.config
        self._ranks.append(standby.process)
        for rank in range(1, config.tp_size):
            self._ranks.append(spawn_rank(config, rank, rendezvous, gpu + rank))
        located = await self._launcher.locate(config)
        assignment = Assignment(self.address, located, rendezvous, gpu, server.timeouts.drain_s, server.log_level)
        # Keys and store passwords must not show in a process listing, so they are passed in a memfd.
        with self._listener, open(os.memfd_create("replica"), "wb", buffering=0) as file:
            file.write(msgpack.encode(assignment))
            file.seek(0)
            standby.assign([self._listener.fileno(), file.fileno()])
        logger.debug("replica %d runs as processes %s", self._id, [child.pid for child in self._ranks])

    async def exited(self) -> tuple[int, str]:
        while True:
            for rank, child in enumerate(self._ranks):
                if (status := child.poll()) is not None:
                    return rank, _describe_exit(status)
            await asyncio.sleep(_POLL_S)

    async def stop(self) -> None:
        self._listener.close()
        for child in self._ranks:
            child.kill()
        for child in self._ranks:  # Its GPU memory must be free before a replacement starts.
            await asyncio.to_thread(child.wait)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
