import json
import socket

import pytest

from tests.cluster.server import MODEL, PAGE, Server, tiers
from tests.models import Reference
from tests.servers import eventually

ROUTE = "/v1/embeddings"
CONTEXT = 4096


def embed(server, **body):
    return server.post(ROUTE, **body).raise_for_status().json()


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_every_form_of_input_matches_transformers(server, tiny, encoding):
    from transformers import AutoTokenizer

    texts, reference = ["Hello there", "é", "Goodbye"], Reference(tiny)
    ids = [AutoTokenizer.from_pretrained(tiny).encode(text) for text in texts]
    for given, expected in [(texts[0], ids[:1]), (ids[0], ids[:1]), (texts, ids), (ids, ids)]:
        reply = server.openai.embeddings.create(model=MODEL, input=given, dimensions=96, **encoding)
        assert [entry.index for entry in reply.data] == list(range(len(expected)))
        for entry, tokens in zip(reply.data, expected, strict=True):
            assert entry.embedding == pytest.approx(reference.embedding(tokens), abs=1e-4)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, expected))


def test_usage_tells_the_tiers_and_private_requests_stay_private(server, prompt):
    server.flush()
    for fields in {"no_store": True}, {"tenant": "a"}, {"cache_salt": "a"}, {}:
        assert tiers(embed(server, input=prompt, **fields)) == {}
    assert tiers(embed(server, input=prompt)) == {"device": 3 * PAGE}
    server.flush()
    assert tiers(embed(server, input=[prompt, prompt])) == {"storage": 6 * PAGE}  # one at each replica


def test_metrics_count_each_input_and_no_generated_tokens(server, prompt):
    names = "num_requests_total", "prompt_tokens_total", "generation_tokens_total"
    before = [server.metric(name) for name in names]
    assert server.post(ROUTE, input=[prompt, [1, 2]]).headers["x-spillover-replica"] == "0,1"
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [2, len(prompt) + 2, 0]


def test_an_input_may_fill_the_context(server):
    assert embed(server, input=[7] * CONTEXT, no_store=True)["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input is required"),
        ({"input": []}, "empty"),
        ({"input": ["fine", ""]}, "input[1]: the prompt is empty"),
        ({"input": [[1], [259]]}, "input[1]: prompt has token id 259"),
        ({"input": [[1], [1] * (CONTEXT + 1)]}, "context length"),
        ({"input": [1, "a"]}, "input must be"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": "a", "dimensions": 8}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_input_runs(server, body, cause):
    def num_requests():
        return server.metric("num_requests_total") + server.metric("num_aborted_requests_total")

    before = num_requests()
    reply = server.post(ROUTE, **body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    server.assert_clean()
    assert num_requests() == before


def test_a_client_that_disconnects_aborts_its_batch(server):
    aborted = server.metric("num_aborted_requests_total")
    body = json.dumps({"input": [[token] * 4000 for token in range(200)], "no_store": True})
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"POST {ROUTE} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: any(replica["running"] for replica in server.replicas()))
    server.assert_clean()
    assert server.metric("num_aborted_requests_total") > aborted + 100


def test_an_embedding_server_refuses_to_generate_and_admits_a_batch_longer_than_its_queue(tiny, tmp_path):
    with Server(tiny, tmp_path, "--is-embedding", "--max-queued-requests", 2) as server:
        server.ready().wait_for_log(f"curl .*{ROUTE}")
        assert len(embed(server, input=list("abcde"))["data"]) == 5
        assert server.metric("gen_throughput") == 0
        for route in "/v1/completions", "/v1/chat/completions":
            reply = server.post(route, prompt="a", messages=[{"role": "user", "content": "a"}])
            assert reply.status_code == 400
            assert "--is-embedding" in reply.json()["error"]["message"]
