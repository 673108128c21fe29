"""`spillover verify` against real servers: healthy ones pass, whatever their settings, and broken ones fail."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from spillover.cli import main
from spillover.cluster.api.admin.verify import ProbeReply
from tests.cluster.server import PAGE, Server, tiers
from tests.faulty_store import FaultyStore
from tests.models import tiny_model
from tests.servers import eventually
from tests.test_non_finite import damaged

pytestmark = pytest.mark.slow

KEY = "the-admin-key"
EVERY_TIER = [(tier, replica, replica) for replica in (0, 1) for tier in ("device", "host", "storage")]
ACROSS = [("storage", 0, 1), ("storage", 1, 0)]


class WrongLoadServer(Server):
    module = "tests.verify.wrong_load"


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return tmp_path_factory.mktemp("fault") / "name"


@pytest.fixture(scope="module")
def server(tiny, fault, tmp_path_factory):
    """Healthy until a test writes to `fault`. Its policy never waits for the store."""
    options = ("--dp-size", 2, "--router-policy", "least_loaded", "--hicache-storage-prefetch-policy", "best_effort")
    with WrongLoadServer(tiny, tmp_path_factory.mktemp("server"), *options, env={"WRONG_LOAD": str(fault)}) as server:
        yield server.ready()
        server.assert_clean()
        assert "Traceback" not in server.log


@pytest.fixture
def verify(capsys):
    def run(server, *options):
        status = main(["verify", server.url, "--json", "--prefix-tokens", str(8 * PAGE), *options])
        out, err = capsys.readouterr()
        assert out, err
        report = json.loads(out)
        assert status == (0 if report["ok"] else 1)
        return report

    return run


def with_verdict(report, verdict):
    return [(each["tier"], each["writer"], each["reader"]) for each in report["checks"] if each["verdict"] == verdict]


def test_a_healthy_cluster_passes_and_keeps_exactly_the_pages_that_it_had(server, verify):
    prompt = list(range(10, 10 + 3 * PAGE + 1))
    server.complete(prompt)
    server.assert_clean()
    pages, requests = [replica["pages"] for replica in server.replicas()], server.metric("num_requests_total")

    report = verify(server)

    assert report["ok"]
    assert with_verdict(report, "ok") == EVERY_TIER + ACROSS
    assert {(each["hit_tokens"], each["pages_equal"], each["attempts"]) for each in report["checks"]} == {(128, 8, 1)}
    assert [replica["pages"] for replica in server.replicas()] == pages
    assert (server.metric("num_requests_total"), server.metric("evicted_tokens_total")) == (requests, 0)
    assert tiers(server.complete(prompt)) == {"device": 3 * PAGE}


def test_the_table_has_a_row_for_each_check_and_says_what_the_policy_would_do(server, capsys):
    assert main(["verify", server.url, "--prefix-tokens", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.endswith(" ok")]
    assert [row[0] for row in rows] == [tier for tier, _, _ in EVERY_TIER + ACROSS]
    assert rows[-1][:6] == ["storage", "1", "to", "0", "32/32", "2/2"]
    assert "best_effort" in lines[-2]
    assert lines[-1] == "Passed."


@pytest.mark.parametrize("name", ["planes_swapped", "nothing_copied", "one_bit"])
def test_a_wrong_load_fails_every_tier_that_it_serves(server, verify, fault, name):
    fault.write_text(name)
    try:
        report = verify(server)
    finally:
        fault.unlink()
    assert not report["ok"]
    assert with_verdict(report, "mismatch") == [trip for trip in EVERY_TIER + ACROSS if trip[0] != "device"]
    for check in report["checks"]:
        assert (check["pages_equal"] == check["pages_compared"]) == (check["tier"] == "device")
        if name != "nothing_copied":  # That may only reorder pages, to which attention is blind.
            shows = name == "planes_swapped" and check["tier"] != "device"
            assert (check["logprob_difference"] > report["tolerance"]) == shows


def test_a_healthy_cluster_passes_under_traffic_that_churns_its_pools(server, verify):
    done = threading.Event()

    def churn(seed):
        rng = random.Random(seed)
        while not done.is_set():
            server.complete(rng.choices(range(200), k=700), max_tokens=8)

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(churn, seed) for seed in range(6)]
        try:
            eventually(lambda: all(server.metric("evicted_tokens_total", replica=each) for each in "01"), timeout_s=120)
            report = verify(server)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 6
    assert with_verdict(report, "ok") == EVERY_TIER + ACROSS


@pytest.mark.parametrize(
    ("replica", "fields", "complaint"),
    [
        (7, {}, "replica 7 is not ready"),
        (0, {"prefix_pages": 10**30}, "context length"),
        (0, {"scored_tokens": 0}, "scored_tokens"),
        (0, {"salt": "x" * 2000}, "at most 1024 characters"),
        (0, {"leave_in": "tape"}, "leave_in"),
    ],
)
def test_a_bad_probe_is_refused_with_its_cause(server, replica, fields, complaint):
    body = {"salt": "s", "seed": 1, "prefix_pages": 2, "scored_tokens": 4} | fields
    reply = server.http.post(f"/replicas/{replica}/probe", json=body)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]


def test_a_store_that_never_hits_fails_and_one_that_is_detached_does_not(tiny, tmp_path, monkeypatch, verify, capsys):
    store = FaultyStore(tmp_path, monkeypatch)
    options = ("--hicache-storage-backend", "faulty", "--hicache-storage-backend-extra-config")
    options += (json.dumps(store.settings), "--admin-api-key", KEY, "--hicache-write-policy", "write_through_selective")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "plug-in"), os.getenv("PYTHONPATH", ".")])}
    with Server(tiny, tmp_path, *options, env=env) as server:
        assert main(["verify", server.ready().url]) == 1
        assert "give its admin key" in capsys.readouterr().err
        assert with_verdict(verify(server, "--admin-api-key", KEY), "ok") == EVERY_TIER[:3]

        store.set(corrupt=True)
        report = verify(server, "--admin-api-key", KEY)
        assert not report["ok"]
        assert (with_verdict(report, "ok"), with_verdict(report, "no_hit")) == (EVERY_TIER[:2], [("storage", 0, 0)])
        assert "its last error was" in report["notes"][-1]

        server.http.delete("/hicache/storage-backend", headers={"Authorization": f"Bearer {KEY}"}).raise_for_status()
        report = verify(server, "--admin-api-key", KEY)
        assert (report["ok"], len(report["checks"])) == (True, 2)
        assert report["notes"] == ["Turned off, so not checked: storage."]


def test_a_model_that_computes_nan_does_not_pass(tiny, tmp_path, capsys):
    with Server(damaged(tiny, tmp_path / "model", "lm_head.weight"), tmp_path) as server:
        assert main(["verify", server.ready().url, "--prefix-tokens", str(2 * PAGE)]) != 0
        assert "not finite" in capsys.readouterr().err
        server.assert_clean()


def test_mla_on_two_ranks_in_bfloat16_passes_with_only_a_staging_area(tmp_path, verify):
    model = tiny_model(tmp_path / "model", "deepseek_v3")
    options = ("--tp-size", 2, "--dtype", "bfloat16", "--hicache-ratio", 0, "--hicache-write-policy", "write_back")
    with Server(model, tmp_path, *options, "--hicache-storage-prefetch-policy", "auto") as server:
        report = verify(server.ready())
        assert report["ok"]
        assert with_verdict(report, "ok") == [("device", 0, 0), ("storage", 0, 0)]
        probe = {"salt": "s", "seed": 1, "prefix_pages": 3, "scored_tokens": 1}
        fields = server.http.post("/replicas/0/probe", json=probe).json()
        reply = msgspec.convert(fields, ProbeReply)
        assert msgspec.to_builtins(reply) == fields
        assert list(map(len, reply.digests)) == [2, 2, 2]
        server.assert_clean()
