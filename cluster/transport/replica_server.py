"""A replica behind a socket: what rank 0's process runs, whether a child process or a Ray actor.

One thread owns the socket, and answers from before the model is imported, so subscribers hear of progress and of a
failed start. Each hears only of its own requests and calls. One that vanishes or falls silent is forgotten, and its
requests are aborted. The server outlasts its replica: it goes on giving the reason until its launcher ends it.
"""

import logging
import math
import os
import socket
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Protocol

import zmq
from msgspec import Struct

from spillover.cluster.transport import wire
from spillover.errors import ConfigError, SpilloverError
from spillover.hicache.journal import PageEvents
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import (
    UNASKED,
    Abort,
    Call,
    ClearStore,
    Command,
    Drain,
    Generate,
    Output,
    Outputs,
    ReplicaInfo,
    Reply,
    Stopped,
    WatchPages,
)

_SWEEP_S = 1.0
_MAX_READ_S = 0.002  # at a stretch, since tokens must go on going out while a large batch comes in.
_SILENCES_TO_FORGET = 3  # A router should give up on a replica first: it can then say why.

logger = logging.getLogger("spillover")


class ReplicaSpec(Struct, frozen=True, kw_only=True):
    config: ReplicaConfig
    rendezvous: str
    gpu: int


class Served(Protocol):
    info: ReplicaInfo

    def send(self, command: Command) -> None: ...


@dataclass(slots=True)
class _Subscriber:
    silent_s: float = 0.0
    watches_pages: bool = False


class ReplicaServer:
    def __init__(self, listener: socket.socket, address: wire.Address) -> None:
        self._replica: Served | None = None
        self._outbox: deque[wire.Up] = deque()
        self._wakeup = os.eventfd(0)
        self._subscribers: dict[bytes, _Subscriber] = {}
        self._askers: dict[str, bytes] = {}  # of unfinished requests and calls, by id
        self._forget_after_s = math.inf
        self._standing: wire.Up = wire.Progress("starting")
        context: zmq.Context[wire.Socket] = zmq.Context()
        self._gate = wire.Gate(context, address.key)
        self._socket = wire.bind(context, listener, address)
        threading.Thread(target=self._relay, name="relay", daemon=True).start()

    def load(self, spec: ReplicaSpec) -> None:
        """Returns once the replica is serving or has failed to start. Subscribers are told which."""
        self._forget_after_s = _SILENCES_TO_FORGET * (spec.config.silence_s or math.inf)
        try:
            from spillover.workers.replica import Replica  # Imports torch, which the router must be spared.

            replica = Replica(
                spec.config,
                self.tell,
                rendezvous=spec.rendezvous,
                gpu=spec.gpu,
                progress=lambda text: self.tell(wire.Progress(text)),
            )
        except SpilloverError as error:
            self.tell(Stopped(str(error), isinstance(error, ConfigError)))
        except Exception as error:
            logger.exception("the replica could not start")
            self.tell(Stopped(f"{type(error).__name__}: {error}"))
        else:
            self.serve(replica)

    def serve(self, replica: Served) -> None:
        self._replica = replica
        self.tell(wire.Ready(replica.info))

    def drain(self, timeout_s: float) -> None:
        """Routers send no more, the replica writes its pages out, and its streams move once it has stopped."""
        if self._replica is not None:
            self.tell(wire.Draining())
            self._replica.send(Drain(timeout_s))

    def tell(self, message: wire.Up) -> None:
        """From any thread, which must not change the message afterwards."""
        self._outbox.append(message)
        os.eventfd_write(self._wakeup, 1)

    def _relay(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._gate.socket, self._wakeup):
            poller.register(source, zmq.POLLIN)
        swept_at = time.monotonic()
        while True:
            readable = dict(poller.poll(int(_SWEEP_S * 1000)))
            if self._wakeup in readable:
                os.eventfd_read(self._wakeup)
                while self._outbox:
                    self._pass_up(self._outbox.popleft())
            until = time.monotonic() + _MAX_READ_S
            for sender, message in wire.receive_down(self._socket):
                self._pass_down(sender, message)
                if time.monotonic() > until:
                    break
            if self._gate.socket in readable:
                self._gate.answer()
            if time.monotonic() - swept_at >= _SWEEP_S:
                swept_at = time.monotonic()
                self._sweep()

    def _pass_up(self, message: wire.Up) -> None:
        match message:
            case Outputs(outputs):
                shares: dict[bytes, list[Output]] = defaultdict(list)
                for output in outputs:
                    find = self._askers.pop if output.finish_reason else self._askers.get
                    if asker := find(output.request_id, None):
                        shares[asker].append(output)
                for asker, share in shares.items():
                    self._send([asker], Outputs(share))
            case Reply(call_id) if call_id == UNASKED:
                self._send(list(self._subscribers), message)
            case Reply(call_id):
                if asker := self._askers.pop(call_id, None):
                    self._send([asker], message)
            case PageEvents():
                self._send([name for name, each in self._subscribers.items() if each.watches_pages], message)
            case _ if not isinstance(self._standing, Stopped):
                self._standing = message
                self._send(list(self._subscribers), message)

    def _pass_down(self, sender: bytes, message: wire.Down) -> None:
        if isinstance(message, wire.Subscribe):
            self._subscribers[sender] = _Subscriber()
            return self._send([sender], self._standing)
        if (subscriber := self._subscribers.get(sender)) is None:
            return self._send([sender], wire.Forgotten())
        subscriber.silent_s = 0.0
        if isinstance(message, ClearStore) and message.tenant is not None:
            self._send(list(self._subscribers), wire.Erased(message.tenant))
        match message:
            case Drain(timeout_s):
                return self.drain(timeout_s)
            case Generate(request_id=asked) | Call(call_id=asked):
                self._askers[asked] = sender
            case WatchPages():
                subscriber.watches_pages = True
        if self._replica is not None:
            self._replica.send(message)
        return None

    def _send(self, names: list[bytes], message: wire.Up) -> None:
        frame = wire.encode(message) if names else b""
        for name in names:
            if not wire.send_up(self._socket, name, frame):
                self._forget(name)

    def _sweep(self) -> None:
        for name, subscriber in list(self._subscribers.items()):
            subscriber.silent_s += _SWEEP_S
            if subscriber.silent_s > self._forget_after_s:
                self._forget(name)

    def _forget(self, name: bytes) -> None:
        self._subscribers.pop(name, None)
        for asked in [asked for asked, asker in self._askers.items() if asker == name]:
            del self._askers[asked]
            if self._replica is not None:
                self._replica.send(Abort(asked))
