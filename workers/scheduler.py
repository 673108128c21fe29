"""Decides each step of a replica. Pure: it handles integers, and imports no torch, threads or clock.

There are no phases. A request has tokens whose KV is known and tokens whose KV is not, and a step spends one token
budget on closing those gaps: decodes first, then unfinished prefills, then new requests. A cache hit only makes the
gap smaller; preemption gives the pages to the cache and reopens it.

A step is planned before the previous one has finished, so a request may be in a step after it has stopped. It is
then *leaving*, and keeps its row and pages until its last step is done.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from spillover.hicache.cache import Cache, Lease, Match
from spillover.hicache.clock import Clock
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import FinishReason, Generate, Logprobs, Output
from spillover.workers.plans import LAST_SAMPLED, Chunk, StepDone, StepPlan

# A request with more of its prompt cached may pass the others near the head of the queue, until the head is this old.
_QUEUE_WINDOW = 8
_MAX_PASSED_OVER_S = 1.0
# Each level of priority counts as having waited this long already, so a request of any priority ages to the front.
SECONDS_PER_PRIORITY = 10.0


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_requests: int
    plans_in_flight: int


@dataclass(eq=False, slots=True)
class Request:
    command: Generate
    tokens: list[int]  # the prompt, then the output
    lease: Lease
    arrived_at: float
    cached: CachedTokens | None = None  # of its first run: a resumed request hits its own pages, which saves nothing
    queue_time_s: float | None = None
    is_finished: bool = False
    num_pending: int = 0  # tokens that steps in flight will sample
    num_steps: int = 0  # in flight
    # While it is running:
    row: int = -1
    num_scheduled: int | None = None  # tokens whose KV is computed or in flight; None until its first chunk
    num_pages_sent: int = 0

    @property
    def num_known(self) -> int:
        return len(self.tokens) + self.num_pending

    @property
    def place(self) -> tuple[bool, float]:
        """In the queue. A preempted request has a client watching it stall, and so has one from another replica."""
        is_new = self.queue_time_s is None and not self.command.output
        return is_new, self.arrived_at - self.command.priority * SECONDS_PER_PRIORITY

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.command.prompt)


@dataclass(slots=True)
class _Step:
    plan: StepPlan
    planned_at: float
    num_tokens: int = 0
    requests: list[Request] = field(default_factory=list)  # one for each chunk
    is_short_of_pages: bool = False


class Scheduler:
    def __init__(self, cache: Cache, limits: Limits, eos_token_ids: frozenset[int], clock: Clock) -> None:
        self.requests: dict[str, Request] = {}  # unfinished
        self.waiting: list[Request] = []  # by place
        self.running: dict[Request, None] = {}  # in order of admission
        self.leaving: set[Request] = set()
        self.num_preemptions = 0
        self._cache = cache
        self._limits = limits
        self._eos_token_ids = eos_token_ids
        self._clock = clock
        self._free_rows = list(reversed(range(limits.running_requests)))
        self._steps: deque[_Step] = deque()
        self._step_ids = count(1)
        self._last_step_done_at = 0.0

    @property
    def step_age_s(self) -> float:
        return self._clock.now - max(self._steps[0].planned_at, self._last_step_done_at) if self._steps else 0.0

    @property
    def queue_age_s(self) -> float:
        unbegun = (request.arrived_at for request in self.requests.values() if request.queue_time_s is None)
        return self._clock.now - next(unbegun, self._clock.now)

    def suspects(self) -> list[str]:
        """The requests of the oldest step. Decodes have been through other steps, so prefills are blamed first."""
        if not self._steps:
            return []
        requests = self._steps[0].requests
        untried = [request for request in requests if request.num_generated == len(request.command.output)]
        return [request.command.request_id for request in untried or requests]

    def add(self, command: Generate) -> None:
        tokens = command.prompt + command.output
        request = Request(command, tokens, self._open_lease(command, tokens), self._clock.now)
        self.requests[command.request_id] = request
        insort(self.waiting, request, key=attrgetter("place"))

    def abort(self, request_id: str) -> list[Output]:
        if request_id not in self.requests:
            return []
        self._finish(self.requests[request_id])
        return [Output(request_id, None, finish_reason="abort")]

    def plan(self) -> StepPlan | None:
        if len(self._steps) >= self._limits.plans_in_flight:
            return None
        step, num_preemptions = _Step(StepPlan(0, []), self._clock.now), self.num_preemptions
        for request in sorted(self.running, key=lambda request: request.num_scheduled != request.num_known - 1):
            if request in self.running:  # An earlier one may have preempted it.
                self._schedule(request, step)
        self._admit(step)
        self._cache.tiers.keep_headroom(len(self.running))
        if not step.requests:  # A preemption may have freed what an earlier request was waiting for.
            return self.plan() if self.num_preemptions > num_preemptions else None
        step.plan.id = next(self._step_ids)
        self._steps.append(step)
        return step.plan

    def finish_step(self, done: StepDone) -> list[Output]:
        """Takes the result of the oldest step, once every rank has finished it."""
        step = self._steps[0]
        if step.num_tokens - len(step.requests) >= self._cache.page_size:  # Smaller steps measure their overhead.
            self._cache.policy.prefill_s_per_token.add(self.step_age_s, step.num_tokens)
        self._steps.popleft()
        self._last_step_done_at = self._clock.now
        outputs = []
        samples = zip(done.tokens, done.logprobs, strict=True)
        for request, chunk in zip(step.requests, step.plan.chunks, strict=True):
            self._cache.confirm(request.lease, min(chunk.start + len(chunk.tokens), len(request.tokens)))
            if chunk.sampling is not None:
                token, logprobs = next(samples)
                request.num_pending -= 1
                if not request.is_finished:
                    outputs.append(self._accept(request, token, logprobs, done.embeddings.get(chunk.row)))
            request.num_steps -= 1
            if request in self.leaving and not request.num_steps:
                self._release(request)
        return outputs

    def _admit(self, step: _Step) -> None:
        if not self.waiting or step.is_short_of_pages:
            return
        promised = sum(map(self._num_pages_lacking, self.running))
        while self.waiting and self._free_rows and step.num_tokens < self._limits.step_tokens:
            request = self._next_in_line()
            if self._cache.num_pages_to_admit(request.lease) > self._cache.tiers.device.num_available - promised:
                return
            self.waiting.remove(request)
            self.running[request] = None
            request.row = self._free_rows.pop()
            self._schedule(request, step)
            if step.is_short_of_pages:
                return
            promised += self._num_pages_lacking(request)

    def _next_in_line(self) -> Request:
        head = self.waiting[0]
        if len(self.waiting) == 1 or self._clock.now - head.arrived_at > _MAX_PASSED_OVER_S:
            return head
        window = [
            request for request in self.waiting[:_QUEUE_WINDOW] if request.command.priority >= head.command.priority
        ]
        return max(window, key=lambda request: self._cache.num_pages_readable(request.lease))

    def _num_pages_lacking(self, request: Request) -> int:
        return max(0, -(-request.num_known // self._cache.page_size) - len(request.lease.pages))

    def _schedule(self, request: Request, step: _Step) -> None:
        """Adds as much of the request's gap to the step as the budget and the pool allow."""
        lease, start = request.lease, request.num_scheduled
        if start is None:
            while (match := self._cache.match(lease)) is Match.NO_ROOM:
                if not self._preempt_for(request, step):
                    return
            if request.cached is None and lease.is_matched:
                request.cached = lease.cached
            if match is Match.WAITING:
                return
            start = lease.cached.total
        end = min(request.num_known, start + self._limits.step_tokens - step.num_tokens)
        if end == start or request.num_generated + request.num_pending == request.command.sampling.max_tokens:
            return
        while not self._cache.grow(lease, end):
            if not self._preempt_for(request, step):
                return
        self._add_chunk(request, step, start, end)

    def _add_chunk(self, request: Request, step: _Step, start: int, end: int) -> None:
        lease = request.lease
        if request.queue_time_s is None:
            request.queue_time_s = self._clock.now - request.arrived_at
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        new_pages = [page.id for page in lease.pages[request.num_pages_sent :]]
        sampling = request.command.sampling if end == request.num_known else None
        step.plan.chunks.append(Chunk(request.row, start, tokens, request.num_pages_sent, new_pages, sampling))
        if lease.load_id in self._cache.tiers.loads:
            step.plan.load_id = max(step.plan.load_id, lease.load_id)
        step.requests.append(request)
        step.num_tokens += len(tokens)
        request.num_scheduled = end
        request.num_pages_sent = len(lease.pages)
        request.num_pending += sampling is not None
        request.num_steps += 1

    def _preempt_for(self, request: Request, step: _Step) -> bool:
        """Stops the youngest request, unless pages are already coming back. Returns whether to try again now."""
        step.is_short_of_pages = True
        if self.leaving or self._cache.tiers.is_making_room:
            return False
        victim = next(reversed(self.running))
        self.num_preemptions += 1
        self._stop(victim)
        return victim is not request

    def _accept(self, request: Request, token: int, logprobs: Logprobs | None, embedding: bytes | None) -> Output:
        request.tokens.append(token)
        sampling = request.command.sampling
        reason: FinishReason | None = None
        if token in sampling.stop_token_ids or (token in self._eos_token_ids and not sampling.ignore_eos):
            reason = "stop"
        elif request.num_generated == sampling.max_tokens:
            reason = "length"
        if reason is not None:
            self._finish(request)
        is_first = request.num_generated == len(request.command.output) + 1
        cached, queue_time_s = (request.cached, request.queue_time_s) if is_first else (None, None)
        return Output(request.command.request_id, token, logprobs, reason, cached, queue_time_s, embedding=embedding)

    def _finish(self, request: Request) -> None:
        request.is_finished = True
        del self.requests[request.command.request_id]
        if request in self.running:
            self._stop(request)
        elif request not in self.leaving:
            self.waiting.remove(request)
            self._cache.close(request.lease)

    def _stop(self, request: Request) -> None:
        del self.running[request]
        self.leaving.add(request)
        if not request.num_steps:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.leaving.remove(request)
        self._cache.close(request.lease)
        self._free_rows.append(request.row)
        if not request.is_finished:
            request.lease = self._open_lease(request.command, request.tokens)
            request.num_scheduled, request.num_pages_sent = None, 0
            insort(self.waiting, request, key=attrgetter("place"))

    def _open_lease(self, command: Generate, tokens: list[int]) -> Lease:
        return self._cache.open(tokens, command.tenant, command.cache_salt, command.no_store)
