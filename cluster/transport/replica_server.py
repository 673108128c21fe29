"""The replica's end of the wire. It runs in rank 0's process, whether that is a child process or a Ray actor.

One thread owns the socket. It starts before the model is imported, so subscribers (routers and the fleet) see the
progress of loading, and why a start failed. A subscriber gets outputs and replies only for its own requests and calls.
One that disconnects, falls silent or sends an unreadable message is dropped, and its requests are aborted. After the
replica stops, the server keeps answering with the reason until the launcher ends the process.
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
_MAX_READ_S = 0.002  # The thread stops reading after this long, so that tokens go out while a large batch comes in.
_FORGET_TIMEOUT_FACTOR = 3  # It is above 1 so that the router times out first, and can tell its clients why.

logger = logging.getLogger("spillover")


class ServedReplica(Protocol):
    info: ReplicaInfo

    def send(self, command: Command) -> None: ...


@dataclass(slots=True)
class _Subscriber:
    silent_s: float = 0.0
    watches_pages: bool = False


class ReplicaServer:
    def __init__(self, listener: socket.socket, address: wire.Address) -> None:
        self._replica: ServedReplica | None = None
        self._outbox: deque[wire.Up] = deque()
        self._wakeup = os.eventfd(0)
        self._subscribers: dict[bytes, _Subscriber] = {}
        self._senders: dict[str, bytes] = {}  # the subscriber that sent each unfinished request or call, by its id
        self._refused_versions: set[wire.Version] = set()
        self._forget_after_s = math.inf
        self._state: wire.Up = wire.Progress("starting")
        context: zmq.Context[wire.Socket] = zmq.Context()
        self._authenticator = wire.Authenticator(context, address.key)
        self._socket = wire.bind(context, listener, address)
        threading.Thread(target=self._relay, name="relay", daemon=True).start()

    def load(self, config: ReplicaConfig, rendezvous: str, gpu: int) -> None:
        """Returns once the replica is serving or has failed to start. Subscribers are told which."""
        self._forget_after_s = _FORGET_TIMEOUT_FACTOR * (config.silence_s or math.inf)
        try:
            from spillover.workers.replica import Replica  # It imports torch, which a router must not.

            replica = Replica(
                config, self.tell, rendezvous=rendezvous, gpu=gpu, progress=lambda text: self.tell(wire.Progress(text))
            )
        except SpilloverError as error:
            self.tell(Stopped(str(error), isinstance(error, ConfigError)))
        except Exception as error:
            logger.exception("the replica could not start")
            self.tell(Stopped(f"{type(error).__name__}: {error}"))
        else:
            self.serve(replica)

    def serve(self, replica: ServedReplica) -> None:
        self._replica = replica
        self.tell(wire.Ready(replica.info))

    def drain(self, timeout_s: float) -> None:
        """Tells routers to send no more requests, and the replica to put its pages in the store and then stop."""
        if self._replica is not None:
            self.tell(wire.Draining())
            self._replica.send(Drain(timeout_s))

    def tell(self, message: wire.Up) -> None:
        """Queues a message for subscribers. Any thread may call it, and must not change the message afterwards."""
        self._outbox.append(message)
        os.eventfd_write(self._wakeup, 1)

    def _relay(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._authenticator.socket, self._wakeup):
            poller.register(source, zmq.POLLIN)
        swept_at = time.monotonic()
        while True:
            readable = dict(poller.poll(int(_SWEEP_S * 1000)))
            if self._wakeup in readable:
                os.eventfd_read(self._wakeup)
                while self._outbox:
                    self._relay_up(self._outbox.popleft())
            if self._socket in readable:
                self._read()
            if self._authenticator.socket in readable:
                self._authenticator.answer()
            if time.monotonic() - swept_at >= _SWEEP_S:
                swept_at = time.monotonic()
                self._sweep()

    def _read(self) -> None:
        until = time.monotonic() + _MAX_READ_S
        for sender, message in wire.receive_down(self._socket):
            self._relay_down(sender, message)
            if time.monotonic() > until:
                break

    def _relay_up(self, message: wire.Up) -> None:
        match message:
            case Outputs(outputs):
                shares: dict[bytes, list[Output]] = defaultdict(list)
                for output in outputs:
                    find = self._senders.pop if output.finish_reason else self._senders.get
                    if sender := find(output.request_id, None):
                        shares[sender].append(output)
                for sender, share in shares.items():
                    self._send([sender], Outputs(share))
            case Reply(call_id) if call_id == UNASKED:
                self._send(list(self._subscribers), message)
            case Reply(call_id):
                if sender := self._senders.pop(call_id, None):
                    self._send([sender], message)
            case PageEvents():
                self._send([name for name, each in self._subscribers.items() if each.watches_pages], message)
            case _ if not isinstance(self._state, Stopped):  # Any other message is a new state, and `Stopped` is final.
                self._state = message
                self._send(list(self._subscribers), message)

    def _relay_down(self, sender: bytes, message: wire.Down | Stopped) -> None:
        if isinstance(message, wire.Subscribe):
            return self._subscribe(sender, message.version)
        if isinstance(message, Stopped):  # The sender's message was unreadable. Only this connection ends.
            self._send([sender], message)
            return self._forget(sender)
        if (subscriber := self._subscribers.get(sender)) is None:
            return self._send([sender], wire.Forgotten())
        subscriber.silent_s = 0.0
        if isinstance(message, ClearStore) and message.tenant is not None:
            self._send(list(self._subscribers), wire.Erased(message.tenant))
        match message:
            case Drain(timeout_s):
                return self.drain(timeout_s)
            case Generate(request_id=message_id) | Call(call_id=message_id):
                self._senders[message_id] = sender
            case WatchPages():
                subscriber.watches_pages = True
        if self._replica is not None:
            self._replica.send(message)
        return None

    def _subscribe(self, sender: bytes, version: wire.Version) -> None:
        self._send([sender], wire.Hello(wire.VERSION))
        if (mismatch := wire.version_mismatch(wire.VERSION, version)) is None:
            self._subscribers[sender] = _Subscriber()
            self._send([sender], self._state)
        elif version not in self._refused_versions:  # A peer may repeat its `Subscribe` twice a second.
            self._refused_versions.add(version)
            logger.error("a connection was refused: %s", mismatch)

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
        for message_id in [message_id for message_id, sender in self._senders.items() if sender == name]:
            del self._senders[message_id]
            if self._replica is not None:
                self._replica.send(Abort(message_id))
