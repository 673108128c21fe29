"""What a connection can send before any route sees it. A stand-in route answers with the body that it was given."""

import asyncio
import json
import socket
import threading
from contextlib import suppress

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, FastAPI
from pydantic import model_validator

from spillover.cluster.api.bodies import Body, JsonRoute
from spillover.cluster.api.errors import handle_errors
from spillover.cluster.api.protocol import HttpProtocol
from spillover.cluster.listener import listen

validating, may_finish = threading.Event(), threading.Event()


class Ids(Body):
    ids: list[int]
    hold: bool = False

    @model_validator(mode="before")
    @classmethod
    def _hold(cls, fields):
        if fields.get("hold"):
            validating.set()
            assert may_finish.wait(60)
        return fields


@pytest.fixture(scope="module")
def port():
    async def count(body: Ids):
        return len(body.ids)

    app, routes = FastAPI(), APIRouter(route_class=JsonRoute)
    handle_errors(app)
    routes.post("/")(count)
    app.include_router(routes)
    config = uvicorn.Config(app, http=HttpProtocol, ws="none", lifespan="off", log_config=None, timeout_keep_alive=3)
    server = uvicorn.Server(config)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=asyncio.run, args=[server.serve([listener])])
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def post(port, **arguments):
    return httpx.post(f"http://127.0.0.1:{port}/", timeout=30, trust_env=False, **arguments)


def exchange(port, *pieces):
    """All that the server says until it closes the connection."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        with suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        said = b""
        with suppress(ConnectionError):
            while more := connection.recv(65536):
                said += more
        return said


def test_other_requests_are_answered_while_a_large_body_is_read(port):
    replies = []
    large = threading.Thread(target=lambda: replies.append(post(port, json={"ids": [7] * 200_000, "hold": True})))
    large.start()
    assert validating.wait(60)
    assert post(port, json={"ids": [7]}).json() == 1
    may_finish.set()
    large.join()
    assert replies[0].json() == 200_000


@pytest.mark.parametrize("size", [1, 200_000])
def test_a_mistake_reads_the_same_in_a_body_of_any_size(port, size):
    error = post(port, json={"ids": ["x", *[7] * size]}).json()["error"]
    assert (error["message"], error["param"]) == ("ids[0] should be a valid integer", "ids[0]")
    cut = post(port, content=json.dumps({"ids": [7] * size})[:-1])
    assert cut.status_code == 400
    assert "not valid JSON" in cut.json()["error"]["message"]


def test_a_client_that_sends_all_of_100_mb_first_still_reads_the_limit(port):
    reply = post(port, content=bytes(100 * 10**6))
    assert (reply.status_code, reply.json()["error"]["message"]) == (413, "the body is too large; the limit is 16 MiB")


def test_an_endless_header_is_refused_with_the_limit(port):
    assert b"the limit is 64 KiB" in exchange(port, b"POST / HTTP/1.1\r\nX: ", b"x" * 65536)


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nHost"])
def test_a_connection_that_never_finishes_a_head_is_closed(port, sent):
    assert exchange(port, sent) == b""


@pytest.mark.parametrize(
    "junk",
    [
        bytes(range(256)),
        b"\x16\x03\x01\x02\x00",
        b"CONNECT a.invalid:1 HTTP/1.1\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
    ],
)
def test_junk_is_refused_and_serving_goes_on(port, junk):
    assert exchange(port, junk).startswith(b"HTTP/1.1 400")
    assert post(port, json={"ids": []}).json() == 0


def test_a_client_that_offers_http_2_keeps_its_body(port):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=offer, trust_env=False, timeout=60) as client:
        assert [client.post("/", json={"ids": [7] * size}).json() for size in (2, 100_000)] == [2, 100_000]
