"""A replica of another version of Spillover, on loopback. It shares no structs with this version."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import zmq
from msgspec import msgpack

from spillover.cluster.transport import wire

DEADLINE_S = 30
FUTURE = {"release": "9.0", "schema": "9.b", "features": ["speculation"]}
FUTURE_HELLO = {"type": "Hello", "version": FUTURE, "accepts": ["9.a", "9.b"]}


@asynccontextmanager
async def foreign_replica(answer):
    """Answers every message with `answer`. Yields its `address`, what it has `received`, and the set of `senders`."""
    listener, address = wire.reserve("127.0.0.1", wire.Key.generate())
    replica, context = SimpleNamespace(address=address, received=[], senders=set()), zmq.Context()
    authenticator, end = wire.Authenticator(context, address.key), wire.bind(context, listener, address)

    async def serve():
        while True:
            if authenticator.socket.poll(0):
                authenticator.answer()
            if end.poll(0):
                sender, frame = end.recv_multipart()
                replica.senders.add(sender)
                replica.received.append(msgpack.decode(frame))
                wire.send_up(end, sender, msgpack.encode(answer))
            await asyncio.sleep(0.005)

    serving = asyncio.create_task(serve())
    try:
        yield replica
    finally:
        serving.cancel()
        context.destroy(linger=0)
