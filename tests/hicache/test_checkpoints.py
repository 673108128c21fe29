"""Windows and states in every tier, on the real core under simulated time. Pages have 4 tokens.

The fake ranks check every slot that a step reads, so each test also shows that its hits are right.
"""

import random

import pytest

from spillover.hicache.checkpoints.finder import Finder
from spillover.hicache.config import Hold
from spillover.hicache.groups import CacheLayout, State, Window
from spillover.hicache.names import Namespace, chain_seed, pack_part, page_name, page_names
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import ClearStore
from tests.simulation.draws import random_tokens
from tests.simulation.model import NUM_LAYERS, SPOILT
from tests.simulation.replica import REGEX, SimulatedReplica

pytestmark = pytest.mark.quick

WINDOW, STATE = Window((), size=9, num_parts=2), State((), num_parts=3)
LAYOUTS = {"window": (WINDOW,), "state": (STATE,), "both": (WINDOW, STATE)}
TEXT = random_tokens(random.Random(0), 400)

every_layout = pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)


def started(groups, **options):
    options = {"device_pages": 400, "host_pages": 800, "checkpoint_interval": 1000} | options
    replica = SimulatedReplica(layout=CacheLayout(bounded=groups), **options)
    replica.run_for(1)
    return replica


def fork(num_shared, turn=1):
    """A prompt that leaves the text after this many tokens."""
    return [*TEXT[:num_shared], (TEXT[num_shared] + turn) % 5, *[1] * 9]


def key_of(boundary, part, head=0):
    page = page_names(chain_seed(bytes(32), Namespace()), TEXT, 4)[boundary - 1]
    return "", page_name(page, pack_part(part)), head


def moved_pages(replica, direction):
    return replica.settle().cache.counters.transfers[direction].size_bytes >> 20


@every_layout
@pytest.mark.parametrize(
    "options",
    [{}, {"tp_size": 3, "one_head": True}, {"write_policy": "write_back"}, {"host_ratio": 0, "host_pages": 2}],
    ids=str,
)
def test_a_prompt_hits_from_each_tier(groups, options):
    replica = started(groups, **options)
    replica.generate(TEXT[:50])
    assert replica.generate(TEXT[:50]).cached == CachedTokens(device=48)
    if "host_ratio" not in options:
        replica.flush("device")
        assert replica.generate(TEXT[:50]).cached == CachedTokens(host=48)
    replica.flush()
    assert replica.generate(TEXT[:50]).cached == CachedTokens(storage=48)
    replica.settle()


@every_layout
@pytest.mark.parametrize("repeats_output", [True, False])
def test_each_turn_of_a_conversation_recomputes_at_most_a_page(groups, repeats_output):
    replica, rng, prompt, num_known = started(groups), random.Random(1), [], 0
    for turn in range(12):
        prompt += random_tokens(rng, rng.randint(1, 14))
        reply = replica.generate(list(prompt), rng.randint(1, 14))
        assert num_known - reply.cached.total <= 4
        # A template may drop the answer, and rewrite the tokens that asked for it.
        prompt = prompt + reply.tokens if repeats_output else prompt[:-2]
        num_known = len(prompt)
        replica.flush(["device", "all"][turn % 2])


@every_layout
def test_a_fork_gets_a_checkpoint_once_it_has_been_seen(groups):
    replica = started(groups, checkpoint_interval=16)
    replica.generate(TEXT[:100])
    replica.flush()
    second = replica.generate(fork(43))
    assert (second.cached.total, second.outputs[0].shortfall.unresumed.paged_tokens) == (32, 40)
    replica.flush()
    assert replica.generate(fork(43, turn=2)).cached == CachedTokens(storage=40)
    assert replica.settle().cache.counters.unresumed_tokens == 8


@every_layout
@pytest.mark.parametrize("was_seen", [False, True])
def test_prompts_that_arrive_together_compute_their_shared_prefix_once(groups, was_seen):
    replica = started(groups)
    if was_seen:
        replica.generate(TEXT[:200])
        replica.flush("device")
    replies = [replica.submit(fork(81, turn)) for turn in (1, 2, 3, 4)]
    replica.settle()
    assert sorted(reply.cached.total for reply in replies) == [0, 80, 80, 80]


