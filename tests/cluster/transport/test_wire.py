"""A replica's socket and a link to it, over loopback. No model is behind the socket."""

import asyncio
import queue
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest
import zmq
from msgspec import msgpack

from spillover.cluster.transport import wire
from spillover.cluster.transport.link import Link
from spillover.cluster.transport.replica_server import ReplicaServer
from spillover.workers.messages import Abort, Generate, Inspect, Sampling, Stopped
from tests.cluster.transport.peers import DEADLINE_S, FUTURE, FUTURE_HELLO, foreign_replica
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

HELLO = wire.Hello(wire.VERSION)


def serving():
    listener, address = wire.reserve("127.0.0.1", wire.Key.generate())
    return ReplicaServer(listener, address), address


@pytest.fixture(scope="module")
def address():
    return serving()[1]


def connect(address):
    return closing(wire.connect(zmq.Context.instance(), address))


def receive(end):
    assert end.poll(DEADLINE_S * 1000)
    return next(wire.receive_up(end))


def subscribe(end):
    """Returns the replica's state."""
    end.send(wire.encode(wire.Subscribe(wire.VERSION)))
    assert receive(end) == HELLO
    return receive(end)


def test_a_peer_that_knows_only_the_public_key_is_refused(address):
    stranger = wire.Key.generate()
    with zmq.Context.instance().socket(zmq.DEALER) as end:
        end.linger = 0
        end.curve_publickey, end.curve_secretkey = stranger.public, stranger.secret
        end.curve_serverkey = address.key.public
        with end.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            end.connect(f"tcp://127.0.0.1:{address.port}")
            assert refusals.poll(30_000)
            end.disable_monitor()


def test_junk_is_refused_and_the_replica_goes_on(address):
    with socket.create_connection(("127.0.0.1", address.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
    with connect(address) as end:
        for junk in [b""], [b"\xc1"], [b"two", b"frames"], [wire.encode({"type": "Generate", "prompt": "text"})]:
            end.send_multipart(junk)
            assert "a message to the replica cannot be read" in receive(end).reason
        assert subscribe(end) == wire.Progress("starting")


def test_an_unreadable_message_aborts_its_senders_requests_and_no_others(caplog):
    (server, address), commands = serving(), queue.SimpleQueue()
    server.serve(SimpleNamespace(info=SimulatedReplica().info, send=commands.put))
    with connect(address) as culprit, connect(address) as bystander:
        for end, request_id in (bystander, "kept"), (culprit, "lost"):
            subscribe(end)
            end.send(wire.encode(Generate(request_id=request_id, prompt=[1], sampling=Sampling(max_tokens=1, seed=0))))
            assert commands.get(timeout=DEADLINE_S).request_id == request_id
        culprit.send(wire.encode({"type": "Speculate"}))
        assert "Speculate" in receive(culprit).reason
        bystander.send(wire.encode(Inspect("still here")))
        assert [commands.get(timeout=DEADLINE_S) for _ in range(2)] == [Abort("lost"), Inspect("still here")]
    assert "Speculate" in caplog.text


def test_an_address_does_not_print_its_key(address):
    assert address.key.secret.decode() not in repr(address)


def test_a_message_that_a_router_cannot_read_is_the_end_of_the_replica():
    server, address = serving()
    with connect(address) as end:
        subscribe(end)
        server.tell(wire.Progress(text=7))
        assert "the same version" in receive(end).reason


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"version": FUTURE, "accepts": ["9.a", "9.b"]}, "Spillover 9.0 (wire 9.b)"), ({}, "(wire unversioned)")],
    ids=["a later version", "no version"],
)
def test_a_replica_refuses_a_peer_of_another_version_and_logs_both_versions_once(address, caplog, fields, named):
    """The messages are plain maps, as another version would write and read them, so this also pins their layout."""
    ours = {"release": wire.VERSION.release, "schema": wire.VERSION.schema}
    with connect(address) as end:
        for _ in range(2):
            end.send(msgpack.encode({"type": "Subscribe", **fields}))
            assert end.poll(DEADLINE_S * 1000)
            assert msgpack.decode(end.recv()) == {"type": "Hello", "version": ours}
        end.send(wire.encode(Inspect("")))
        assert receive(end) == wire.Forgotten()
    (line,) = caplog.messages
    assert f"the replica runs {wire.VERSION}" in line
    assert named in line


def test_releases_with_one_schema_accept_each_other(address):
    with connect(address) as end:
        end.send(wire.encode(wire.Subscribe(wire.Version("9.0", wire.VERSION.schema))))
        assert [receive(end), receive(end)] == [HELLO, wire.Progress("starting")]


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (FUTURE_HELLO, "Spillover 9.0 (wire 9.b)"),
        ({"type": "Progress", "text": "starting"}, "(wire unversioned)"),
        ({"type": "Ready", "info": {}}, "(wire unversioned)"),
    ],
    ids=["a later version", "no version", "no version, and unreadable"],
)
def test_a_link_refuses_a_replica_of_another_version_and_names_both_versions(answer, named):
    heard = []

    async def check():
        async with foreign_replica(answer) as replica, asyncio.timeout(DEADLINE_S):
            await Link(0, replica.address, DEADLINE_S, lambda _, message: heard.append(message)).dead.wait()
        return replica.received[0]

    ours = {"release": wire.VERSION.release, "schema": wire.VERSION.schema}
    assert asyncio.run(check()) == {"type": "Subscribe", "version": ours}
    (stopped,) = heard
    assert (type(stopped), stopped.is_config_error) == (Stopped, True)
    assert f"the router or fleet runs {wire.VERSION}" in stopped.reason
    assert named in stopped.reason
