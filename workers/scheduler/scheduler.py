"""Decides each step of a replica. Pure: it handles integers, and imports no torch, threads or clock.

There are no phases. A request has tokens whose KV is known and tokens whose KV is not, and a step spends one token
budget on closing those gaps: decodes first, then unfinished prefills, then new requests. A cache hit only makes the
gap smaller; preemption gives the pages to the cache and reopens it.

A step is planned before the previous one has finished, so a request may be in a step after it has stopped. It is
then *leaving*, and keeps its row and pages until its last step is done.

A grammar's mask depends on the token before it, so it follows its plan, and is computed while the model runs. If it
would hold up other requests, the step goes on without it: that token is dropped, and redone once the mask has come.
A request is admitted only once its grammar is compiled, so slow grammars hold no rows.

Attention spreads NaN over a whole chunk, to earlier tokens too, so a chunk that computes NaN or infinity publishes
nothing, and its request fails. If the request had hit, the cached pages may be the cause: it is first run again
without them, and its pages replace them.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from msgspec.structs import replace

from spillover.clock import Clock
from spillover.hicache.cache import Cache, MatchStatus
from spillover.workers.messages import Generate, Output, PoolingMode
from spillover.workers.phases import Stopwatch
from spillover.workers.plans import LAST_SAMPLED, Chunk, StepDone, StepMasks, StepPlan
from spillover.workers.scheduler.masks import Mask, Masks, MatcherWork
from spillover.workers.scheduler.request import Request

# A request with more of its prompt cached may pass the others near the head of the queue, until the head is this old.
_QUEUE_WINDOW = 8
_MAX_PASSED_OVER_S = 1.0
# A step waits for masks as long as the quickest of this many took, which its own forward pass hides.
_STEPS_TIMED = 16
_LEAST_MASK_WAIT_S = 0.001
_IDLE_MASK_WAIT_S = 0.1  # if it holds up no other request; bounded, or a slow grammar would look like a stuck step
_NOT_FINITE = "the model computed a value that is not finite: its weights are damaged, or overflow their dtype"


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_requests: int
    plans_in_flight: int
    intake_tokens: int = 1 << 16  # of new requests in one turn, which then takes about 15 ms


@dataclass(slots=True)
class _Step:
    plan: StepPlan
    planned_at: float
    num_tokens: int = 0
    requests: list[Request] = field(default_factory=list)  # one for each chunk
    unmasked: list[Request] = field(default_factory=list)  # whose masks rank 0 waits for
    dropped: set[Request] = field(default_factory=set)  # whose masks it never got
    is_short_of_pages: bool = False


class Scheduler:
    def __init__(
        self, cache: Cache, limits: Limits, eos_token_ids: frozenset[int], pooling: PoolingMode, clock: Clock
    ) -> None:
        self.requests: dict[str, Request] = {}  # unfinished
        self.waiting: list[Request] = []  # by place
        self.running: dict[Request, None] = {}  # in order of admission
        self.leaving: set[Request] = set()
        self.masks = Masks()
        self.num_preemptions = self.num_non_finite = self.num_healed = 0
        self._cache = cache
        self._limits = limits
        self._eos_token_ids = eos_token_ids
        self._pooling = pooling
        self._clock = clock
        self._queue_has_changed = False
        self._free_rows = list(reversed(range(limits.running_requests)))
        self._steps: deque[_Step] = deque()
        self._step_ids = count(1)
        self._last_step_done_at = 0.0
        self._step_times_s: deque[float] = deque(maxlen=_STEPS_TIMED)

    @property
    def step_age_s(self) -> float:
        return self._clock.now - self._step_begun_at if self._steps else 0.0

    @property
    def _step_begun_at(self) -> float:
        return max(self._steps[0].planned_at, self._last_step_done_at)

    @property
    def queue_age_s(self) -> float:
        unbegun = (request.arrived_at for request in self.requests.values() if request.queue_time_s is None)
        return self._clock.now - next(unbegun, self._clock.now)

    def suspects(self) -> list[str]:
        """The requests of the steps in flight. Decodes have been through other steps, so prefills are blamed first."""
        requests = dict.fromkeys(request for step in self._steps for request in step.requests)
        untried = [request for request in requests if not request.has_begun]
        return [request.command.request_id for request in untried or requests]

    def add(self, command: Generate) -> None:
        pooling = self._pooling if command.sampling.embed else None
        request = Request(command, self._eos_token_ids, self._clock.now, Stopwatch(self._clock), pooling)
        self.requests[command.request_id] = request
        self._enqueue(request)

    def abort(self, request_id: str, error: str | None = None, is_fault: bool = False) -> list[Output]:
        if request_id not in self.requests:
            return []
        self._finish(self.requests[request_id])
        return [Output(request_id, None, finish_reason="abort", error=error, is_fault=is_fault)]

    def make_private(self, tenant: str) -> None:
        """Lets the tenant's requests go on, but leave nothing in the cache."""
        for request in (*self.waiting, *self.running, *self.leaving):
            if request.command.namespace.tenant == tenant:
                request.command = replace(request.command, no_store=True)
                self._cache.make_private(request.lease)

    def take_matcher_work(self) -> list[MatcherWork]:
        if self._queue_has_changed:
            self._queue_has_changed = False
            self.masks.open_ahead(self.waiting, self._limits.running_requests)
        return self.masks.take_work()

    def take_mask(self, mask: Mask) -> list[Output]:
        request = self.masks.receive(mask)
        if request is None or mask.error is None:
            return []
        return self.abort(request.command.request_id, mask.error, mask.is_fault)

    def release_masks(self) -> StepMasks | None:
        """The masks of the newest step, once all have come or it can wait no longer. No plan follows it till then."""
        if not self._steps or not (step := self._steps[-1]).unmasked:
            return None
        if num_missing := sum(map(self.masks.is_computing, step.unmasked)):
            wait_s = max(_LEAST_MASK_WAIT_S, min(self._step_times_s, default=0))
            if num_missing == len(self.requests):
                wait_s = max(wait_s, _IDLE_MASK_WAIT_S)
            if step is not self._steps[0] or not self._clock.reached(self._step_begun_at + wait_s):
                return None
        masks = StepMasks(step.plan.id, {})
        for request in step.unmasked:
            if (bits := self.masks.use(request)) is not None:
                masks.bits[request.row] = bits
            else:
                assert request.num_computed_tokens is not None
                request.num_computed_tokens -= 1
                request.num_expected_tokens -= 1
                step.dropped.add(request)
        step.unmasked.clear()
        return masks

    def plan(self) -> StepPlan | None:
        if len(self._steps) >= self._limits.plans_in_flight or (self._steps and self._steps[-1].unmasked):
            return None
        step, num_preemptions = _Step(StepPlan(0, []), self._clock.now), self.num_preemptions
        prefills = self._schedule_decodes(step)
        for request in prefills:
            if request in self.running:  # An earlier one may have preempted it.
                self._schedule(request, step)
        self._admit(step)
        self._cache.keep_headroom(len(self.running))
        if not step.requests:  # A preemption may have freed what an earlier request was waiting for.
            return self.plan() if self.num_preemptions > num_preemptions else None
        step.plan.id = next(self._step_ids)
        self._steps.append(step)
        return step.plan

    def time_phases(self) -> None:
        """Notes what each running request is waiting for, until its first token."""
        for request in self.running:
            if not request.has_begun:
                transfer = self._cache.awaited_transfer(request.lease)
                request.stopwatch.enter(transfer or ("queue" if request.num_computed_tokens is None else "prefill"))

    def finish_step(self, done: StepDone) -> list[Output]:
        """Takes the result of the oldest step, once every rank has finished it."""
        step = self._steps[0]
        # A smaller step measures its overhead, and one that gave up on a mask its wait.
        if step.num_tokens - len(step.requests) >= self._cache.page_size and not step.dropped:
            self._cache.record_prefill(self.step_age_s, step.num_tokens)
        self._step_times_s.append(self.step_age_s)
        self._steps.popleft()
        self._last_step_done_at = self._clock.now
        outputs = []
        samples = zip(done.tokens, done.logprobs, strict=True)
        for request, chunk in zip(step.requests, step.plan.chunks, strict=True):
            sample = next(samples) if chunk.sampling is not None else None
            if chunk.row in done.non_finite_rows:
                outputs += self._handle_non_finite(request)
            elif not request.is_spoilt:
                outputs += self._commit(request, chunk, sample, done, is_dropped=request in step.dropped)
            request.num_steps -= 1
            if not request.num_steps and request in self.leaving:
                self._release(request)
        return outputs

    def _commit(
        self,
        request: Request,
        chunk: Chunk,
        sample: tuple[int, bytes | None] | None,
        done: StepDone,
        is_dropped: bool,
    ) -> list[Output]:
        end = chunk.start + len(chunk.tokens) - is_dropped  # A dropped chunk's last token will be written again.
        self._cache.confirm(request.lease, min(end, len(request.tokens)) if request.is_finished else end)
        if chunk.scoring is not None and request.prompt_logprobs is not None:
            request.prompt_logprobs += done.prompt_logprobs[chunk.row]
        if sample is None or is_dropped or request.is_finished:
            return []
        output = request.accept(*sample, done.embeddings.get(chunk.row))
        if output.finish_reason:
            self._finish(request)
        elif request.needs_processing:
            self.masks.advance(request, sample[0])
        return [output]

    def _handle_non_finite(self, request: Request) -> list[Output]:
        """One of its chunks has computed NaN or infinity."""
        was_spoilt, request.is_spoilt = request.is_spoilt, True
        if was_spoilt or request.is_finished:
            return []
        if not request.lease.cached.total:
            self.num_non_finite += 1
            self._finish(request)
            failure = Output(request.command.request_id, None, finish_reason="abort", error=_NOT_FINITE)
            return [replace(failure, is_fault=True, is_non_finite=True)]
        self.num_healed += 1
        request.heal()
        self._cache.distrust(request.lease)
        self.masks.close(request)  # Its mask went to a token that is now void, so its matcher is built again.
        if request in self.running:
            self._stop(request)
        return []

    def _schedule_decodes(self, step: _Step) -> list[Request]:
        """Returns the other running requests. Most decodes need no page and no processing, and take a short way."""
        others, page_size, step_tokens = [], self._cache.page_size, self._limits.step_tokens
        for request in list(self.running):
            start, end = request.num_expected_tokens - 1, request.num_expected_tokens
            if request.num_computed_tokens != start:
                others.append(request)
            elif request not in self.running or end == request.max_num_tokens or step.num_tokens == step_tokens:
                continue
            elif request.needs_processing or not request.has_begun or end > request.num_pages_sent * page_size:
                self._schedule(request, step)
            else:
                tokens, sampling = request.tokens[start:] or [LAST_SAMPLED], request.command.sampling
                step.plan.chunks.append(Chunk(request.row, start, tokens, request.num_pages_sent, [], sampling))
                step.requests.append(request)
                step.num_tokens += 1
                request.num_computed_tokens, request.num_expected_tokens = end, end + 1
                request.num_steps += 1
        return others

    def _admit(self, step: _Step) -> None:
        if not self.waiting or not self._free_rows or step.is_short_of_pages:
            return
        promised = sum(map(self._num_pages_lacking, self.running))
        while self._free_rows and step.num_tokens < self._limits.step_tokens and (request := self._next_in_line()):
            if self._cache.num_pages_to_admit(request.lease) > self._cache.num_available_pages - promised:
                return
            self._dequeue(request)
            self.running[request] = None
            request.row = self._free_rows.pop()
            self._schedule(request, step)
            if step.is_short_of_pages:
                return
            promised += self._num_pages_lacking(request)

    def _next_in_line(self) -> Request | None:
        ready = list(islice(filter(self.masks.is_ready, self.waiting), _QUEUE_WINDOW))
        if len(ready) < 2 or self._clock.now - ready[0].arrived_at > _MAX_PASSED_OVER_S:
            return next(iter(ready), None)
        window = [request for request in ready if request.command.priority >= ready[0].command.priority]
        return max(window, key=lambda request: self._cache.num_pages_readable(request.lease))

    def _num_pages_lacking(self, request: Request) -> int:
        return max(0, -(-request.num_expected_tokens // self._cache.page_size) - request.lease.num_pages)

    def _schedule(self, request: Request, step: _Step) -> None:
        """Adds as much of the request's gap to the step as the budget and the pool allow."""
        lease, start = request.lease, request.num_computed_tokens
        if start is None:
            while (match := self._cache.match(lease)) is MatchStatus.NO_ROOM:
                if not self._preempt_for(request, step):
                    return
            if request.cached is None and lease.is_matched:
                request.cached = lease.cached.after(request.matched_earlier)
            if match is MatchStatus.WAITING:
                return
            start = lease.cached.total
        end = min(
            request.num_expected_tokens - self.masks.is_late(request),
            start + self._limits.step_tokens - step.num_tokens,
        )
        if end == start or request.num_expected_tokens == request.max_num_tokens:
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
        new_pages = lease.page_ids(request.num_pages_sent)
        chunk = Chunk(request.row, start, tokens, request.num_pages_sent, new_pages, None, pooling=request.pooling)
        if request.prompt_logprobs is not None:
            chunk.scoring = request.scoring(start, end)
        if end == request.num_expected_tokens:
            chunk.sampling, chunk.processing = request.command.sampling, request.processing()
            request.num_expected_tokens += 1
            if request.command.constraint is not None:
                step.unmasked.append(request)
        step.plan.chunks.append(chunk)
        step.plan.load_id = max(step.plan.load_id, self._cache.pending_load_id(lease))
        step.requests.append(request)
        step.num_tokens += len(tokens)
        request.num_computed_tokens = end
        request.num_pages_sent = lease.num_pages
        request.num_steps += 1

    def _preempt_for(self, request: Request, step: _Step) -> bool:
        """Stops the youngest request, unless pages are already coming back. Returns whether to try again now."""
        step.is_short_of_pages = True
        if self.leaving or self._cache.is_making_room:
            return False
        victim = next(reversed(self.running))
        self.num_preemptions += 1
        self._stop(victim)
        return victim is not request

    def _finish(self, request: Request) -> None:
        request.is_finished = True
        del self.requests[request.command.request_id]
        self.masks.close(request)
        if request in self.running:
            self._stop(request)
        elif request not in self.leaving:
            self._dequeue(request)
            self._cache.close(request.lease)

    def _stop(self, request: Request) -> None:
        del self.running[request]
        self.leaving.add(request)
        if not request.num_steps:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.leaving.remove(request)
        self._cache.close(request.lease, will_resume=not request.is_finished)
        self._free_rows.append(request.row)
        if not request.is_finished:
            request.reset_row()
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        command = request.command
        request.lease = self._cache.open(
            request.tokens,
            command.namespace,
            command.no_store,
            max_cached=request.max_cached,
            replaces=request.bypasses_cache,
        )
        request.stopwatch.enter("queue")
        insort(self.waiting, request, key=attrgetter("place"))
        self._queue_has_changed = True

    def _dequeue(self, request: Request) -> None:
        self.waiting.remove(request)
        self._queue_has_changed = True
