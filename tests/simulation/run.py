"""Seeded fault simulation: a random replica, and then a random cluster, under random traffic and faults that then stop.

python -m tests.simulation.run 10000      seeds 0 to 9999
python -m tests.simulation.run --seed 42  replays one
"""

import argparse
import os
import random
import traceback
from concurrent.futures import ProcessPoolExecutor

from msgspec.structs import replace

from spillover.workers.messages import Abort, ClearStore, Flush, SetStore
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.draws import (
    random_faults,
    random_options,
    random_speeds,
    random_store,
    random_tokens,
    submit_random,
)
from tests.simulation.machine import Faults, Machine, Sabotage
from tests.simulation.replica import SimulatedReplica

NUM_ACTIONS = 80


def simulate(seed, sabotage=None):
    rng = random.Random(seed)
    machine = Machine(seed, random_speeds(rng), sabotage or Sabotage())
    store = random_store(rng)
    replica = SimulatedReplica(machine=machine, **random_options(rng, store))
    history = [([], "")]
    pause_s = rng.choice([0.002, 0.02, 0.2])
    for _ in range(NUM_ACTIONS):
        act(rng, replica, store, history)
        replica.run_for(rng.expovariate(1 / pause_s))

    machine.faults = Faults()
    replica.settle()
    replica.generate(random_tokens(rng, replica.info.context_length - 1))  # It needs every page.
    return replica, replica.settle()


def act(rng, replica, store, history):
    kind = rng.choices(["request", "abort", "faults", "flush", "store", "probe"], [70, 14, 6, 7, 3, 6])[0]
    if kind == "request":
        submit_random(rng, replica, history)
    elif kind == "abort" and replica.replies:
        replica.send(Abort(rng.choice(list(replica.replies)[-5:] + list(replica.probes)[-1:])))
    elif kind == "faults":
        replica.machine.faults = random_faults(rng)
        if rng.random() < 0.1:
            replica.machine.objects.clear()
    elif kind == "flush":
        replica.call(Flush, device_only=rng.random() < 0.5, wait=False)
    elif kind == "store":
        call = rng.choice([(SetStore, store), (SetStore, store), (SetStore, None), (ClearStore,), (ClearStore, "")])
        replica.call(*call, wait=False)
    elif kind == "probe":  # Unlike a real one, it may share its pages with requests and with other probes.
        tokens, tenant = rng.choice(history)
        prompt = (tokens + random_tokens(rng, 2))[: replica.info.context_length]
        num_pages = (len(prompt) - 2) // replica.info.page_size
        replica.probe(prompt, num_pages, rng.choice(["device", "host", "storage", None]), wait=False, tenant=tenant)


def simulate_cluster(seed):
    rng = random.Random(f"cluster/{seed}")
    store = replace(random_store(rng), backend=rng.choice(["simulated", "file"]))
    cluster = SimulatedCluster(
        seed=seed,
        speeds=random_speeds(rng),
        num_replicas=rng.choice([1, 2, 4]),
        num_routers=rng.choice([1, 1, 2]),
        num_nodes=2,
        policy=rng.choice(["cache_aware"] * 8 + ["least_loaded", "round_robin"]),
        **random_options(rng, store),
    )
    history = [([], "")]
    pause_s = rng.choice([0.002, 0.02, 0.2])
    for _ in range(NUM_ACTIONS):
        act_on_cluster(rng, cluster, store, history)
        cluster.timeline.run_for(rng.expovariate(1 / pause_s))
        cluster.assert_events_are_true()

    cluster.event_loss = 0.0
    cluster.set_faults(Faults())
    cluster.settle()
    return cluster


def act_on_cluster(rng, cluster, store, history):
    kinds = {"request": 70, "cancel": 6, "kill": 4, "drain": 3, "handover": 1, "router": 1}
    kinds |= {"loss": 4, "faults": 3, "replica": 5}
    kind = rng.choices(list(kinds), kinds.values())[0]
    router = rng.choice(cluster.routers)
    streaming = [stream.visits[-1] for stream in router.unfinished if stream.tokens]
    replica_id = rng.choice(streaming or list(cluster.replicas))
    if kind == "request":
        submit_random(rng, router, history, priority=rng.choice([-1, 0, 0, 1]))
    elif kind == "cancel" and router.unfinished:
        router.cancel(rng.choice(router.unfinished))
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
        cluster.drain(stream.visits[-1])
    elif kind == "router":
        router.restart()
    elif kind == "faults":
        cluster.set_faults(random_faults(rng))
    elif kind == "replica":
        clear = ClearStore, rng.choice([None, ""])
        call = rng.choice([(Flush, True), (Flush, False), (SetStore, store), (SetStore, None), clear])
        cluster.replicas[replica_id].call(*call, wait=False)


def failure_of(seed):
    try:
        simulate(seed)
        simulate_cluster(seed)
    except Exception:
        return traceback.format_exc()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("num_seeds", type=int, nargs="?", default=10_000)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    seeds = range(args.num_seeds) if args.seed is None else [args.seed]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = {
            seed: text for seed, text in zip(seeds, pool.map(failure_of, seeds, chunksize=20), strict=True) if text
        }
    for seed, text in list(failures.items())[:3]:
        print(f"seed {seed}:\n{text}")
    print(f"{len(seeds) - len(failures)} seeds passed, {len(failures)} failed", *list(failures)[:20])
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