def test_a_window_hits_at_any_page_while_the_device_has_room_for_its_spares():
    replica = started((WINDOW,))
    replica.generate(TEXT[:101])
    assert moved_pages(replica, "offload") == 25 + 3 * 2  # The prompt ends so soon after a boundary that it keeps two.
    assert replica.generate(fork(43)).cached == CachedTokens(device=40)


def test_spares_never_push_another_prompt_out():
    replica = started((WINDOW,), device_pages=80, host_pages=0, store=None, step_tokens=8)
    replica.generate(TEXT[:51])
    replica.generate(TEXT[200:351])
    assert replica.generate(TEXT[:51]).cached.total == 48


def test_a_hit_fetches_only_the_window():
    replica = started((WINDOW,))
    replica.generate(TEXT[:203])
    replica.flush()
    assert replica.generate(TEXT[:203]).cached.storage == 200
    assert moved_pages(replica, "fetch") == 50 + 2 * 2


@every_layout
def test_a_request_runs_in_the_fewest_pages_that_its_layout_names(groups):
    layout = CacheLayout(bounded=groups)
    replica = started(groups, device_pages=layout.num_pages(200, 4))
    assert replica.info.context_length == 200 > 4 * layout.num_bounded_pages(200, 4)
    assert len(replica.generate(TEXT[:170], 30).tokens) == 30
    assert replica.settle().num_preemptions == 0


@pytest.mark.parametrize("fault", ["missing", "damaged"])
@pytest.mark.parametrize("part", range(5))
def test_a_store_that_lacks_one_object_gives_a_shorter_hit_and_is_mended(part, fault):
    replica = started(LAYOUTS["both"], checkpoint_interval=16, tp_size=2)
    replica.generate(TEXT[:47])
    replica.flush()
    layers, _ = replica.machine.objects.pop(key := key_of(11, part, head=1))
    if fault == "damaged":
        replica.machine.objects[key] = layers, False
    assert replica.generate(TEXT[:47]).cached.total == 32
    replica.flush()
    assert replica.generate(TEXT[:47]).cached.total == 44


def test_a_store_with_no_whole_checkpoint_gives_no_hit():
    replica = started((STATE,), checkpoint_interval=4)
    replica.generate(TEXT[:47])
    replica.flush()
    for boundary in range(1, 12):
        del replica.machine.objects[key_of(boundary, 0)]
    assert replica.generate(TEXT[:47]).cached.total == 0


def test_a_checkpoint_that_makes_nan_is_replaced():
    replica = started((STATE,))
    replica.generate(TEXT[:47])
    replica.flush()
    replica.machine.objects[key_of(11, 1)] = [[SPOILT] * 4] * NUM_LAYERS, True
    assert replica.generate(TEXT[:90]).finish_reason == "length"
    replica.flush()
    assert replica.generate(TEXT[:47]).cached.total == 44
    assert replica.settle().num_healed == 1


@every_layout
def test_a_checkpoint_is_fetched_while_its_request_queues(groups):
    replica = started(groups, running_requests=1, prefetch_policy="best_effort")
    replica.generate(TEXT[:50])
    replica.flush()
    replica.submit([2], 100)
    assert replica.generate(TEXT[:50]).cached == CachedTokens(storage=48)


@every_layout
def test_a_preempted_request_goes_on_from_its_last_page(groups):
    replica = started(groups, device_pages=CacheLayout(bounded=groups).num_pages(100, 4) + 12)
    for start in (0, 100):
        replica.submit(TEXT[start : start + 10], 90)
    num_preemptions = replica.settle().num_preemptions
    assert 0 < replica.machine.num_tokens_computed - 2 * 99 + 1 <= 4 * num_preemptions
    assert num_preemptions


def test_a_late_mask_costs_a_state_no_more_than_its_page():
    replica = started((STATE,))
    replica.submit(TEXT[200:210], 200)
    replica.machine.speeds.mask = 0.2
    assert replica.generate(TEXT[:50], 10, constraint=REGEX).tokens
    assert replica.machine.num_late_masks
    assert replica.settle().num_preemptions == 0


@every_layout
@pytest.mark.parametrize("eviction_policy", ["learned", "lru"])
def test_a_hold_keeps_a_checkpoint_where_it_ends(groups, eviction_policy):
    replica = started(groups, device_pages=100, host_pages=0, store=None, eviction_policy=eviction_policy)
    replica.generate(TEXT[:60], holds=[Hold(42, 300.0)])
    for start in range(100, 300, 10):
        replica.generate(TEXT[start : start + 90])
    assert replica.generate(fork(42)).cached.total == 40


