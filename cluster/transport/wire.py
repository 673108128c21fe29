"""What passes between a router and a replica, and the sockets that carry it.

A replica binds a ROUTER socket and routers connect to it. Each message is one frame of MessagePack. Both ends hold the
deployment's one CURVE key pair; a peer without it fails the handshake, and nothing it sends is read.
"""

import socket
from collections.abc import Iterator
from typing import Self

import zmq
from msgspec import DecodeError, Struct, msgpack
from zmq.utils import z85

from spillover.workers.messages import Command, Event, ReplicaInfo, Stopped

Socket = zmq.Socket[bytes]

_MAX_MESSAGE_BYTES = 256 * 1024**2


class Subscribe(Struct, frozen=True, tag=True):
    """The first message of a router or the fleet. It is told how the replica stands, and then of every change."""


class Progress(Struct, frozen=True, tag=True):
    text: str


class Ready(Struct, frozen=True, tag=True):
    info: ReplicaInfo


class Draining(Struct, frozen=True, tag=True):
    """Send it no more requests."""


class Erased(Struct, frozen=True, tag=True):
    """The tenant is being erased, so its unfinished requests must store nothing wherever they go on."""

    tenant: str


class Forgotten(Struct, frozen=True, tag=True):
    """The answer to one that has not subscribed, or whose requests were aborted because it seemed to be gone."""


Down = Subscribe | Command
Up = Progress | Ready | Draining | Erased | Forgotten | Event

encode = msgpack.encode
_DOWN = msgpack.Decoder[Down](Down)
_UP = msgpack.Decoder[Up](Up)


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


class Gate:
    """Answers libzmq's question of whether a peer may connect. Call `answer` when `socket` is readable."""

    def __init__(self, context: zmq.Context[Socket], key: Key) -> None:
        self._allowed = z85.decode(key.public)
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        version, request_id, *_, peer_key = self.socket.recv_multipart()
        status = b"200" if peer_key == self._allowed else b"400"
        self.socket.send_multipart([version, request_id, status, b"", b"", b""])


def bind(context: zmq.Context[Socket], listener: socket.socket, address: Address) -> Socket:
    """The replica's end, which takes over `listener`. The context must have a `Gate`."""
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
    """False if the receiver's connection has closed."""
    try:
        end.send_multipart([receiver, frame])
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH:
            raise
        return False
    return True


def receive_down(end: Socket) -> Iterator[tuple[bytes, Down]]:
    """The messages that have arrived at a replica, each with its sender."""
    while _readable(end):
        sender, *_, frame = end.recv_multipart()
        try:
            yield sender, _DOWN.decode(frame)
        except (DecodeError, UnicodeDecodeError):
            continue


def receive_up(end: Socket) -> Iterator[Up]:
    """The messages that have arrived at a router. One that cannot be read may have held tokens, so it ends the link."""
    while _readable(end):
        try:
            yield _UP.decode(end.recv())
        except (DecodeError, UnicodeDecodeError) as error:
            yield Stopped(f"its message cannot be read ({error}); does it run the same version of Spillover?")


def _readable(end: Socket) -> bool:
    return not end.closed and bool(int(end.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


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
