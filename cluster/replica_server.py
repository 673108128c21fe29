"""A replica behind a socket: what rank 0's process runs, whether a child process or a Ray actor.

One thread owns the socket, and answers from before the model is imported, so a router hears of progress and of a
failed start. The server outlasts its replica: it goes on giving the reason until its launcher ends it.
"""

import os
import socket
import threading
import traceback
from collections import deque
from typing import TYPE_CHECKING

import zmq
from msgspec import Struct

from spillover.cluster import wire
from spillover.errors import ConfigError, SpilloverError
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Outputs, Reply, Stopped

if TYPE_CHECKING:
    from spillover.workers.replica import Replica


class ReplicaSpec(Struct, frozen=True, kw_only=True):
    config: ReplicaConfig
    rendezvous: str
    gpu: int


class ReplicaServer:
    def __init__(self, listener: socket.socket, address: wire.Address) -> None:
        self._replica: Replica | None = None
        self._outbox: deque[tuple[bytes, bool]] = deque()  # frames, and whether each says how the replica stands
        self._wakeup = os.eventfd(0)
        self._routers: set[bytes] = set()
        self._standing = wire.encode(wire.Progress("starting"))
        context: zmq.Context[wire.Socket] = zmq.Context()
        self._gate = wire.Gate(context, address.key)
        self._socket = wire.bind(context, listener, address)
        threading.Thread(target=self._relay, name="relay", daemon=True).start()

    def load(self, spec: ReplicaSpec) -> None:
        """Returns once the replica is serving or has failed to start. Routers are told which."""
        try:
            from spillover.workers.replica import Replica  # Imports torch, which the router must be spared.

            self._replica = Replica(
                spec.config,
                self._tell,
                rendezvous=spec.rendezvous,
                gpu=spec.gpu,
                progress=lambda text: self._tell(wire.Progress(text)),
            )
        except SpilloverError as error:
            self._tell(Stopped(str(error), isinstance(error, ConfigError)))
        except Exception as error:
            traceback.print_exc()
            self._tell(Stopped(f"{type(error).__name__}: {error}"))
        else:
            self._tell(wire.Ready(self._replica.info))

    def close(self) -> None:
        """Lets pending writes land. A replica that is still loading has none, and ends with its process."""
        if self._replica is not None:
            self._replica.close()

    def _tell(self, message: wire.Up) -> None:
        # Encoded on the caller's thread, before the scheduler can change anything that the message refers to.
        self._outbox.append((wire.encode(message), not isinstance(message, Outputs | Reply)))
        os.eventfd_write(self._wakeup, 1)

    def _relay(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._gate.socket, self._wakeup):
            poller.register(source, zmq.POLLIN)
        while True:
            readable = dict(poller.poll())
            if self._wakeup in readable:
                os.eventfd_read(self._wakeup)
                self._send_outbox()
            if self._socket in readable:
                self._receive()
            if self._gate.socket in readable:
                self._gate.answer()

    def _send_outbox(self) -> None:
        while self._outbox:
            frame, is_standing = self._outbox.popleft()
            if is_standing:
                self._standing = frame
            for router in self._routers:
                self._socket.send_multipart([router, frame])

    def _receive(self) -> None:
        for router, message in wire.receive_down(self._socket):
            if isinstance(message, wire.Subscribe):
                self._routers.add(router)
                self._socket.send_multipart([router, self._standing])
            elif self._replica is not None:
                self._replica.send(message)