@pytest.mark.parametrize("eviction_policy", ["learned", "lru"])
def test_a_shared_checkpoint_lasts_while_conversations_use_the_pages_before_it(eviction_policy):
    replica = started((STATE,), device_pages=150, host_pages=0, store=None, eviction_policy=eviction_policy)
    prompts = [fork(40, turn) for turn in (1, 2)]
    for turn in range(160):  # Their own old checkpoints fill the pool several times.
        prompts[turn % 2] += replica.generate(list(prompts[turn % 2]), 2).tokens
    assert replica.generate(fork(40, turn=3)).cached.total == 40


@every_layout
@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("crowd", ["intervals", "past turns"])
def test_fallback_checkpoints_do_not_push_a_waiting_conversation_out(groups, tier, crowd):
    pools = {"device_pages": 150, "host_pages": 0} if tier == "device" else {"device_pages": 100, "host_pages": 150}
    replica = started(groups, store=None, checkpoint_interval=4 if crowd == "intervals" else 1000, **pools)
    replica.generate(TEXT[:47])
    for end in [399] if crowd == "intervals" else range(155, 400, 4):
        replica.generate(TEXT[150:end])
    assert replica.generate(TEXT[:47]).cached.total == 44


def test_the_latest_fallbacks_stay_in_a_full_pool_and_one_that_hits_stays_for_good():
    replica = started((STATE,), device_pages=150, host_pages=0, store=None, checkpoint_interval=16)
    for start in range(100, 300, 20):
        replica.generate(TEXT[start : start + 99])
    replica.generate(TEXT[:60])
    replica.generate(TEXT[300:331])
    assert replica.generate(fork(34)).cached.total == 32
    replica.generate(TEXT[90:290])
    assert replica.generate(fork(34, turn=2)).cached.total == 32


@every_layout
def test_the_selective_policy_writes_a_new_checkpoint_on_pages_that_were_used_twice(groups):
    replica = started(groups, write_policy="write_through_selective")
    replica.generate(TEXT[:100])
    replica.generate(fork(43))
    replica.flush()
    assert replica.generate(fork(43, turn=2)).cached == CachedTokens(storage=40)


def test_the_selective_policy_keeps_the_only_checkpoint_that_each_conversation_has_written():
    replica = started((STATE,), device_pages=40, host_pages=100, store=None, write_policy="write_through_selective")
    starts = range(0, 300, 30)
    for start in starts:
        replica.generate(TEXT[start : start + 19])
        replica.generate(TEXT[start : start + 27])
    for start in range(5, 300, 30):  # These fill the host pool, and would evict any fallback past its share.
        replica.generate(TEXT[start : start + 7])
        replica.generate(TEXT[start : start + 7])
    replica.flush("device")
    assert replica.generate(TEXT[starts[4] : starts[4] + 30]).cached.total == 16


def test_a_request_that_waits_for_anothers_checkpoint_does_not_search_on_every_step(monkeypatch):
    replica = started((STATE,), store=None, checkpoint_interval=4000, step_tokens=30)
    replica.generate(TEXT[:400])
    searches, choose = [], Finder._choose
    monkeypatch.setattr(Finder, "_choose", lambda finder: searches.append(finder) or choose(finder))
    replica.submit(fork(381))
    replies = [replica.submit(fork(381, turn)) for turn in (2, 3)]
    replica.settle()
    assert [reply.cached.total for reply in replies] == [380, 380]
    assert len(searches) <= 3 * 3


@every_layout
def test_erasing_a_tenant_takes_its_checkpoints_too(groups):
    replica = started(groups)
    replica.generate(TEXT[:50], tenant="leaver")
    replica.settle()
    replica.call(ClearStore, "leaver")
    status = replica.settle().cache
    assert (status.device.cached, status.host.cached, status.device.checkpoints, replica.machine.objects) == (
        0,
        0,
        0,
        {},
    )


@every_layout
def test_a_request_that_stores_nothing_leaves_no_checkpoint(groups):
    replica = started(groups)
    replica.generate(TEXT[:50], 10, no_store=True)
    assert replica.settle().cache.device.cached == 0
