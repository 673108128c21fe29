"""Clients for the tests of SGLang's routes and of gRPC."""

from contextlib import contextmanager

import grpc
import pytest

from spillover.cluster.grpc.v1 import inference_pb2 as pb
from spillover.cluster.grpc.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.server import events

ENDLESS = 4000  # tokens, which take far longer than a test needs to interrupt them
TIMEOUT_S = 120
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def grpc_address(server):
    return server.wait_for_log(r"gRPC listens at (\S+)")[1]


def channel_to(address, credentials=None):
    if credentials:
        return grpc.secure_channel(address, credentials, NO_PROXY)
    return grpc.insecure_channel(address, NO_PROXY)


@contextmanager
def stub_of(server):
    with channel_to(grpc_address(server)) as channel:
        yield InferenceStub(channel)


def as_prompt(prompt):
    return pb.Prompt(text=prompt) if isinstance(prompt, str) else pb.Prompt(token_ids=pb.TokenIds(ids=prompt))


def grpc_request(prompt, sampling=None, **fields):
    """Greedy and of exactly 4 tokens, unless `sampling` says otherwise."""
    sampling = {"max_tokens": 4, "temperature": 0, "ignore_eos": True} | (sampling or {})
    return pb.GenerateRequest(prompt=as_prompt(prompt), sampling=sampling, **fields)


def joined(responses, index=0):
    """One sample's responses as one. Only the last may have finished."""
    own = [response for response in responses if response.index == index]
    assert [response.HasField("finish") for response in own] == [False] * (len(own) - 1) + [True]
    whole = pb.GenerateResponse()
    for response in own:
        whole.MergeFrom(response)
    whole.text = "".join(response.text for response in own)
    return whole


@contextmanager
def fails_with(code, details=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert details in caught.value.details()


def sglang_body(prompt, sampling=None, **fields):
    """Greedy and of exactly 4 tokens, unless `sampling` says otherwise."""
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True} | (sampling or {})
    return {"text" if is_text else "input_ids": prompt, "sampling_params": sampling} | fields


def generate(server, prompt, sampling=None, **fields):
    body = sglang_body(prompt, sampling, **fields)
    reply = server.http.post("/generate", json=body)
    assert reply.status_code == 200, reply.text
    return events(reply.iter_lines()) if body.get("stream") else reply.json()


@contextmanager
def running(http, prompt, headers=None, **fields):
    """An endless SGLang stream that has begun. Gives a function that reads it to its end."""
    body = sglang_body(prompt, {"max_new_tokens": ENDLESS}, stream=True, **fields)
    with http.stream("POST", "/generate", json=body, headers=headers) as reply:
        assert reply.status_code == 200
        yield lambda: events(reply.iter_lines())
