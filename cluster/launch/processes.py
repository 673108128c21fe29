"""Replicas as child processes of the router. Run as a module, this file is a replica's rank 0."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec import msgpack
from msgspec.structs import replace

from spillover import children
from spillover.cluster import wire
from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.interface import CLOSE_TIMEOUT_S, OpenStore
from spillover.cluster.launch.machine import Machine
from spillover.cluster.launch.signals import ignore_signals
from spillover.cluster.replica_server import ReplicaServer, ReplicaSpec
from spillover.hicache.config import StoreConfig
from spillover.workers.config import ReplicaConfig
from spillover.workers.rendezvous import spawn_rank
from spillover.workers.sizing import check_memory, memory_limit_bytes

_POLL_S = 0.2


class ProcessLauncher:
    def __init__(self, config: ServerConfig) -> None:
        self.addresses: list[wire.Address] = []
        self.store: OpenStore | None = None
        self._config = config
        self._key = wire.Key.generate()
        self._machine = Machine()
        self._ranks: list[list[children.Child]] = []  # by replica

    def start(self) -> None:
        """Returns as soon as the processes exist, so that they load while the router does."""
        config = replace(self._config.replica, replicas_on_machine=self._config.dp_size)
        check_memory(config, {}, memory_limit_bytes())
        if config.cache.store:
            self.store = self._open_store(config.cache.store)
        for replica_id in range(self._config.dp_size):
            cache = replace(config.cache, store=self.store.by_replica[replica_id] if self.store else None)
            self._spawn(replace(config, cache=cache))

    def close(self) -> None:
        ignore_signals()
        _stop(self._ranks)
        self._machine.close()

    async def exited(self, replica_id: int) -> tuple[int, str]:
        while True:
            for rank, child in enumerate(self._ranks[replica_id]):
                if (status := child.poll()) is not None:
                    return rank, _describe_exit(status)
            await asyncio.sleep(_POLL_S)

    async def stop(self, replica_id: int) -> None:
        await asyncio.to_thread(_stop, [self._ranks[replica_id]])

    async def open_store(self, config: StoreConfig) -> OpenStore:
        return await asyncio.to_thread(self._open_store, config)

    async def close_store(self, store: OpenStore) -> None:
        await asyncio.to_thread(self._machine.close_store, store.handle)

    def _open_store(self, config: StoreConfig) -> OpenStore:
        handle = secrets.token_hex(8)
        return OpenStore(handle, config, [self._machine.open_store(handle, config)] * self._config.dp_size)

    def _spawn(self, config: ReplicaConfig) -> None:
        spec = ReplicaSpec(config=config, rendezvous=secrets.token_hex(16), gpu=len(self._ranks) * config.tp_size)
        listener, address = wire.reserve("127.0.0.1", self._key)
        # Keys and store passwords must not show in a process listing, so they travel in a file without a name.
        with listener, open(os.memfd_create("replica"), "wb", buffering=0) as orders:
            orders.write(msgpack.encode((spec, address)))
            orders.seek(0)
            fds = [listener.fileno(), orders.fileno()]
            ranks = [children.spawn_module(__name__, *map(str, fds), pass_fds=fds)]
        self._ranks.append(ranks)
        self.addresses.append(address)
        ranks.extend(spawn_rank(config, rank, spec.rendezvous, spec.gpu + rank) for rank in range(1, config.tp_size))


@contextmanager
def launch(config: ServerConfig) -> Iterator[ProcessLauncher]:
    with closing(ProcessLauncher(config)) as launcher:
        launcher.start()
        yield launcher


def _stop(replicas: list[list[children.Child]]) -> None:
    """Rank 0 goes first: it needs the others to finish its writes."""
    children.stop([ranks[0] for ranks in replicas], CLOSE_TIMEOUT_S)
    children.stop([child for ranks in replicas for child in ranks[1:]], grace_s=0.5)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"


def _run_rank_0(listener_fd: int, orders_fd: int) -> None:
    with open(orders_fd, "rb") as orders:
        spec, address = msgpack.decode(orders.read(), type=tuple[ReplicaSpec, wire.Address])
    server = ReplicaServer(socket.socket(fileno=listener_fd), address)
    server.load(spec)
    # Until here SIGTERM ends the process on the spot; from here there may be pages to save. Any thread may be the one
    # to catch it, so this one waits on the wakeup pipe rather than for the signal itself.
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.read(signalled, 1)
    server.close()
    os._exit(0)  # Tearing torch down takes a second, and nothing is left to save.


if __name__ == "__main__":
    _run_rank_0(*map(int, sys.argv[1:]))
