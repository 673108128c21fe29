"""A hit covers an image through its last token, on the real core under simulated time. Pages have 4 tokens."""

import pytest

from spillover.hicache.config import StoreConfig, StoreTuning
from spillover.hicache.journal import PageEvents
from spillover.hicache.routing_keys import unpack_keys
from spillover.hicache.status import CachedTokens
from spillover.hicache.transfers import Fetch, Lookup, Put
from spillover.workers.messages import ClearStore, Drain, WatchPages
from tests.simulation.model import PLACEHOLDER, SPOILT, image_at
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

IMAGE = image_at(1, (3, 3))  # It ends at 10, two tokens into the third page.


def about(question, images=(IMAGE,), **fields):
    return {"prompt": [1] + [PLACEHOLDER] * (images[-1].end - 1) + question, "images": list(images)} | fields


def started(**options):
    replica = SimulatedReplica(**options)
    replica.run_for(1)
    return replica


def with_image_stored(image=IMAGE, **options):
    replica = started(**options)
    replica.generate(**about([1, 1, 1], [image]))
    replica.flush()
    return replica


def calls_to(replica):
    rank, calls = replica.ranks[0], []
    send = rank.send
    rank.send = lambda work: calls.append(work) or send(work)
    return calls


def stored_tails(replica):
    return [key for key in replica.machine.objects if key[1] in replica.machine.span_tails]


@pytest.mark.parametrize("grid", [(1, 1), (1, 3), (2, 2), (3, 3), (5, 6)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write_policy": "write_back"},
        {"host_pages": 2, "host_ratio": 0},
        {"tp_size": 3, "one_head": True},
        {"step_tokens": 3, "prefetch_policy": "auto"},
    ],
)
def test_another_question_hits_the_store_through_the_images_last_token(grid, options):
    image = image_at(1, grid)
    replica = with_image_stored(image, **options)
    assert replica.generate(**about([2], [image])).cached == CachedTokens(storage=image.end)
    replica.settle()


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_device_pool_that_is_full_of_cached_pages_has_room_for_tails(policy):
    replica = started(write_policy=policy)
    for content in range(20):
        replica.generate(**about([1], [image_at(1, (3, 3), content)]))
    replica.flush()
    assert len(stored_tails(replica)) == 20


def test_the_tail_is_not_fetched_when_a_pool_or_a_whole_page_has_its_tokens():
    replica = with_image_stored()
    calls = calls_to(replica)
    assert replica.generate(**about([1, 1, 1])).cached == CachedTokens(storage=12)
    assert replica.generate(**about([2])).cached == CachedTokens(device=10)
    asked = {name for call in calls if isinstance(call, Lookup | Fetch) for name in call.names}
    assert not asked & replica.machine.span_tails.keys()


def test_a_new_image_costs_no_more_lookups_than_new_text():
    replica = started()
    calls = calls_to(replica)
    replica.generate(**about([1]))
    assert sum(isinstance(call, Lookup) for call in calls) == 1


def test_a_queued_request_gets_the_tail_without_waiting_for_it():
    replica = with_image_stored(prefetch_policy="best_effort", running_requests=1)
    replica.submit([3], max_tokens=20)
    replica.run_for(0.01)
    assert replica.generate(**about([2])).cached == CachedTokens(storage=10)


@pytest.mark.parametrize(("threshold", "num_stored"), [(8, 2), (16, 0)])
def test_the_threshold_weighs_a_tail_as_its_whole_image(threshold, num_stored):
    replica = with_image_stored(
        store=StoreConfig(backend="simulated", tuning=StoreTuning(prefetch_threshold=threshold))
    )
    replica.generate(**about([1, 1, 1]))
    replica.settle()
    for node in replica.core.cache._tree.nodes()[3:]:  # The root and the image's whole pages stay.
        replica.core.cache._tiers.forget(node)
    assert replica.generate(**about([2])).cached == CachedTokens(device=8, storage=num_stored)


