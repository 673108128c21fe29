"""One seed of a cluster: random settings, then random traffic, kills, drains and faults, which then stop."""

import random

from msgspec.structs import replace

from spillover.cluster.router.core import SLICE_TOKENS
from spillover.workers.messages import ClearStore, Flush, SetStore
from tests.simulation.adapters import FOLDERS
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.draws import (
    Traffic,
    random_faults,
    random_options,
    random_speeds,
    random_store,
    random_tokens,
    with_groups,
)
from tests.simulation.machine import Faults

NUM_ACTIONS = 80


def simulate_cluster(seed, has_groups=False):
    rng = random.Random(f"cluster/{seed}")
    store = replace(random_store(rng), backend=rng.choice(["simulated", "file"]))
    folders = rng.choice([[], FOLDERS])
    cluster = SimulatedCluster(
        seed=seed,
        speeds=random_speeds(rng),
        num_replicas=rng.choice([1, 2, 4]),
        num_routers=rng.choice([1, 1, 2]),
        num_nodes=2,
        policy=rng.choice(["cache_aware"] * 8 + ["least_loaded", "round_robin"]),
        max_queued_requests=rng.choice([3, 1024, 1024, 1024]),
        failover_s=rng.choice([0.1, 300.0, 300.0, 300.0]),
        slice_tokens=rng.choice([1, SLICE_TOKENS]),
        adapters=folders,
        **(with_groups(rng, random_options(rng, store)) if has_groups else random_options(rng, store)),
    )
    traffic = Traffic(rng, rng.choice([0, 0.3]), folders)
    pause_s = rng.choice([0.002, 0.02, 0.2])
    for _ in range(NUM_ACTIONS):
        act_on_cluster(rng, cluster, store, traffic)
        cluster.timeline.run_for(rng.expovariate(1 / pause_s))
        cluster.assert_events_are_true()

    cluster.event_loss = 0.0
    cluster.set_faults(Faults())
    cluster.settle()
    return cluster


def act_on_cluster(rng, cluster, store, traffic):
    kinds = {"request": 70, "cancel": 6, "kill": 4, "drain": 3, "handover": 1, "router": 1}
    kinds |= {"loss": 4, "faults": 3, "replica": 4, "erase": 2, "poison": 0.5, "silence": 1, "reconnect": 1}
    kind = rng.choices(list(kinds), kinds.values())[0]
    router = rng.choice(cluster.routers)
    streaming = [stream.visits[-1] for stream in router.unfinished if stream.tokens]
    replica_id = rng.choice(streaming or list(cluster.replicas))
    if kind == "request":
        stop_after = rng.choice([None] * 7 + [1, 5, 10])
        traffic.submit(router, priority=rng.choice([-1, 0, 0, 1]), stop_after=stop_after)
    elif kind == "poison":
        traffic.submit(router, poison=rng.choice(["raises", "segfaults"]))
    elif kind == "cancel" and router.unfinished:
        router.cancel(*rng.choices(router.unfinished, k=rng.choice([1, 1, 3])))
    elif kind == "erase":
        cluster.erase(replica_id, rng.choice(["", "other"]))
    elif kind == "silence":
        router.silence(replica_id, rng.choice([0.05, 1.0]))
    elif kind == "reconnect":
        router.reconnect(replica_id)
    elif kind == "loss":
        cluster.event_loss = rng.choice([0, 0.02, 0.3, 1])
    elif kind == "kill":
        cluster.kill(replica_id)
    elif kind == "drain":
        cluster.drain(replica_id, rng.choice([0.01, 5.0]))
    elif kind == "handover":  # A long stream is drained from under, so that it may resume from the store.
        half = router.info.context_length // 2
        stream = router.submit(random_tokens(rng, half), half)
        cluster.timeline.run_until(lambda: stream.tokens or stream.finish_reason)
        if stream.visits:
            cluster.drain(stream.visits[-1])
    elif kind == "router":
        router.restart()
    elif kind == "faults":
        cluster.set_faults(random_faults(rng))
    elif kind == "replica":
        call = rng.choice([(Flush, True), (Flush, False), (SetStore, store), (SetStore, None), (ClearStore,)])
        cluster.replicas[replica_id].call(*call, wait=False)
