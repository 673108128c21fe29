"""Routing for models with windows or a state, on real cores under simulated time."""

import random

import pytest

from spillover.hicache.groups import CacheLayout, State
from spillover.hicache.status import CachedTokens
from tests.cluster.router.test_routing import PAGE, assert_predicted, document, predicted_on, started
from tests.simulation.chat import Chat
from tests.simulation.groups import LAYOUTS
from tests.simulation.machine import Speeds
from tests.simulation.replica import STORE

pytestmark = pytest.mark.quick

STATE = CacheLayout(bounded=(State((), num_parts=3),))
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["window", "two-part window", "state", "both"])


def flush(cluster, tier="all"):
    for replica in cluster.replicas.values():
        replica.flush(tier)
    cluster.timeline.run_for(0.1)


def evict_part(cluster, replica_id, keeps_host):
    """Takes the first part of the deepest entry from the device, which leaves the entry's witness in place."""
    cache = cluster.replicas[replica_id].core.cache
    part = [node for node in cache._tree.nodes() if node.part and node.part.number == 0][-1]
    cache._tiers.drop(part, keeps_host)
    cluster.timeline.run_for(1)


@every_layout
def test_a_replica_with_a_checkpoint_beats_one_with_more_pages_and_none(layout):
    cluster, text = started(layout=layout), document(0, 40)
    cluster.replicas[0].generate(text)
    cluster.replicas[1].generate(text[: 10 * PAGE + 1])
    cluster.settle()
    flush(cluster, "device")  # A window's spares would otherwise let a hit end at any page.
    question = text[: 30 * PAGE] + document(1, 1)
    assert predicted_on(cluster, 0, question) == CachedTokens()
    assert_predicted(cluster.router.generate(question), 1, host=10 * PAGE)


@every_layout
def test_the_router_knows_the_tier_of_a_checkpoint(layout):
    cluster = started(layout=layout, num_replicas=1, store=STORE)
    assert_predicted(cluster.router.generate(document(0)), 0)
    cluster.settle()
    assert_predicted(cluster.router.generate(document(0)), 0, device=8 * PAGE)
    flush(cluster, "device")
    assert_predicted(cluster.router.generate(document(0)), 0, host=8 * PAGE)
    flush(cluster)
    assert_predicted(cluster.router.generate(document(0)), 0, storage=8 * PAGE)


@pytest.mark.parametrize(
    ("store", "keeps_host", "tiers"),
    [(None, True, {"device": 7, "host": 1}), (STORE, False, {"device": 7, "storage": 1}), (None, False, {})],
)
def test_an_entry_is_only_as_near_as_its_furthest_part(store, keeps_host, tiers):
    cluster = started(layout=STATE, num_replicas=1, store=store)
    cluster.router.generate([*document(0), 1, 2])
    cluster.settle()
    evict_part(cluster, 0, keeps_host)
    assert_predicted(cluster.router.generate(document(0)), 0, **{tier: num * PAGE for tier, num in tiers.items()})


@every_layout
@pytest.mark.parametrize("device_pages", [40, 400])
def test_every_hit_is_predicted_when_prompts_branch_and_pools_overflow(layout, device_pages):
    options = {"device_pages": device_pages, "host_pages": 2 * device_pages, "checkpoint_interval": 5 * PAGE}
    cluster, rng, prompts = started(layout=layout, **options), random.Random(0), [[]]
    for number in range(60):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.randint(0, 60)] + document(number, rng.randint(0, 4)))
        stream = cluster.router.generate(prompts[-1], max_tokens=rng.choice([1, 9]))
        assert stream.predicted.total == stream.cached.total
        cluster.timeline.run_for(0.5)
    assert sum(stream.cached.total > 0 for stream in cluster.streams) > 10


@every_layout
def test_a_burst_with_one_prefix_computes_it_once(layout):
    cluster = started(layout=layout, num_replicas=4)
    streams = [cluster.router.submit(document(0, 40)[:-1] + [each] * 5, 8) for each in range(5)]
    cluster.settle()
    for stream in streams[1:]:
        assert_predicted(stream, 0, device=40 * PAGE)


def test_conversations_under_one_system_prompt_keep_their_states_and_spread():
    cluster = started(layout=STATE, num_replicas=4, page_size=8, device_pages=800)
    chat = Chat(cluster, think_s=0.3)
    chat.start(num_conversations=32, num_turns=4)
    assert chat.finish().hit_share > 0.85
    assert max(chat.shares()) < 1.5


def test_a_request_goes_where_its_state_has_room():
    def chosen(num_parts):
        cluster = started(layout=CacheLayout(bounded=(State((), num_parts),)), device_pages=100)
        running = cluster.router.submit(document(0, 12), max_tokens=40)
        cluster.timeline.run_until(lambda: running.tokens)
        return cluster.router.submit(document(0, 12) + document(1, 1)).visits

    assert (chosen(num_parts=3), chosen(num_parts=35)) == ([0], [1])


@pytest.mark.parametrize(("num_parts", "leaves"), [(1, True), (150, False)])
def test_a_request_leaves_a_busy_replica_for_the_store_only_if_its_state_is_quick_to_fetch(num_parts, leaves):
    speeds = Speeds(store_page=0.00002, store_call=1e-4, copy=1e-4, jitter=False)
    layout = CacheLayout(bounded=(State((), num_parts),))
    cluster = started(layout=layout, store=STORE, speeds=speeds, device_pages=2000, host_pages=4000)
    cluster.router.generate(document(0, 10))
    cluster.settle()
    assert cluster.router.submit(document(0, 10) + document(1, 10)).visits == [0]
    assert cluster.router.submit(document(0, 10) + document(2, 1)).visits == [int(leaves)]
