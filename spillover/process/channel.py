"""Typed messages between two of our processes on one machine: length-prefixed MessagePack over a Unix socket."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Any thread may send, and one thread reads. If the peer is gone, sends are dropped and iteration ends."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection = connection
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.sendall(len(body).to_bytes(4) + body)

    def __iter__(self) -> Iterator[Incoming]:
        while (header := self._read(4)) and (body := self._read(int.from_bytes(header))):
            yield self._decoder.decode(body)

    def hang_up(self) -> None:
        """Ends iteration at both ends, and unblocks any send."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._send_lock:
            self._connection.close()

    def _read(self, size: int) -> bytes | None:
        data = b""
        with contextlib.suppress(OSError):
            while len(data) < size and (more := self._connection.recv(size - len(data), socket.MSG_WAITALL)):
                data += more
        return data if len(data) == size else None
