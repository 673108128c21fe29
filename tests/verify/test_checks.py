"""Which trips are made, and how each is judged."""

import pytest

from spillover.verify.checks import Trip, judge, trips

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
