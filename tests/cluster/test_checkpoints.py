"""What a real server tells its users and its operator, for a model with windows and for one with a state."""

import json
import random
import re

import pytest
from msgspec import convert

from spillover.cli import main
from spillover.hicache.groups import CacheLayout
from tests.cluster.server import PAGE, tiers
from tests.models import tiny_model
from tests.verify.test_command import WrongLoadServer


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return tmp_path_factory.mktemp("fault") / "name"


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_next"])
def server(request, fault, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with WrongLoadServer(tiny_model(folder / "model", request.param), folder, env={"WRONG_LOAD": str(fault)}) as server:
        yield server.ready()
        server.assert_clean()
        assert "Traceback" not in server.log


@pytest.fixture
def num_parts(server):
    """Of a checkpoint."""
    return convert(server.replicas()[0]["cache_layout"], CacheLayout).num_checkpoint_pages(8 * PAGE, PAGE)


def text(name, num_tokens):
    return random.Random(name).choices(range(10, 200), k=num_tokens)


def test_the_banner_the_metrics_and_the_status_page_count_checkpoints(server, num_parts):
    assert re.search(f"a checkpoint of the (windows|state) takes the room of {num_parts * PAGE:,} tokens", server.log)
    server.flush()
    evicted = server.metric("evicted_checkpoint_pages_total", tier="host")
    server.complete(text("counted", 8 * PAGE + 10), max_tokens=1)
    server.flush(tier="device")
    assert server.replicas()[0]["pages"]["host"]["checkpoints"] == num_parts
    assert server.metric("hicache_host_checkpoint_tokens") == num_parts * PAGE
    assert server.metric("hicache_host_used_tokens") == (8 + num_parts) * PAGE
    assert server.metric("kv_checkpoint_tokens") == 0
    assert server.http.get("/status").json()["replicas"][0]["pools"]["host"]["checkpoints"] == num_parts * PAGE
    server.flush()
    assert server.metric("evicted_checkpoint_pages_total", tier="host") == evicted + num_parts


def test_a_fork_is_told_that_it_had_no_checkpoint_and_the_router_expects_that(server):
    shared = text("shared", 6 * PAGE)
    server.complete(shared + text("first", 6 * PAGE))
    server.flush(tier="device")
    server.assert_clean()  # The router has then heard all that the flush evicted.
    names = "mispredicted_cached_tokens_total", "unresumed_tokens_total"
    mispredicted, unresumed = map(server.metric, names)
    second = server.complete(shared + text("second", 10))
    server.assert_clean()
    third = server.complete(shared + text("third", 10))

    miss = {"reason": "no_checkpoint", "at_token": 0, "message": None, "lost_tokens": 6 * PAGE}
    assert (tiers(second), second["usage"]["prompt_tokens_details"]["cache_miss"]) == ({}, miss)
    assert (tiers(third), third["usage"]["prompt_tokens_details"]["cache_miss"]) == ({"device": 6 * PAGE}, None)
    server.assert_clean()
    assert list(map(server.metric, names)) == [mispredicted, unresumed + 6 * PAGE]
    assert server.metric("cache_lost_tokens_total", reason="no_checkpoint") == 6 * PAGE
    server.wait_for_log("no_checkpoint")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_verify_compares_the_checkpoint_and_finds_one_wrong_bit_in_it(server, num_parts, fault, capsys, is_faulty):
    fault.write_text("one_bit_of_a_checkpoint" * is_faulty)
    try:
        assert main(["verify", server.url, "--json", "--prefix-tokens", str(8 * PAGE)]) == is_faulty
    finally:
        fault.unlink()
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [each["tier"] for each in checks] == ["device", "host", "storage"]
    for check in checks:
        is_wrong = is_faulty and check["tier"] != "device"
        assert (check["hit_tokens"], check["pages_compared"]) == (8 * PAGE, 8 + num_parts)
        assert check["verdict"] == ("mismatch" if is_wrong else "ok")
        assert check["pages_equal"] in (range(8, 8 + num_parts) if is_wrong else [8 + num_parts])
