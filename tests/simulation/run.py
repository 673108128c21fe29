"""Seeded fault simulation: a random replica, and then a random cluster, under random traffic and faults that then stop.
Then tenants flood a replica, which must share itself fairly, and updates roll through a cluster.

python -m tests.simulation.run 10000           seeds 0 to 9999
python -m tests.simulation.run 10000 --groups  only their replicas and clusters whose models have windows or a state
python -m tests.simulation.run --seed 42       replays one
"""

import argparse
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.cluster_seeds import simulate_cluster
from tests.simulation.cluster_updates import simulate_updates
from tests.simulation.replica_seeds import simulate
from tests.simulation.tenant_seeds import simulate_tenants

GROUPED = [partial(simulate, has_groups=True), partial(simulate_cluster, has_groups=True)]
SIMULATIONS = [simulate, simulate_cluster, simulate_tenants, simulate_updates, *GROUPED]


def failure_of(simulations, seed):
    try:
        for simulation in simulations:
            simulation(seed)
    except Exception:
        return traceback.format_exc()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("num_seeds", type=int, nargs="?", default=10_000)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--groups", action="store_true")
    args = parser.parse_args()
    seeds = range(args.num_seeds) if args.seed is None else [args.seed]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        texts = pool.map(partial(failure_of, GROUPED if args.groups else SIMULATIONS), seeds, chunksize=20)
        failures = {seed: text for seed, text in zip(seeds, texts, strict=True) if text}
    for seed, text in list(failures.items())[:3]:
        print(f"seed {seed}:\n{text}")
    print(f"{len(seeds) - len(failures)} seeds passed, {len(failures)} failed", *list(failures)[:20])
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
