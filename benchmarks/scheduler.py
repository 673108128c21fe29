"""What a step costs the scheduler: taking in its result and planning the next, with 256 running requests.

    python -m benchmarks.scheduler

The real core runs with a full device pool, a full host pool and a router watching its pages, so that decodes publish,
offload and evict. The ranks answer at once. Times are the thread's own, the collection of garbage included.
"""

import random
import time
from collections import deque
from statistics import fmean, quantiles

from spillover.hicache.config import CacheConfig
from spillover.hicache.transfers import Done
from spillover.process import heap
from spillover.workers.messages import Command, Generate, ReplicaInfo, Sampling, WatchPages
from spillover.workers.plans import StepDone, StepPlan
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.step import SchedulerLimits

NUM_RUNNING = 256
NUM_STEPS = 2000
PAGE = 64


class Replica:
    def __init__(self, device_pages: int, host_pages: int) -> None:
        device, host = device_pages * PAGE, host_pages * PAGE
        info = ReplicaInfo(
            root=bytes(32),
            pids=[0],
            device="cpu",
            dtype="float32",
            vocab_size=2**17,
            context_length=device,
            page_size=PAGE,
            bytes_per_token=1,
            device_tokens=device,
            device_bytes=device,
            host_tokens=host,
            host_bytes=host,
            host_is_staging=False,
        )
        limits = SchedulerLimits(2**16, NUM_RUNNING, plans_in_flight=2, intake_tokens=2**30)
        self.core = Core(CacheConfig(), info, limits, frozenset())
        self._inbox: list[Command | StepDone | Done] = [WatchPages()]
        self._plans: deque[StepPlan] = deque()
        self._random = random.Random(0)
        self._filler = self._random.choices(range(2**17), k=2**16)

    def submit(self, num_tokens: int, max_tokens: int) -> None:
        prompt = self._random.choices(range(2**17), k=4) + self._filler[: num_tokens - 4]
        sampling = Sampling(max_tokens=max_tokens, seed=0)
        self._inbox.append(Generate(request_id=str(prompt[:4]), prompt=prompt, sampling=sampling))

    def step(self) -> float:
        """Returns the milliseconds that the core took."""
        if self._plans:
            plan = self._plans.popleft()
            self._inbox.append(StepDone(plan.id, [[plan.id] for chunk in plan.chunks if chunk.sampling]))
        inbox, self._inbox = self._inbox, []
        started_at = time.thread_time()
        turn = self.core.turn(time.monotonic(), inbox)
        took_s = time.thread_time() - started_at
        for work in turn.to_ranks:
            self._plans.append(work) if isinstance(work, StepPlan) else self._inbox.append(Done(work.id))
        return 1000 * took_s


def measure(context: int, idle_pages: int) -> str:
    device_pages = NUM_RUNNING * ((context + 2 * NUM_STEPS) // PAGE + 2)
    replica = Replica(device_pages, device_pages + idle_pages)
    scheduler = replica.core.scheduler
    while replica.core.cache.status().host.free:
        for _ in range(32):
            replica.submit(2048, max_tokens=1)
        replica.step()
    while scheduler.requests:
        replica.step()
    for index in range(NUM_RUNNING):  # Of unequal lengths, so that they do not all fill a page in the same step.
        replica.submit(context + index % PAGE, max_tokens=2 * NUM_STEPS)
    replica.step()
    while not all(request.has_begun for request in scheduler.requests.values()):
        replica.step()
    times_ms = [replica.step() for _ in range(NUM_STEPS)]
    assert len(scheduler.running) == NUM_RUNNING
    cuts = quantiles(times_ms, n=100)
    return (
        f"context {context:>6,}, {len(replica.core.cache._tree.nodes()):>9,} pages in the tree: "
        f"median {cuts[49]:.2f} ms, mean {fmean(times_ms):.2f}, p99 {cuts[98]:.2f}, worst {max(times_ms):.1f}"
    )


if __name__ == "__main__":
    heap.collect_only_on_growth()
    for case in (256, 1000), (32768, 1000), (256, 1_000_000):
        print(measure(*case), flush=True)
