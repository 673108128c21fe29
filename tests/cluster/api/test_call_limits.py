"""Calls that ask for too much, over HTTP and gRPC, and clients that stay idle. The ranks are hollow."""

import socket
from contextlib import ExitStack

import psutil
import pytest
from grpc import StatusCode

from spillover.cluster.api.grpc.wire_size import MAX_PACKED_NUMBERS, MAX_WIRE_FIELDS
from spillover.cluster.grpc.v1 import inference_pb2 as pb
from tests.cluster.hollow import NAN_SEED
from tests.cluster.protocols import fails_with, grpc_request, stub_of
from tests.cluster.server import HollowServer
from tests.servers import eventually

MAX_FILES = 200


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    wrapper = "prlimit", f"--nofile={MAX_FILES // 2}:{MAX_FILES}"
    with HollowServer(tiny, tmp_path_factory.mktemp("limits"), "--grpc-port", 0, wrapper=wrapper) as server:
        yield server.ready()
        assert "Traceback" not in server.log


SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
ENTRIES = "too many tokens and log-probabilities"


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("/v1/completions", {"prompt": [5] * 1000, "prompt_logprobs": 20, "n": 128}, ENTRIES),
        ("/v1/completions", {"prompt": [[5] * 1000] * 64, "echo": True, "logprobs": 20, "stream": True}, ENTRIES),
        ("/v1/completions", {"prompt": "a", "n": 128, "max_tokens": 4000, "ignore_eos": True, "logprobs": 1}, ENTRIES),
        ("/generate", {"input_ids": [5] * 1000, "sampling_params": {"n": 128}, **SCORED}, ENTRIES),
        ("/v1/detokenize", {"tokens": [[5] * 1024] * 1025}, "too many tokens to decode"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"x" * 100_000: 1}}, "must be a token id"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 10**4300 - 1}, "max_tokens should be less than"),
        ("/v1/completions?no_store=true", {"prompt": "a"}, "set no_store at the top of the body"),
        ("/v1/completions", {"prompt": "a", "metadata": dict.fromkeys(range(1025))}, "too many fields in metadata"),
        ("/generate", {"text": "a", "cacheSalt": "s"}, "set cache_salt at the top of the body"),
    ],
)
def test_a_call_past_a_limit_is_refused_before_anything_runs(server, route, body, complaint):
    num_aborted = server.metric("num_aborted_requests_total")
    reply = server.post(route, **body)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]
    assert len(reply.content) < 1000
    assert server.metric("num_aborted_requests_total") == num_aborted


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/generate"])
@pytest.mark.parametrize("length", [5000, 500_000])
def test_a_prompt_past_the_context_has_openais_code_and_words(server, route, length):
    text = "x" * length
    body = {"prompt": text, "input": text, "text": text, "messages": [{"role": "user", "content": text}]}
    error = server.post(route, **body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 4096 tokens")


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (lambda: pb.GenerateRequest(prompt={"chat": {"messages": [{}] * MAX_WIRE_FIELDS}}), "too many fields"),
        (lambda: grpc_request("a", {"stop_token_ids": [5] * 2000}), "the limit is 1024"),
        (lambda: grpc_request("a", {"logit_bias": dict.fromkeys(range(20_000), 1)}), "the limit is 16384"),
        (lambda: grpc_request([5] * (MAX_PACKED_NUMBERS + 1)), "too many numbers"),
        (lambda: grpc_request([5] * 5000), "maximum context length"),
        (lambda: grpc_request([5] * 1000, {"prompt_logprobs": 20}, n=128), ENTRIES),
    ],
)
def test_grpc_has_the_same_limits(server, message, complaint):
    with stub_of(server) as stub, fails_with(StatusCode.INVALID_ARGUMENT, complaint):
        next(stub.Generate(message()))


def test_a_value_that_is_not_finite_is_an_error_of_its_own(server):
    reply = server.post(prompt="a", seed=NAN_SEED, stream=True)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "not_finite")
    with stub_of(server) as stub, fails_with(StatusCode.INTERNAL, "not finite"):
        next(stub.Generate(grpc_request("a", {"seed": NAN_SEED})))


def test_a_web_page_is_refused(server):
    assert server.http.post("/generate", json={"text": "a"}, headers={"Origin": "https://a.test"}).status_code == 403


def test_idle_connections_leave_room_for_requests_and_for_a_new_replica(server):
    assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (MAX_FILES, MAX_FILES)
    (pid,) = server.replicas()[0]["pids"]
    with ExitStack() as idle:
        connections = [
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(2 * MAX_FILES)
        ]
        assert connections[MAX_FILES].recv(1) == b""
        psutil.Process(pid).kill()
        eventually(lambda: server.replicas()[0]["failures"])
        assert server.complete("a")["usage"]["completion_tokens"] == 4
