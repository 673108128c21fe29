"""Launches replicas as child processes of the router. When run as a module, this file is a replica's rank 0."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading

from msgspec import msgpack
from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.machine import Machine
from spillover.cluster.launch.signals import on_sigterm
from spillover.cluster.transport import wire
from spillover.cluster.transport.replica_server import ReplicaServer
from spillover.hicache.config import StoreConfig
from spillover.process import children, heap, logs
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.rendezvous import spawn_rank
from spillover.workers.sizing import check_memory, memory_limit_bytes

_POLL_S = 0.1
_Arguments = tuple[wire.Address, ReplicaConfig, str, int, float]  # from the launcher to rank 0

logger = logging.getLogger("spillover")


class ProcessLauncher:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.key = wire.Key.generate()
        self.machine = Machine()

    async def check(self, count: int) -> None:
        check_memory(replace(self.config.replica, replicas_on_machine=count), {}, memory_limit_bytes())

    async def place(self, replica_id: int, count: int) -> "_ProcessPlacement":
        return _ProcessPlacement(self, replica_id, count)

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
        arguments: _Arguments = self.address, config, rendezvous, gpu, self._launcher.config.timeouts.drain_s
        # Keys and store passwords must not show in a process listing, so they are passed in a memfd.
        with self._listener, open(os.memfd_create("replica"), "wb", buffering=0) as spec_file:
            spec_file.write(msgpack.encode(arguments))
            spec_file.seek(0)
            fds = [self._listener.fileno(), spec_file.fileno()]
            self._ranks.append(children.spawn_module(__name__, *map(str, fds), pass_fds=fds))
        for rank in range(1, config.tp_size):
            self._ranks.append(spawn_rank(config, rank, rendezvous, gpu + rank))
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


def serve_rank_0(server: ReplicaServer, config: ReplicaConfig, rendezvous: str, gpu: int, drain_s: float) -> None:
    """Loads the replica, then blocks the main thread until the fleet kills the process."""
    heap.collect_only_on_growth()
    server.load(config, rendezvous, gpu)
    gc.freeze()  # Objects made by imports are never freed, so collections can skip them.
    on_sigterm(lambda: server.drain(drain_s))  # Before this, SIGTERM kills the rank, which has no pages to save.
    threading.Event().wait()


def _run_rank_0(listener_fd: int, spec_fd: int) -> None:
    with open(spec_fd, "rb") as spec_file:
        address, config, rendezvous, gpu, drain_s = msgpack.decode(spec_file.read(), type=_Arguments)
    serve_rank_0(ReplicaServer(socket.socket(fileno=listener_fd), address), config, rendezvous, gpu, drain_s)


if __name__ == "__main__":
    logs.configure_child()
    _run_rank_0(*map(int, sys.argv[1:]))
