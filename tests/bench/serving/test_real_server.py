"""`spillover bench serving` against a real router and cache, whose own metrics must agree with it."""

import json

import pytest

from spillover import cli
from tests.cluster.server import HollowServer


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with HollowServer(tiny, tmp_path_factory.mktemp("server"), "--max-total-tokens", 1024) as server:
        yield server.ready()


def bench(server, capsys, *flags):
    common = "--base-url", server.url, "--warmup-requests", 0, "--flush-cache", "--json"
    assert cli.main(["bench", "serving", *map(str, (*common, *flags))]) == 0
    return json.loads(capsys.readouterr().out)["figures"]


@pytest.mark.parametrize("stream", [[], ["--disable-stream"]])
@pytest.mark.parametrize("backend", ["spillover", "sglang"])
def test_documents_that_outgrow_the_device_are_hit_on_the_host(server, capsys, backend, stream):
    flags = "--num-documents", 4, "--document-len", 320, "--num-turns", 2, "--question-len", 8, "--output-len", 4
    flags += "--backend", backend, "--max-concurrency", 1, *stream
    figures = bench(server, capsys, "--dataset-name", "long-documents", *flags)
    assert (figures["input_tokens"], figures["output_tokens"], figures["output_tokens_retokenized"]) == (2624, 32, 32)
    tiers = figures["cached_tokens_by_tier"]
    assert tiers["host"] > 0
    assert sum(tiers.values()) == figures["cached_tokens"] == pytest.approx(4 * 320, abs=8)


def test_a_chat_is_counted_as_the_server_counts_it(server, capsys):
    before = server.metric("prompt_tokens_total")
    flags = "--num-conversations", 2, "--num-turns", 3, "--question-len", 64, "--output-len", 16, "--output-details"
    figures = bench(server, capsys, "--dataset-name", "multi-turn", *flags)
    assert figures["input_tokens"] == server.metric("prompt_tokens_total") - before
    assert figures["cached_tokens"] >= 2 * (80 + 160)
    assert figures["output_tokens"] == 96
