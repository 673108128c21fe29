"""A probe, the replica's part in `spillover verify`: it runs one prompt, digests its pages and moves them to one tier.

The scheduler sees an ordinary request, and only the pages under the probe's own salt are moved. A probe holds no page
while it waits, so it cannot starve other requests, and they may evict its pages at any time.
"""

from collections.abc import Generator

from spillover.clock import Clock
from spillover.hicache.cache import Cache, Lease
from spillover.workers.logprobs import PackedLogprobs
from spillover.workers.messages import Output, Probe, Probed
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler


class ProbeRun:
    def __init__(self, call: Probe, scheduler: Scheduler, cache: Cache, clock: Clock) -> None:
        self.call_id = call.call_id
        self._call = call
        self._cache = cache
        self._clock = clock
        self._output: Output | None = None
        scheduler.add(call.command)
        request = scheduler.requests[call.call_id]
        cache.admin.insist_on_store(request.lease)
        self.steps = self._run(request, request.lease)  # The core resumes this on each turn, before it plans a step.

    @property
    def error(self) -> str:
        return (self._output and self._output.error) or "the probe was aborted"

    def take_output(self, outputs: list[Output]) -> list[Output]:
        """Keeps the probe's own output, and returns the others."""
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
        digests = yield from self._cache.admin.probe(request.lease, num_pages, self._call.leave_in)
        logprobs = [entry.chosen for entry in PackedLogprobs(output.prompt_logprobs) if entry]
        return Probed(output.cached, logprobs, digests, seconds, was_preempted=request.lease is not first_lease)
