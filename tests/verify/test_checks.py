"""Which trips are made, and how each is judged."""

import pytest

from spillover.verify.checks import Trip, Verifier, judge, trips

INFO = {"disable_radix_cache": False, "hicache_ratio": 2, "hicache_size": None, "hicache_storage_backend": "file"}
COLD = {
    "cached": {"device": 0, "host": 0, "storage": 0},
    "logprobs": [-1.0, -2.0],
    "digests": [["a0", "a1"], ["b0", "b1"]],
    "seconds": 1.0,
    "preempted": False,
}
WARM = COLD | {"cached": {"device": 0, "host": 0, "storage": 32}, "seconds": 0.25}


@pytest.mark.parametrize(
    ("options", "tiers"),
    [
        ({}, ["device", "host", "storage"]),
        ({"hicache_ratio": 0}, ["device", "storage"]),
        ({"hicache_size": 0}, ["device", "storage"]),
        ({"hicache_ratio": 0, "hicache_size": 1 << 30, "hicache_storage_backend": None}, ["device", "host"]),
        ({"disable_radix_cache": True}, []),
    ],
)
def test_only_configured_tiers_are_tried(options, tiers):
    assert [trip.tier for trip in trips(INFO | options, [{"id": 0, "node": "a"}])] == tiers


@pytest.mark.parametrize(("backend", "across_machines"), [("file", False), ("mooncake", True)])
def test_only_a_file_store_may_miss_across_machines(backend, across_machines):
    replicas = [{"id": index, "node": node} for index, node in enumerate("abab")]
    found = trips(INFO | {"hicache_storage_backend": backend}, replicas)
    ring = [(trip.writer, trip.reader, trip.must_hit) for trip in found if trip.writer != trip.reader]
    assert ring == [(0, 2, True), (2, 1, across_machines), (1, 3, True), (3, 0, across_machines)]


@pytest.mark.parametrize(
    ("changes", "must_hit", "verdict"),
    [
        ({}, True, "ok"),
        ({"logprobs": [-1.05, -1.95]}, True, "ok"),
        ({"logprobs": [-1.2, -1.8]}, True, "mismatch"),
        ({"digests": [["a0", "a1"], ["b0", "xx"]]}, False, "mismatch"),
        ({"digests": [["b0", "b1"], ["a0", "a1"]]}, True, "mismatch"),
        ({"digests": [["a0", "a0"], ["b1", "b1"]]}, True, "ok"),  # Both ranks hold the one head.
        ({"digests": [["a0", "a1"], ["xx", "yy"]], "cached": COLD["cached"] | {"storage": 16}}, True, "ok"),
        ({"digests": [["xx"], ["yy"]], "preempted": True}, True, "no_hit"),
        ({"cached": COLD["cached"] | {"host": 32}}, True, "no_hit"),
        ({"cached": COLD["cached"]}, False, "not_shared"),
    ],
)
def test_the_verdict(changes, must_hit, verdict):
    assert judge(Trip("storage", 0, 1, must_hit), COLD, WARM | changes, 2, 16, tolerance=0.1).verdict == verdict


class Scripted:
    """A client whose server has one replica and a store. Warm probes of a tier find its `hits`, and then all."""

    def __init__(self, logprobs=COLD["logprobs"], **hits):
        self.hits = {tier: iter(hits.get(tier, ())) for tier in COLD["cached"]}
        self.logprobs, self.left_in = logprobs, "none"

    def server_info(self):
        replica = {"id": 0, "node": "a", "state": "ready", "page_size": 16, "context_length": 512, "dtype": "float32"}
        names = {"served_model_name": "m", "hicache_storage_prefetch_policy": "wait_complete"}
        return INFO | names | {"replicas": [replica | {"pages": None}]}

    def ask(self, method, route, body=None):
        if method == "GET":
            return {"replicas": [{"id": 0, "up": True, "last_error": "an object is damaged"}]}
        tier, self.left_in = self.left_in, body["leave_in"]
        cached = {} if tier == "none" else {tier: next(self.hits[tier], 32)}
        return COLD | {"cached": COLD["cached"] | cached, "logprobs": self.logprobs}


@pytest.mark.parametrize(("hits", "is_noted"), [([32], False), ([16], True), ([0, 32], True)])
def test_a_store_that_loses_some_pages_passes_but_not_in_silence(hits, is_noted):
    report = Verifier(Scripted(storage=hits), 32).run()
    assert report.ok
    assert ["missed pages" in note for note in report.notes] == [True, False] * is_noted
    assert ("an object is damaged" in "".join(report.notes)) == is_noted


@pytest.mark.parametrize(("num_misses", "verdict"), [(19, "ok"), (20, "no_hit")])
def test_a_pool_that_other_traffic_keeps_emptying_gets_many_attempts(num_misses, verdict):
    checks = Verifier(Scripted(device=[0] * num_misses, host=[0] * num_misses), 32).run().checks
    assert [(check.verdict, check.attempts) for check in checks] == [(verdict, 20), (verdict, 20), ("ok", 1)]
