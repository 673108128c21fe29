"""A step may commit several tokens of a request, and they reach the router in one message."""

import json
import socket

import pytest

from tests.cluster.hollow import text_after
from tests.cluster.server import HollowServer, events

BURST, PROMPT, SEED = 5, [1, 2, 3], 7
LENGTH = 1 + 3 * BURST
TEXT = text_after(PROMPT, SEED, LENGTH)
BODY = {"prompt": PROMPT, "seed": SEED, "max_tokens": LENGTH, "logprobs": 1}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    options = "--bucket-inter-token-latency", 1e-9, 1
    with HollowServer(tiny, tmp_path_factory.mktemp("bursts"), *options, burst=BURST, step_s=0.002) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stop_at", [2, BURST], ids=["within a burst", "across two"])
def test_nothing_after_a_stop_string_is_sent_or_charged(server, stop_at):
    body, num_tokens = BODY | {"stop": TEXT[stop_at : stop_at + 2]}, stop_at + 2
    charged = server.metric("generation_tokens_total")
    whole = server.post(**body).json()
    server.assert_clean()
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(server.post(**body, stream=True, stream_options=options).iter_lines())
    server.assert_clean()

    [choice], parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert choice["text"] == "".join(part["text"] for part in parts) == TEXT[:stop_at]
    assert [part["finish_reason"] for part in parts] == [None] * (num_tokens - 1) + ["stop"]
    assert choice["logprobs"]["tokens"] == list(TEXT[:num_tokens])
    assert [part["logprobs"]["tokens"] for part in parts] == [[token] for token in TEXT[:num_tokens]]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, num_tokens + 1))
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == num_tokens
    assert server.metric("generation_tokens_total") - charged == 2 * num_tokens


def test_a_burst_is_one_write(server):
    """Each write is one chunk of HTTP's chunked encoding. A busy router may join several bursts in one."""
    body = json.dumps(BODY | {"stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client, client.makefile("rb") as reply:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        first, *later = filter(None, (line.count(b"data: {") for line in reply.read().split(b"\r\n")))
    assert first + sum(later) == LENGTH
    assert all(count % BURST == 0 for count in [first - 1, *later])


def test_a_bursts_tokens_share_its_time(server):
    def gaps():
        name = "inter_token_latency_seconds"
        return server.metric(f"{name}_count"), server.metric(f"{name}_bucket", le="1e-09")

    num_gaps, num_zeros = gaps()
    server.post(**BODY).raise_for_status()
    assert gaps() == (num_gaps + LENGTH - 1, num_zeros)
