"""A probe, the replica's part in `spillover verify`: runs one prompt, digests its pages, and moves them to one tier.

Pure. It is an ordinary request to the scheduler, and moves only the pages under its own salt. It holds no page while
it waits, so other traffic may evict them at any time, and it can never starve that traffic.
"""

from collections.abc import Generator, Iterator
from itertools import takewhile

from spillover.clock import Clock
from spillover.hicache.cache import Cache, Lease
from spillover.hicache.pools.tree import Node
from spillover.workers.logprobs import PackedLogprobs
from spillover.workers.messages import Output, Probe, Probed, Tier
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler

_WRITE_WAIT_S = 30.0


class ProbeRun:
    def __init__(self, call: Probe, scheduler: Scheduler, cache: Cache, clock: Clock) -> None:
        self.call_id = call.call_id
        self._call = call
        self._cache = cache
        self._clock = clock
        self._output: Output | None = None
        scheduler.add(call.command)
        request = scheduler.requests[call.call_id]
        request.lease.search.insist()
        self.steps = self._run(request, request.lease)  # to be resumed each turn, before a step is planned

    @property
    def error(self) -> str:
        return (self._output and self._output.error) or "the probe was aborted"

    def take_output(self, outputs: list[Output]) -> list[Output]:
        """Keeps its own, and returns the others."""
        self._output = next((output for output in outputs if output.request_id == self.call_id), self._output)
        return [output for output in outputs if output is not self._output]

    def _run(self, request: Request, first_lease: Lease) -> Generator[None, None, Probed | None]:
        """Yields while it waits. Returns None if the request was aborted."""
        while (output := self._output) is None:
            yield
        if output.cached is None or output.prompt_logprobs is None:
            return None
        seconds = self._clock.now - request.arrived_at

        # No step has been planned since the request ended, so the pages that it shared or published are still there.
        num_pages = max(0, request.command.sampling.prompt_logprobs_from - 1) // self._cache.page_size
        prefix = takewhile(lambda node: node.device, request.lease.path[1 : num_pages + 1])
        pages = [node.device for node in prefix if node.device]
        nodes = request.lease.path[:1]
        for node in nodes:
            nodes += node.children
        answers: list[list[list[int]]] = []
        self._cache.tiers.digest(pages, answers.append)
        while not answers:
            yield
        yield from self._move(nodes, self._call.leave_in)
        logprobs = [entry.chosen for entry in PackedLogprobs(output.prompt_logprobs) if entry]
        return Probed(output.cached, logprobs, answers[0], seconds, was_preempted=request.lease is not first_lease)

    def _move(self, nodes: list[Node], tier: Tier | None) -> Iterator[None]:
        tiers, deadline = self._cache.tiers, self._clock.now + _WRITE_WAIT_S
        if tier == "device":
            return
        if tier == "host":
            for node in nodes:
                tiers.offload(node)
        elif tier == "storage":
            tiers.put_next(nodes)

        def is_moving(node: Node) -> bool:
            if node.host is not None and (node.host.arriving if tier == "host" else node.host.transfers):
                return True
            return tier == "storage" and self._cache.link.up and node in tiers.backlog

        while any(map(is_moving, nodes)) and not self._clock.reached(deadline):
            yield
        # Ids are reused last in, first out, so in this order a load that copies nothing finds other pages' KV.
        for node in nodes:
            tiers.drop(node, keeps_host=tier == "host")
