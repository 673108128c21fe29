"""More requests than a server can take, and clients that leave or stop reading. The ranks are hollow."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import psutil
import pytest

from tests.cluster.crowd import Reader
from tests.cluster.server import PAGE, HollowServer, tiers
from tests.servers import eventually

pytestmark = pytest.mark.waits

ROWS, QUEUED_REQUESTS, QUEUED_TOKENS = 2, 6, 4096
FOR_EVER = 200_000


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    limits = "--max-running-requests", ROWS, "--max-queued-requests", QUEUED_REQUESTS
    sizes = "--max-queued-tokens", QUEUED_TOKENS, "--max-total-tokens", 2**19, "--chunked-prefill-size", 64
    with HollowServer(tiny, tmp_path_factory.mktemp("overload"), *limits, *sizes, step_s=0.005) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared):
    yield shared
    shared.assert_clean()


@contextmanager
def unread_request(server, **body):
    """Its client never reads, and disconnects at the end of the block."""
    payload = json.dumps({"prompt": [5], "max_tokens": FOR_EVER, "ignore_eos": True, **body}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(payload))
        client.sendall(payload)
        yield


def wait_for(server, **counts):
    eventually(lambda: counts.items() <= server.replicas()[0].items())


@contextmanager
def rows_taken(server):
    """Calling the result frees one row early."""
    with unread_request(server), ExitStack() as second:
        second.enter_context(unread_request(server))
        wait_for(server, running=ROWS)
        yield second.close


def test_a_flood_of_warm_prompts_is_turned_away_and_does_not_starve_a_cold_one(server, prompt):
    server.complete(prompt)
    router, over = psutil.Process(server.process.pid), threading.Event()
    cold = random.Random(1).choices(range(10, 200), k=10 * PAGE)
    replies = []

    def keep_asking(tokens):
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as client:
            while not over.wait(0.005) and len(replies) < 200_000:
                client.request("POST", "/v1/completions", json.dumps({"prompt": tokens, "max_tokens": 4}))
                reply = client.getresponse()
                body = reply.read()
                replies.append((reply.status, reply.headers["retry-after"]))
                if tokens is cold and reply.status != 429:
                    return json.loads(body)
        return None

    with ThreadPoolExecutor(5 * (ROWS + QUEUED_REQUESTS) + 1) as clients:
        floods = [clients.submit(keep_asking, prompt) for _ in range(5 * (ROWS + QUEUED_REQUESTS))]
        try:
            eventually(lambda: len(replies) > 500)
            resident = router.memory_info().rss
            # It asks as the others do, so that it has their chance of a free place in the queue.
            assert tiers(clients.submit(keep_asking, cold).result(timeout=60)) == {}
            assert len(replies) < 200_000
            eventually(lambda: len(replies) > 2500, timeout_s=200)
            assert server.replicas()[0]["waiting"] <= QUEUED_REQUESTS
        finally:
            over.set()
    assert not any(each.exception() for each in floods)
    assert set(replies) == {(200, None), (429, "1")}
    assert router.memory_info().rss - resident < 8 * 2**20


def test_the_queue_is_bounded_in_tokens_too(server):
    with rows_taken(server), unread_request(server, prompt=[7] * QUEUED_TOKENS):
        wait_for(server, waiting=1)
        refused = server.post(prompt=[5])
        assert (refused.status_code, "--max-queued-tokens" in refused.text) == (429, True)


def test_a_higher_priority_passes_the_queue(server):
    with rows_taken(server) as free_a_row:
        readers = {}
        for priority in -5, 0, 5:
            readers[priority] = Reader(server, prompt=[5], max_tokens=100, priority=priority)
            wait_for(server, waiting=len(readers))
        free_a_row()
        assert all(reader.text() for reader in readers.values())
    assert sorted(readers, key=lambda priority: readers[priority].begun_at) == [5, 0, -5]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_while_queued_prefilling_or_decoding(server, stream):
    aborted = server.metric("num_aborted_requests_total")
    with rows_taken(server):
        with unread_request(server, stream=stream):
            wait_for(server, waiting=1)
        wait_for(server, waiting=0, running=ROWS)
    server.assert_clean()

    with unread_request(server, prompt=[8 + stream] * FOR_EVER, max_tokens=1, stream=stream):
        wait_for(server, running=1)
    server.assert_clean()
    assert server.replicas()[0]["pages"]["device"]["cached"] < FOR_EVER // PAGE // 2  # The prefill stopped early.

    decoded = server.metric("inter_token_latency_seconds_count")
    with unread_request(server, stream=stream):
        eventually(lambda: server.metric("inter_token_latency_seconds_count") > decoded)
    server.assert_clean()
    assert server.metric("num_aborted_requests_total") == aborted + ROWS + 3


def test_a_client_that_stops_reading_is_dropped(tiny, tmp_path):
    with HollowServer(tiny, tmp_path, "--max-total-tokens", 2**18) as server:
        with unread_request(server.ready(), stream=True):
            eventually(lambda: server.metric("num_aborted_requests_total") == 1, timeout_s=240)
            server.assert_clean()
        assert server.metric("inter_token_latency_seconds_count") < FOR_EVER / 2