def test_auto_waits_for_a_tail_that_is_slower_to_fetch_than_a_page_is_to_compute():
    image = image_at(1, (20, 20))
    replica = with_image_stored(image, prefetch_policy="auto", device_pages=128, host_pages=256)
    calls, speeds = calls_to(replica), replica.machine.speeds
    speeds.store_call = 0.03
    assert replica.generate(**about([2], [image])).cached.storage == image.end
    assert [len(call.names) for call in calls if isinstance(call, Fetch)][-1] == 1


@pytest.mark.parametrize("policy", ["auto", "timeout", "wait_complete"])
def test_a_store_that_hangs_is_not_awaited_for_ever(policy):
    image = image_at(1, (1, 2))
    replica = with_image_stored(image, prefetch_policy=policy)
    replica.machine.faults.hang = 1
    reply = replica.generate(**about([2], [image]))
    assert reply.cached.total == 0
    assert reply.first_token_s < (5.1 if policy == "wait_complete" else 1.1)


@pytest.mark.parametrize("questions", [[[1]] * 3, [[1], [2], [3, 3, 3]]])
@pytest.mark.parametrize("options", [{}, {"store": None, "host_pages": 0}])
def test_requests_that_arrive_together_compute_an_image_once(questions, options):
    replica = started(**options)
    for question in questions:
        replica.submit(**about(question), max_tokens=5)
    replica.settle()
    assert sum(bool(chunk.images) for plan in replica.plans for chunk in plan.chunks) == 1


def test_selective_writes_put_the_tail_at_the_second_question():
    replica, stored = started(write_policy="write_through_selective"), []
    for question in [1], [2]:
        replica.generate(**about(question))
        replica.settle()
        stored.append(len(stored_tails(replica)))
    assert stored == [0, 1]


def test_a_drain_puts_the_tail_after_its_pages_and_routers_hear_only_of_those():
    replica, events = started(write_policy="write_back"), []
    replica.emit = events.append
    replica.send(WatchPages())
    replica.generate(**about([1]))
    calls = calls_to(replica)
    replica.send(Drain(5.0))
    replica.run_until(lambda: replica.is_dead)
    puts = [call for call in calls if isinstance(call, Put)]
    first, second, tail = [name for put in puts for name in put.names]
    assert [parent for put in puts for parent in put.parents] == [b"", first, second]
    assert tail in replica.machine.span_tails
    assert sum(len(unpack_keys(each.stored)) for each in events if isinstance(each, PageEvents)) == 2


def test_a_private_request_leaves_no_tail_and_an_erasure_takes_one_away():
    replica = started()
    replica.generate(**about([1], tenant="a", no_store=True))
    assert replica.settle().cache.device.cached == len(replica.machine.objects) == 0
    replica.generate(**about([1], tenant="a"))
    replica.call(ClearStore, "a")
    status = replica.settle()
    assert status.cache.device.cached == status.cache.host.cached == len(replica.machine.objects) == 0


@pytest.mark.parametrize("is_intact", [False, True])
def test_a_tail_that_is_damaged_or_not_finite_is_replaced(is_intact):
    replica = with_image_stored()
    [key] = stored_tails(replica)
    good, replica.machine.objects[key] = replica.machine.objects[key], ([[SPOILT] * 4] * 2, is_intact)
    assert replica.generate(**about([2])).cached.total == (0 if is_intact else 8)
    replica.settle()
    assert replica.machine.objects[key] == good


def test_only_the_last_image_to_end_in_a_page_has_a_tail():
    images = [image_at(1, (2, 2)), image_at(5, (1, 1)), image_at(6, (1, 1))]
    replica = started()
    replica.generate(**about([1], images))
    replica.flush()
    assert len(stored_tails(replica)) == 1
    assert replica.generate(**about([2], images)).cached == CachedTokens(storage=7)


def test_an_image_that_ends_the_prompt_leaves_a_tail_but_does_not_wait_for_one():
    replica = started()
    for question, num_stored in ([], 0), ([], 8), ([2], 10):
        assert replica.generate(**about(question)).cached == CachedTokens(storage=num_stored)
        replica.flush()


def test_a_request_that_needs_every_page_runs_without_a_tail():
    replica = started(device_pages=3)
    assert replica.generate(**about([1])).finish_reason == "length"
    assert replica.settle().num_preemptions == 0
