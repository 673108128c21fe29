"""A replica's part, in the simulator, which also checks every digest."""

import pytest
from msgspec.structs import replace

from spillover.hicache.config import StoreTuning
from spillover.hicache.status import CachedTokens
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
