"""Seeded fault simulation: a random replica under random traffic and faults, which then stop.

python -m tests.simulation.run 10000      seeds 0 to 9999
python -m tests.simulation.run --seed 42  replays one
"""

import argparse
import os
import random
import traceback
from concurrent.futures import ProcessPoolExecutor

from spillover.hicache.config import StoreConfig, StoreTuning
from spillover.workers.messages import Abort, ClearStore, Flush, SetStore
from tests.simulation.machine import VOCAB_SIZE, Faults, Machine, Sabotage, Speeds
from tests.simulation.replica import SimulatedReplica

NUM_ACTIONS = 80


def simulate(seed, sabotage=None):
    rng = random.Random(seed)
    speeds = Speeds(
        copy=rng.choice([0.0005, 0.005, 0.05]),
        store_call=rng.choice([0.0005, 0.005, 0.05]),
        store_page=rng.choice([0.0001, 0.01]),
    )
    machine = Machine(seed, speeds, sabotage or Sabotage())
    store = random_store(rng)
    replica = random_replica(rng, machine, store)
    history = [([], "")]
    pause_s = rng.choice([0.002, 0.02, 0.2])
    for _ in range(NUM_ACTIONS):
        act(rng, replica, store, history)
        replica.run_for(rng.expovariate(1 / pause_s))

    machine.faults = Faults()
    replica.settle()
    replica.generate(random_tokens(rng, replica.info.context_length - 1))  # It needs every page.
    return replica, replica.settle()


def random_store(rng):
    tuning = StoreTuning(
        batch_size=rng.choice([1, 3, 16]),
        threads=rng.choice([1, 2, 4]),
        timeout_s=rng.choice([0.3, 5.0]),
        max_queued_reads=rng.choice([2, 1024]),
        max_queued_writes=rng.choice([4, 1024, 1024]),
        max_write_rate=rng.choice([0, 0, 1 << 34]),
        prefetch_threshold=rng.choice([0, 0, 8]),
        prefetch_timeout_base=rng.choice([0.01, 1.0]),
    )
    return StoreConfig(backend="simulated", tuning=tuning)


def random_replica(rng, machine, store):
    enabled = rng.random() > 0.03
    return SimulatedReplica(
        machine=machine,
        tp_size=rng.choice([1, 2, 3]),
        one_head=rng.random() < 0.3,
        device_pages=rng.choice([2, 6, 12, 40]),
        host_pages=rng.choice([1, 4, 16, 80]) if enabled else 0,
        page_bytes=rng.choice([1 << 20, 100 << 20]),  # loads overlap the step, or park their request
        step_tokens=rng.choice([3, 16, 64]),
        running_requests=rng.choice([1, 4, 16]),
        plans_in_flight=rng.choice([1, 2, 2]),
        enabled=enabled,
        store=store if enabled and rng.random() > 0.1 else None,
        host_ratio=rng.choice([0, 2, 2, 2]),
        write_policy=rng.choice(["write_through", "write_through_selective", "write_back"]),
        prefetch_policy=rng.choice(["auto", "best_effort", "wait_complete", "timeout"]),
    )


def random_tokens(rng, length):
    return [rng.randrange(VOCAB_SIZE) for _ in range(length)]


def act(rng, replica, store, history):
    kind = rng.choices(["request", "abort", "faults", "flush", "store"], [70, 14, 6, 7, 3])[0]
    if kind == "request":
        submit(rng, replica, history)
    elif kind == "abort" and replica.replies:
        replica.send(Abort(rng.choice(list(replica.replies)[-5:])))
    elif kind == "faults":
        chances = {
            name: rng.choice([0, 0, 0.03, 0.3]) for name in ("error", "hang", "withhold", "damage", "partial_put")
        }
        replica.machine.faults = Faults(**chances, down=rng.random() < 0.15)
        if rng.random() < 0.1:
            replica.machine.objects.clear()
    elif kind == "flush":
        replica.call(Flush, device_only=rng.random() < 0.5, wait=False)
    elif kind == "store":
        call = rng.choice([(SetStore, store), (SetStore, store), (SetStore, None), (ClearStore,)])
        replica.call(*call, wait=False)


def submit(rng, replica, history):
    """Repeats, shortens or continues an earlier conversation, usually as the same tenant."""
    tokens, tenant = rng.choice(history)
    if rng.random() < 0.3:
        tokens = tokens[: rng.randint(0, len(tokens))]
    if rng.random() < 0.1:
        tenant = rng.choice(["", "other"])
    limit = replica.info.context_length
    prompt = (tokens + random_tokens(rng, rng.choice([0, 1, 4, 17])))[: limit - 1] or [1]
    max_tokens = min(rng.choice([1, 3, 12]), limit - len(prompt))
    reply = replica.submit(prompt, max_tokens, rng.random() < 0.5, tenant=tenant, no_store=rng.random() < 0.05)
    history.append((prompt, tenant))
    replica.timeline.at(replica.timeline.now + 0.2, lambda: history.append((prompt + reply.tokens, tenant)))


def failure_of(seed):
    try:
        simulate(seed)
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
