"""The messages between a router and a replica, their version, and the sockets that carry them.

A replica binds a ZMQ ROUTER socket, and routers and the fleet connect to it. Each message is one frame of MessagePack.
Both ends hold the deployment's one CURVE key pair. A peer without it cannot connect, so nothing that it sends is read.

A connection opens with `Subscribe`, answered by `Hello`, and each carries its sender's `Version`. Ends whose schemas
differ refuse each other, because msgspec would silently drop the fields that the receiver does not know. Every release
must be able to read those three structs: they may gain fields with defaults, and must not change in any other way.
"""

import logging
import socket
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Self, TypeVar

import zmq
from msgspec import DecodeError, Struct, msgpack
from zmq.utils import z85

from spillover.cluster.transport.schema import schema_digest
from spillover.workers.messages import Command, Event, ReplicaInfo, Stopped

Socket = zmq.Socket[bytes]
M = TypeVar("M")

_POLLIN, _SEND_MORE = int(zmq.POLLIN), int(zmq.SNDMORE)  # Operations on ZMQ's enums would slow every token.
_MAX_MESSAGE_BYTES = 256 * 1024**2
# A change to any message's fields changes the version by itself. Raise this number for a change that the types do not
# show, such as a new meaning for a field or a new layout for packed bytes.
_REVISION = 2

logger = logging.getLogger("spillover")


class Version(Struct, frozen=True):
    """The defaults stand for a peer that states no version."""

    release: str = "unknown"  # of Spillover; only for error messages, since releases can share a schema
    schema: str = "unversioned"

    def __str__(self) -> str:
        return f"Spillover {self.release} (wire {self.schema})"


class Subscribe(Struct, frozen=True, tag=True):
    """The first message from a router or the fleet. After `Hello`, it gets the replica's state and every change."""

    version: Version = Version()


class Hello(Struct, frozen=True, tag=True):
    """The answer to every `Subscribe`. If the schemas differ, the replica sends nothing else."""

    version: Version


class Progress(Struct, frozen=True, tag=True):
    text: str


class Ready(Struct, frozen=True, tag=True):
    info: ReplicaInfo


class Draining(Struct, frozen=True, tag=True):
    """The replica must be sent no more requests."""


class Erased(Struct, frozen=True, tag=True):
    """The tenant is being erased, so its unfinished requests must store nothing, even after a failover."""

    tenant: str


class Forgotten(Struct, frozen=True, tag=True):
    """The answer to a peer that is not subscribed. If it was dropped for silence, its requests have been aborted."""


Down = Subscribe | Command
Up = Hello | Progress | Ready | Draining | Erased | Forgotten | Event

encode = msgpack.encode
_DOWN = msgpack.Decoder[Down](Down)
_UP = msgpack.Decoder[Up](Up)


def _release() -> str:
    try:
        return version("spillover")
    except PackageNotFoundError:  # It runs from a checkout that is not installed.
        return Version().release


VERSION = Version(_release(), f"{_REVISION}.{schema_digest(tuple[Down, Up])}")


def version_mismatch(replica: Version, peer: Version) -> str | None:
    """Returns why a replica and a router or fleet of these versions must refuse each other, or None if they agree."""
    if replica.schema == peer.schema:
        return None
    return (
        f"the replica runs {replica}, but the router or fleet runs {peer}; "
        "install the same version of Spillover on every machine"
    )


class Key(Struct, frozen=True):
    public: bytes
    secret: bytes

    @classmethod
    def generate(cls) -> Self:
        return cls(*zmq.curve_keypair())

    def __repr__(self) -> str:
        return "Key(...)"


class Address(Struct, frozen=True):
    node: str
    port: int
    key: Key


def reserve(node: str, key: Key) -> tuple[socket.socket, Address]:
    """Takes a port for a replica, so that its address is known before it runs."""
    listener = socket.create_server((node, 0), family=socket.AF_INET6 if ":" in node else socket.AF_INET)
    return listener, Address(node, listener.getsockname()[1], key)


class Authenticator:
    """The ZAP handler, which admits only peers that hold the key. Call `answer` when `socket` is readable."""

    def __init__(self, context: zmq.Context[Socket], key: Key) -> None:
        self._allowed = z85.decode(key.public)
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        version, request_id, *_, peer_key = self.socket.recv_multipart()
        status = b"200" if peer_key == self._allowed else b"400"
        self.socket.send_multipart([version, request_id, status, b"", b"", b""])


def bind(context: zmq.Context[Socket], listener: socket.socket, address: Address) -> Socket:
    """The replica's end, which takes over `listener`. The context must have an `Authenticator`."""
    end = _socket(context, zmq.ROUTER, address)
    end.curve_server = True
    end.router_mandatory = True
    listener.setblocking(False)
    end.setsockopt(zmq.USE_FD, listener.detach())
    end.bind(_endpoint(address))
    return end


def connect(context: zmq.Context[Socket], address: Address) -> Socket:
    """The router's end."""
    end = _socket(context, zmq.DEALER, address)
    end.curve_serverkey = address.key.public
    end.connect(_endpoint(address))
    return end


def send_up(end: Socket, receiver: bytes, frame: bytes) -> bool:
    """Returns False if the receiver's connection has closed."""
    try:
        end.send(receiver, _SEND_MORE)
        end.send(frame)
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH:
            raise
        return False
    return True


def receive_down(end: Socket) -> Iterator[tuple[bytes, Down | Stopped]]:
    """The messages that have arrived at a replica, with their senders. An unreadable one becomes a `Stopped`."""
    while _readable(end):
        sender, *frames = end.recv_multipart()
        yield sender, _decode(_DOWN, b"".join(frames), "to")


def receive_up(end: Socket) -> Iterator[Up]:
    """The messages that have arrived at a router. An unreadable one becomes a `Stopped`."""
    while _readable(end):
        yield _decode(_UP, end.recv(), "from")


def _decode(decoder: "msgpack.Decoder[M]", frame: bytes, direction: str) -> M | Stopped:
    """An unreadable message ends the connection, because skipping it could lose a request or a token."""
    try:
        return decoder.decode(frame)
    except (DecodeError, UnicodeDecodeError) as error:
        reason = f"a message {direction} the replica cannot be read ({error}); do both ends run the same version?"
        logger.error(reason)
        return Stopped(reason)


def _readable(end: Socket) -> bool:
    return not end.closed and bool(int(end.getsockopt(zmq.EVENTS)) & _POLLIN)


def _socket(context: zmq.Context[Socket], kind: int, address: Address) -> Socket:
    end = context.socket(kind)
    end.curve_publickey, end.curve_secretkey = address.key.public, address.key.secret
    # At a high-water mark ZMQ would drop tokens or block. Admission bounds these queues instead.
    end.sndhwm = end.rcvhwm = 0
    end.maxmsgsize = _MAX_MESSAGE_BYTES
    end.linger = 0
    end.ipv6 = ":" in address.node
    return end


def _endpoint(address: Address) -> str:
    return f"tcp://{authority(address.node, address.port)}"


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
