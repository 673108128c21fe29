"""A replica's socket, with no model behind it: it only ever says that it is starting."""

import socket

import pytest
import zmq

from spillover.cluster.transport import wire
from spillover.cluster.transport.replica_server import ReplicaServer


@pytest.fixture(scope="module")
def address():
    listener, address = wire.reserve("127.0.0.1", wire.Key.generate())
    ReplicaServer(listener, address)
    return address


def subscribe(end):
    end.send(wire.encode(wire.Subscribe()))
    assert end.poll(30_000)
    return list(wire.receive_up(end))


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


def test_junk_is_ignored(address):
    with socket.create_connection(("127.0.0.1", address.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
    with wire.connect(zmq.Context.instance(), address) as end:
        for junk in [b""], [b"\xc1"], [b"two", b"frames"], [wire.encode({"type": "Generate", "prompt": "text"})]:
            end.send_multipart(junk)
        assert subscribe(end) == [wire.Progress("starting")]


def test_an_address_does_not_print_its_key(address):
    assert address.key.secret.decode() not in repr(address)


def test_a_message_that_a_router_cannot_read_is_the_end_of_the_replica():
    listener, address = wire.reserve("127.0.0.1", wire.Key.generate())
    server = ReplicaServer(listener, address)
    with wire.connect(zmq.Context.instance(), address) as end:
        subscribe(end)
        server.tell(wire.Progress(text=7))
        assert end.poll(30_000)
        (stopped,) = wire.receive_up(end)
    assert "the same version" in stopped.reason
