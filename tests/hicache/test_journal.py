"""A replica's page events, on the real core under simulated time. The cluster simulator checks them under faults."""

import random

import pytest
from msgspec import msgpack

from spillover.hicache.journal import PageEvents, Work
from spillover.hicache.names import Namespace, chain_seed, pack_pages
from spillover.hicache.routing_keys import page_keys, unpack_keys
from spillover.workers.messages import Inspect, WatchPages
from tests.simulation.draws import random_tokens
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

PAGE = 4
DOCUMENT = random_tokens(random.Random(0), 8 * PAGE + 3)
KEYS = set(page_keys(chain_seed(bytes(32), Namespace()), pack_pages(DOCUMENT, (), PAGE)))


def listened_to(**options):
    replica, events = SimulatedReplica(**options), []
    replica.emit = lambda event: events.append(event) if isinstance(event, PageEvents) else None
    replica.run_for(1)
    return replica, events


def watch(replica):
    replica.send(WatchPages())
    replica.run_for(0.01)


def keys(events, kind):
    return {key for event in events for key in unpack_keys(getattr(event, kind))}


def test_nothing_is_recorded_or_sent_until_someone_watches():
    replica, events = listened_to()
    replica.generate(DOCUMENT)
    replica.flush()
    journal = replica.core.cache._journal
    assert (events, journal._moved, journal._stored) == ([], {}, [])


def test_a_snapshot_has_every_whole_page_in_its_best_tier_and_takes_no_number():
    replica, events = listened_to()
    replica.generate(DOCUMENT)
    replica.flush("device")
    replica.generate(DOCUMENT[: 2 * PAGE + 1])
    replica.settle()
    watch(replica)
    watch(replica)
    first, second = [event for event in events if event.is_snapshot]
    assert first.sequence == second.sequence
    assert len(keys([first], "device")) == 2
    assert keys([first], "device") ^ keys([first], "host") == keys([first], "stored") == KEYS


def test_each_move_is_told_once_in_sixteen_bytes_a_page():
    replica, events = listened_to()
    watch(replica)
    events.clear()
    replica.generate(DOCUMENT)
    replica.flush("device")
    replica.flush()
    for kind in ("device", "stored", "host", "gone"):
        assert keys(events, kind) == KEYS
        assert sum(len(getattr(event, kind)) for event in events) == 16 * len(KEYS)
    assert [event.sequence - events[0].sequence for event in events] == list(range(len(events)))
    assert max(len(msgpack.encode(event)) for event in events) < 16 * len(KEYS) + 80


def test_a_decode_step_that_fills_no_page_says_nothing():
    replica, events = listened_to(page_size=64, store=None)
    watch(replica)
    events.clear()
    replica.generate(DOCUMENT[:5], max_tokens=50)
    assert [(event.work.requests, event.work.prefill_tokens) for event in events] == [(1, 5), (1, 0), (0, 0)]


def test_an_idle_replica_still_numbers_an_event_each_second_with_its_speeds():
    replica, events = listened_to()
    watch(replica)
    replica.generate(DOCUMENT)
    replica.flush()
    replica.generate(DOCUMENT)
    replica.settle()
    events.clear()
    for _ in range(10):
        replica.run_for(0.5)
        replica.call(Inspect)
    assert [event.work for event in events] == [Work(0, 0, replica.info.device_tokens)] * 5
    speeds = events[-1].profile.speeds
    assert 0 < speeds.load_s < speeds.prefill_s
    assert 0 < speeds.fetch_s < speeds.prefill_s
