from statistics import median

import pytest

from spillover.cluster.router.index import PageIndex
from spillover.hicache.journal import Journal
from spillover.hicache.pools.pool import Pool
from spillover.workers.scheduler.scheduler import Scheduler
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.machine import Sabotage, WrongKVError
from tests.simulation.replica import STORE
from tests.simulation.run import simulate, simulate_cluster

SEEDS = range(150)
CLUSTER_SEEDS = range(80)


def test_a_quick_set_of_seeds_passes_and_reaches_every_path():
    results = [simulate(seed) for seed in SEEDS]
    counters = [status.cache.counters for _, status in results]
    replies = [reply for replica, _ in results for reply in replica.replies.values()]
    assert {direction for each in counters for direction in each.transfers} == {"offload", "load", "put", "fetch"}
    assert {reason for each in counters for reason in each.storage_errors} >= {"damaged", "full", "error", "timeout"}
    assert {reason for each in counters for reason in each.skipped_fetches} >= {"deadline", "slower", "store_down"}
    assert {reason for each in counters for reason in each.dropped_writes} >= {"evicted", "queue_full", "detached"}
    assert {reply.finish_reason for reply in replies} == {"stop", "length", "abort"}
    assert any(status.num_preemptions for _, status in results)
    assert any(reply.is_non_finite for reply in replies)
    assert any(status.num_healed > status.num_non_finite for _, status in results)
    assert any(answer.num_erased for replica, _ in results for answer in replica.answers.values())
    probed = [answer.probed for replica, _ in results for answer in replica.answers.values() if answer.probed]
    assert any(each.was_preempted for each in probed)
    assert any(each.cached.storage for each in probed)
    for tier in ("device", "host", "storage"):
        assert any(reply.cached and getattr(reply.cached, tier) for reply in replies)


def test_a_seed_replays_exactly():
    first, second = ([reply.token_times for reply in simulate(3)[0].replies.values()] for _ in range(2))
    assert first == second


def test_a_quick_set_of_cluster_seeds_passes_and_reaches_every_path():
    clusters = [simulate_cluster(seed) for seed in CLUSTER_SEEDS]
    streams = [stream for cluster in clusters for stream in cluster.streams]
    assert {how for cluster in clusters for how in cluster.stops} == {"killed", "drained"}
    assert any(router.num_gaps for cluster in clusters for router in cluster.routers)
    assert any(cached.storage for stream in streams for cached in stream.resumed)
    assert any(len(stream.visits) > 2 and stream.finish_reason == "length" for stream in streams)
    for tier in ("device", "host", "storage"):
        assert any(stream.predicted and getattr(stream.predicted, tier) for stream in streams)

    def wait_s(priority):
        return median(each.first_token_s for each in streams if each.tokens and each.command.priority == priority)

    assert wait_s(1) < wait_s(0) < wait_s(-1)


@pytest.mark.parametrize(("stop", "num_lost"), [("drain", 8), ("kill", 16)])
def test_a_stream_resumes_from_the_store_with_little_to_compute_again(stop, num_lost):
    cluster = SimulatedCluster(store=STORE, device_pages=40)
    stream = cluster.router.submit([1, 2, 3, 4] * 10, max_tokens=100)
    cluster.timeline.run_until(lambda: len(stream.tokens) == 50)
    getattr(cluster, stop)(stream.visits[0])
    cluster.settle()
    assert len(stream.tokens) == 100
    assert stream.resumed[0].storage >= 40 + 50 - num_lost


def test_a_cluster_seed_replays_exactly():
    first, second = ([(each.visits, each.first_token_s) for each in simulate_cluster(3).streams] for _ in range(2))
    assert first == second


def assert_a_cluster_seed_fails(message):
    with pytest.raises(AssertionError, match=message):
        list(map(simulate_cluster, CLUSTER_SEEDS))


def test_an_index_that_ignores_gaps_does_not_converge(monkeypatch):
    apply = PageIndex.apply
    monkeypatch.setattr(PageIndex, "apply", lambda *args: apply(*args) or True)
    assert_a_cluster_seed_fails("did not converge")


def test_a_journal_that_misses_evictions_is_noticed(monkeypatch):
    note = Journal.note_moved
    monkeypatch.setattr(Journal, "note_moved", lambda journal, node: node.is_hole or note(journal, node))
    assert_a_cluster_seed_fails("the events are wrong|did not converge")


def assert_wrong_kv_is_noticed(sabotage=None):
    for seed in SEEDS:
        try:
            simulate(seed, sabotage)
        except WrongKVError:
            return
        except (AssertionError, KeyError, IndexError, StopIteration):  # Broken books can fail a seed first.
            continue
    pytest.fail("no seed read wrong KV")


def test_without_the_layer_wait_a_step_reads_wrong_kv():
    assert_wrong_kv_is_noticed(Sabotage(layer_wait=True))


def test_without_the_checksum_a_step_reads_wrong_kv():
    assert_wrong_kv_is_noticed(Sabotage(checksum=True))


def test_without_the_finite_check_a_request_gets_a_wrong_token():
    with pytest.raises(AssertionError, match=r"a wrong token|wrong KV"):
        [simulate(seed, Sabotage(finite_check=True)) for seed in SEEDS]


def test_if_a_chunk_that_is_not_finite_is_published_a_step_reads_wrong_kv(monkeypatch):
    spoil = Scheduler._spoil

    def publish_first(scheduler, request):
        scheduler._cache.confirm(request.lease, min(request.num_scheduled, len(request.tokens)))
        return spoil(scheduler, request)

    monkeypatch.setattr(Scheduler, "_spoil", publish_first)
    assert_wrong_kv_is_noticed()


def test_without_the_fence_on_transfers_a_step_reads_wrong_kv(monkeypatch):
    monkeypatch.setattr(Pool, "begin_transfer", lambda pool, page: None)
    monkeypatch.setattr(Pool, "end_transfer", lambda pool, page: None)
    assert_wrong_kv_is_noticed()


def test_without_the_fence_on_steps_a_step_reads_wrong_kv(monkeypatch):
    stop = Scheduler._stop

    def free_its_last_page_at_once(scheduler, request):
        pages, pool = request.lease.pages, scheduler._cache.tiers.device
        if request.num_steps and pages[-1].node is None:
            pool.release(pages.pop())
            request.lease.publishes = False
        stop(scheduler, request)

    monkeypatch.setattr(Scheduler, "_stop", free_its_last_page_at_once)
    assert_wrong_kv_is_noticed()
