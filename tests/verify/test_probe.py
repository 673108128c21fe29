"""A replica's part, in the simulator, which also checks every digest."""

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from spillover.hicache.config import StoreTuning
from spillover.hicache.status import CachedTokens
from spillover.verify.checks import Trip, judge
from tests.simulation.groups import LAYOUTS
from tests.simulation.machine import Machine, Sabotage, Speeds
from tests.simulation.replica import STORE, SimulatedReplica

PROMPT = [1, 2, 3, 4] * 4 + [1, 2, 3]


def round_trip(replica, tier, salt="probe"):
    cold = replica.probe(PROMPT, 4, tier, cache_salt=salt)
    warm = replica.probe(PROMPT, 4, None, cache_salt=salt)
    assert cold.cached.total == 0
    assert len(cold.digests) == len(warm.digests) == 4 * replica.core.cache.enabled
    return warm.cached


@pytest.mark.parametrize("write_policy", ["write_through", "write_through_selective", "write_back"])
@pytest.mark.parametrize(
    ("tier", "options"),
    [
        ("device", {}),
        ("host", {}),
        ("host", {"store": None}),
        ("storage", {"tp_size": 2}),
        ("storage", {"tp_size": 2, "one_head": True}),
        ("storage", {"host_ratio": 0, "host_pages": 2}),
    ],
)
def test_a_probe_hits_in_the_tier_where_it_was_left_and_moves_no_other_page(write_policy, tier, options):
    replica = SimulatedReplica(write_policy=write_policy, **options)
    replica.generate(PROMPT)
    before = replica.settle().cache, replica.held_keys()
    assert round_trip(replica, tier) == CachedTokens(**{tier: 16})
    after = replica.settle().cache
    assert (after.device, after.host, replica.held_keys()) == (before[0].device, before[0].host, before[1])
    assert not after.counters.dropped_writes
    assert not after.counters.evicted_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch_policy": "auto"},
        {"prefetch_policy": "best_effort"},
        {"prefetch_policy": "timeout"},
        {"store": replace(STORE, tuning=StoreTuning(prefetch_threshold=1000))},
    ],
)
def test_a_probe_waits_for_a_store_that_a_request_would_not(options):
    replica = SimulatedReplica(machine=Machine(0, Speeds(store_call=2.0, jitter=False), Sabotage()), **options)
    replica.run_for(1)
    assert round_trip(replica, "storage").storage == 16
    assert replica.generate(PROMPT, cache_salt="probe").cached.total == 0


def test_a_store_that_is_down_is_not_waited_for():
    replica = SimulatedReplica()
    replica.machine.faults.down = True
    assert round_trip(replica, "storage").total == 0
    assert replica.timeline.now < 1


def test_with_the_cache_off_a_probe_only_scores():
    replica = SimulatedReplica(enabled=False, store=None, host_pages=0)
    assert round_trip(replica, "host").total == 0
    replica.settle()


def test_a_probe_is_put_ahead_of_a_long_backlog():
    capped = replace(STORE, tuning=StoreTuning(batch_size=1, max_write_rate=1 << 20))  # a page a second
    replica = SimulatedReplica(store=capped, device_pages=200, host_pages=400)
    replica.generate([1, 2, 3, 4] * 150)
    assert round_trip(replica, "storage").storage == 16


def judged(replica, tier, between=lambda: None):
    """Judges a round trip as `spillover verify` would."""

    def probe(leave_in):
        probed = replica.probe(PROMPT, 4, leave_in, cache_salt="probe")
        return to_builtins(probed) | {"preempted": probed.was_preempted}

    cold = probe(tier)
    between()
    return judge(Trip(tier, 0, 0), cold, probe(None), 4, 4, tolerance=0.1, has_checkpoint=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("tier", "options"),
    [
        ("device", {}),
        ("host", {"write_policy": "write_through_selective", "store": None, "host_pages": 9}),
        ("host", {"tp_size": 2, "one_head": True}),
        ("storage", {"tp_size": 3, "one_head": True, "write_policy": "write_back"}),
        ("storage", {"host_ratio": 0, "host_pages": 2}),
        (
            "storage",
            {"prefetch_policy": "best_effort", "store": replace(STORE, tuning=StoreTuning(prefetch_threshold=99))},
        ),
    ],
)
def test_a_checkpoint_makes_the_trip_with_its_pages_and_is_compared(layout, tier, options):
    replica = SimulatedReplica(layout=layout, device_pages=layout.num_pages(len(PROMPT), 4), **options)
    replica.run_for(1)
    check, num_pages = judged(replica, tier), 4 + layout.num_checkpoint_pages(16, 4)
    assert (check.verdict, check.hit_tokens, check.pages_equal) == ("ok", 16, num_pages)
    status = replica.settle().cache
    assert status.device.cached == status.host.cached == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_that_was_evicted_between_the_probes_is_a_miss_and_no_mismatch(layout):
    replica = SimulatedReplica(layout=layout, device_pages=40, store=None, checkpoint_interval=4)
    cache = replica.core.cache

    def evict():
        replica.settle()
        cache._tiers.drop([node for node in cache._tree.nodes() if node.part][-1], keeps_host=False)

    check = judged(replica, "device", evict)
    assert (check.verdict, check.hit_tokens, check.pages_equal, check.pages_compared) == ("no_hit", 12, 3, 3)
