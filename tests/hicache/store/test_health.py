"""What a replica says of its store, on the real core under simulated time."""

import pytest

from spillover.hicache.transfers import Done, Fetch, Put
from spillover.workers.messages import Inspect
from tests.simulation.machine import Faults
from tests.simulation.replica import SimulatedReplica


def health_after(replica, seconds):
    for _ in range(seconds):
        replica.run_for(1)
        store = replica.call(Inspect).status.cache.store
    return "down" if not store.up else "degraded" if store.degraded else "up"


def test_an_idle_replica_learns_that_its_store_has_stopped_and_that_it_is_back():
    replica = SimulatedReplica()
    assert health_after(replica, 5) == "up"
    replica.machine.faults = Faults(down=True)
    assert health_after(replica, 10) == "down"
    replica.machine.faults = Faults()
    assert health_after(replica, 10) == "up"


def test_a_store_that_takes_no_put_is_degraded_until_it_takes_one():
    replica = SimulatedReplica()
    replica.machine.faults = Faults(partial_put=1.0)
    replica.generate([1] * 9)
    assert health_after(replica, 10) == "degraded"
    replica.machine.faults = Faults()
    replica.generate([2] * 9)
    assert health_after(replica, 1) == "up"


@pytest.mark.parametrize("kind", [Fetch, Put])
def test_a_store_that_fails_one_kind_of_call_is_degraded_until_it_is_mended_even_when_idle(kind):
    replica = SimulatedReplica()
    replica.generate([1] * 5)
    replica.flush()
    rank = replica.ranks[0]
    answer = rank._answer

    def fails(call):
        is_broken = isinstance(call, kind) or getattr(call, "runs_self_test", False)
        return Done(call.id, 0, "error") if is_broken else answer(call)

    rank._answer = fails
    replica.generate([1] * 9)
    assert {health_after(replica, 1) for _ in range(10)} == {"degraded"}
    rank._answer = answer
    assert health_after(replica, 5) == "up"


def test_a_store_that_had_no_room_as_it_came_up_does_not_stay_degraded_when_idle():
    replica = SimulatedReplica()
    rank = replica.ranks[0]
    deliver = rank.deliver
    rank.deliver = lambda done: deliver(Done(done.id, 0, "full"))
    assert health_after(replica, 5) == "degraded"
    rank.deliver = deliver
    assert health_after(replica, 5) == "up"
