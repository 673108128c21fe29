import pytest
from msgspec.structs import replace

from spillover.cluster.router import core
from spillover.cluster.router.admission import OverloadedError
from spillover.cluster.router.core import AdmittedRequest, CrashError, RouterCore
from spillover.cluster.router.index import PageIndex
from spillover.errors import NonFiniteError, ReplicaError, RequestError
from spillover.hicache.journal import Journal
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.cluster_seeds import simulate_cluster
from tests.simulation.groups import LAYOUTS
from tests.simulation.replica import STORE

pytestmark = pytest.mark.quick

CLUSTER_SEEDS = range(80)


def test_a_quick_set_of_cluster_seeds_passes_and_reaches_every_path():
    clusters = [simulate_cluster(seed) for seed in CLUSTER_SEEDS]
    streams = [stream for cluster in clusters for stream in cluster.streams]
    assert {how for cluster in clusters for how in cluster.stops} == {"killed", "drained", "failed"}
    assert any(router.num_gaps for cluster in clusters for router in cluster.routers)
    assert any(cached.storage for stream in streams for cached in stream.resumed)
    assert any(len(stream.visits) > 2 and stream.finish_reason == "length" for stream in streams)
    assert any(stream.command.images and stream.command.namespace.adapter and stream.resumed for stream in streams)
    errors = {type(stream.error) for stream in streams if stream.error}
    assert errors == {
        RequestError,
        OverloadedError,
        CrashError,
        NonFiniteError,
        ReplicaError,
    }  # The last is a deadline.
    assert {stream.poison for stream in streams if isinstance(stream.error, CrashError)} >= {"raises", "segfaults"}
    assert any(stream.was_suspect and stream.finish_reason == "length" for stream in streams)
    assert any(stream.is_erased and stream.resumed for stream in streams)
    assert any(len(stream.tokens) == stream.stop_after and stream.resumed for stream in streams)
    for tier in ("device", "host", "storage"):
        assert any(stream.predicted and getattr(stream.predicted, tier) for stream in streams)


def test_cluster_seeds_pass_with_windows_and_states():
    clusters = [simulate_cluster(seed, has_groups=True) for seed in CLUSTER_SEEDS[:20]]
    streams = [stream for cluster in clusters for stream in cluster.streams]
    assert {how for cluster in clusters for how in cluster.stops} >= {"killed", "drained"}
    assert any(stream.resumed for stream in streams)
    for tier in ("device", "host", "storage"):
        assert any(stream.predicted and getattr(stream.predicted, tier) for stream in streams)


def test_queued_requests_are_served_by_priority():
    cluster = SimulatedCluster(num_replicas=1, running_requests=1)
    router = cluster.routers[0]
    router.submit([1], 20)
    low, plain, high = (router.submit([2, 3 + priority], 5, priority=priority) for priority in (-1, 0, 1))
    cluster.settle()
    assert high.first_token_s < plain.first_token_s < low.first_token_s


@pytest.mark.parametrize(("stop", "num_lost"), [("drain", 8), ("kill", 16)])
def test_a_stream_resumes_from_the_store_with_little_to_compute_again(stop, num_lost):
    cluster = SimulatedCluster(store=STORE, device_pages=40)
    stream = cluster.router.submit([1, 2, 3, 4] * 10, max_tokens=100)
    cluster.timeline.run_until(lambda: len(stream.tokens) == 50)
    getattr(cluster, stop)(stream.visits[0])
    cluster.settle()
    assert len(stream.tokens) == 100
    assert stream.resumed[0].storage >= 40 + 50 - num_lost


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("stop", "num_resumed"), [("drain", 80), ("kill", 36)])
def test_a_stream_resumes_from_its_last_checkpoint_in_the_store(layout, stop, num_resumed):
    """A drain leaves one where the stream stopped. After a kill, the last is in its prompt."""
    cluster = SimulatedCluster(store=STORE, device_pages=50, host_pages=100, layout=layout)
    stream = cluster.router.submit([1, 2, 3, 4] * 10, max_tokens=100)
    cluster.timeline.run_until(lambda: len(stream.tokens) == 50)
    getattr(cluster, stop)(stream.visits[0])
    cluster.settle()
    assert len(stream.tokens) == 100
    assert stream.resumed[0].storage >= num_resumed


def test_a_cluster_seed_replays_exactly():
    first, second = ([(each.visits, each.first_token_s) for each in simulate_cluster(3).streams] for _ in range(2))
    assert first == second


def assert_a_cluster_seed_fails(message):
    with pytest.raises(AssertionError, match=message):
        list(map(simulate_cluster, CLUSTER_SEEDS))


def test_a_resumed_stream_that_repeats_a_token_is_noticed(monkeypatch):
    next_command = AdmittedRequest.next_command

    def resume_one_token_early(request, request_id):
        return replace(next_command(request, request_id), output=request.output[:-1])

    monkeypatch.setattr(AdmittedRequest, "next_command", resume_one_token_early)
    assert_a_cluster_seed_fails("a token was lost or repeated")


def test_a_resumed_stream_that_loses_a_token_is_noticed(monkeypatch):
    accept = RouterCore.accept

    def swallow_the_first_token_after_a_failover(router, output):
        attempt = accept(router, output)
        return None if attempt and attempt.num_outputs == 1 < len(attempt.request.output) else attempt

    monkeypatch.setattr(RouterCore, "accept", swallow_the_first_token_after_a_failover)
    assert_a_cluster_seed_fails("a token was lost or repeated")


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "message"),
    [
        (RouterCore, "erase", lambda router, tenant: None, "an erased tenant's request may store pages"),
        (RouterCore, "_may_run", lambda router, request: router._ready, "two suspects|on the last replica"),
        (core, "_STRIKES_TO_FAIL", 3, "given up too soon"),
        (core, "_STRIKES_TO_FAIL", 5, "not given up"),
    ],
)
def test_a_router_that_breaks_a_rule_of_failover_is_noticed(monkeypatch, owner, name, sabotage, message):
    monkeypatch.setattr(owner, name, sabotage)
    assert_a_cluster_seed_fails(message)


def test_an_index_that_ignores_gaps_does_not_converge(monkeypatch):
    apply = PageIndex.apply
    monkeypatch.setattr(PageIndex, "apply", lambda *args: apply(*args) or True)
    assert_a_cluster_seed_fails("did not converge")


def test_a_journal_that_misses_evictions_is_noticed(monkeypatch):
    note = Journal.note_moved
    monkeypatch.setattr(Journal, "note_moved", lambda journal, node: node.is_hole or note(journal, node))
    assert_a_cluster_seed_fails("the events are wrong|did not converge")
