"""The program of a replica's rank 0. It imports torch, and only then waits for what its `Standby` is assigned."""

import socket
import sys
import threading
from importlib import import_module

from msgspec import Struct, msgpack

from spillover.cluster.config import LogLevel
from spillover.cluster.launch.signals import on_sigterm
from spillover.cluster.transport import wire
from spillover.cluster.transport.replica_server import ReplicaServer
from spillover.process import heap, logs
from spillover.workers.config import ReplicaConfig


class Assignment(Struct, frozen=True):
    address: wire.Address
    config: ReplicaConfig
    rendezvous: str
    gpu: int
    drain_s: float
    log_level: LogLevel


def serve_rank_0(server: ReplicaServer, config: ReplicaConfig, rendezvous: str, gpu: int, drain_s: float) -> None:
    """Loads the replica, then blocks the main thread until the fleet kills the process."""
    heap.collect_only_on_growth()
    server.load(config, rendezvous, gpu)
    heap.settle()
    on_sigterm(lambda: server.drain(drain_s))  # Before this, SIGTERM kills the rank, which has no pages to save.
    threading.Event().wait()


def _main(control_fd: int) -> None:
    heap.pause_collection()
    import_module("spillover.workers.replica")
    heap.settle()
    with socket.socket(fileno=control_fd) as control:
        _, fds, _, _ = socket.recv_fds(control, 1, 2)
    if not fds:  # The command ended without needing a replica.
        return
    listener_fd, assignment_fd = fds
    with open(assignment_fd, "rb") as file:
        ours = msgpack.decode(file.read(), type=Assignment)
    logs.configure_child(ours.log_level)
    server = ReplicaServer(socket.socket(fileno=listener_fd), ours.address)
    serve_rank_0(server, ours.config, ours.rendezvous, ours.gpu, ours.drain_s)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
