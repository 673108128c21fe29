"""Hit rates under each eviction policy, on made-up traffic replayed one request at a time through the real cache.

    python -m benchmarks.eviction

`spillover plan` does the same for a recorded trace.
"""

from typing import get_args

from spillover.hicache.config import EvictionPolicy
from tests.hicache.pools.traffic import WORKLOADS, hit_rate

if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        prompts = workload(12_000)
        for num_pages in 500, 2000, 8000:
            rates = [f"{each} {hit_rate(prompts, num_pages, each):6.1%}" for each in get_args(EvictionPolicy)]
            print(f"{name:14} {num_pages:5} pages:", *rates, sep="  ")
    for earlier, later in ("scan", "shift"), ("loop", "chat"), ("chat", "shift"):
        after, prompts = WORKLOADS[earlier](3000), WORKLOADS[later](3000)
        rates = [f"{each} {hit_rate(prompts, 2000, each, after=after):6.1%}" for each in get_args(EvictionPolicy)]
        print(f"{later} after {earlier}, 2000 pages:", *rates, sep="  ")
