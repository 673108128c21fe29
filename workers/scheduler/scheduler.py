"""Decides each step of a replica. Pure: it handles integers, and imports no torch, threads or clock.

Prefill and decode are one case. A step spends one token budget on the tokens whose KV has yet to be computed: decodes
first, and then, for each tenant in turn (see tenants.py), its unfinished prefills and its new requests. A cache hit
leaves fewer such tokens. Preemption gives a request's pages to the cache, and it starts again from what it then hits.

A step is planned before the previous one has finished, on the assumption that each chunk that samples commits the one
token after its end. The step's result says which tokens were really committed: none if a mask was late, and several
if it had a draft. If the assumption was wrong, the request is rolled back to its committed tokens, and its chunks in
later steps are stale. Only the KV of committed tokens is confirmed, so a rejected token's is never published.

A request may also be in a step after it has stopped. It is then *leaving*, and keeps its row and pages until its last
step is done.

Attention may spread NaN over a whole chunk, earlier tokens included, so a chunk that computes NaN or infinity publishes
nothing and its request fails. If the request had a cache hit, the cached pages may be the cause. It is then first
computed again without them, and its own pages replace them.
"""

from collections import deque
from collections.abc import Iterable
from itertools import count, islice
from math import prod

from msgspec.structs import replace

from spillover.clock import Clock
from spillover.hicache.cache import Cache, CachedTokens, MatchStatus, Shortfall
from spillover.workers.messages import Generate, Output, PoolingMode
from spillover.workers.phases import Stopwatch
from spillover.workers.plans import LAST_SAMPLED, Chunk, StepDone, StepPlan
from spillover.workers.scheduler.adapters import SlotAllocator
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.step import SchedulerLimits, Step
from spillover.workers.scheduler.tenants import Tenant, Tenants

__all__ = ["Scheduler", "SchedulerLimits", "Step"]

# Among this many requests at the head of a tenant's queue, the one with the longest cache hit goes first.
_QUEUE_WINDOW = 8
_MAX_PASSED_OVER_S = 1.0  # Once the head of the queue has waited this long, no request passes it.
# Tokens do not bound the image files in a step, since a large file may be few tokens. Every rank decodes each.
_STEP_IMAGE_BYTES = 64 << 20
_NOT_FINITE = "the model computed a value that is not finite: its weights are damaged, or overflow their dtype"


class Scheduler:
    def __init__(
        self, cache: Cache, limits: SchedulerLimits, eos_token_ids: frozenset[int], pooling: PoolingMode, clock: Clock
    ) -> None:
        self.requests: dict[str, Request] = {}  # the unfinished ones, by id
        pool_tokens = cache.num_available_pages * cache.page_size
        self.tenants = Tenants(limits.step_tokens, limits.running_requests, pool_tokens, clock)
        self.running: dict[Request, None] = {}  # in order of admission
        self.leaving: set[Request] = set()
        self.steps: deque[Step] = deque()  # in flight, oldest first
        self.adapter_slots = SlotAllocator(limits.adapter_slots)
        self.num_waiting = self.num_queue_changes = 0
        self.num_preemptions = self.num_non_finite = self.num_healed = 0
        self._cache = cache
        self._limits = limits
        self._eos_token_ids = eos_token_ids
        self._pooling = pooling
        self._clock = clock
        self._free_rows = list(reversed(range(limits.running_requests)))
        self._step_ids = count(1)
        self._last_step_done_at = 0.0
        self._is_full = False  # The last step that was planned ran out of pages.

    @property
    def step_begun_at(self) -> float:
        """When the ranks could begin the oldest step in flight."""
        return max(self.steps[0].planned_at, self._last_step_done_at)

    @property
    def step_age_s(self) -> float:
        return self._clock.now - self.step_begun_at if self.steps else 0.0

    @property
    def stall_s(self) -> float:
        """The oldest step's age, divided by the steps' worth of work in it. A hang is judged by this."""
        return self.step_age_s / (1 + self.steps[0].tile_tokens / self._limits.step_tokens) if self.steps else 0.0

    @property
    def queue_age_s(self) -> float:
        """A tenant at its `max_running` does not count, since it must not get more replicas by waiting."""
        queued = (request for request in self.requests.values() if request.queue_time_s is None)
        arrivals = (request.arrived_at for request in queued if not self.tenants[request].is_at_limit)
        return self._clock.now - next(arrivals, self._clock.now)

    def suspects(self) -> list[str]:
        """The requests that may have made a step in flight fail: those with no token yet, or else all of them."""
        requests = dict.fromkeys(request for step in self.steps for request in step.requests)
        untried = [request for request in requests if not request.has_begun]
        return [request.command.request_id for request in untried or requests]

    def add(self, command: Generate, arrived_at: float) -> None:
        pooling = self._pooling if command.sampling.embed else None
        request = Request(command, self._eos_token_ids, arrived_at, Stopwatch(self._clock), pooling)
        self.requests[command.request_id] = request
        self.tenants.add(request)
        self._enqueue(request)

    def abort(self, request_id: str, error: str | None = None, is_fault: bool = False) -> list[Output]:
        if request_id not in self.requests:
            return []
        self._finish(self.requests[request_id])
        return [Output(request_id, None, finish_reason="abort", error=error, is_fault=is_fault)]

    def make_private(self, tenant: str) -> None:
        """Lets the tenant's requests go on, but leave nothing in the cache."""
        for request in (*self.tenants.waiting, *self.running, *self.leaving):
            if request.tenant == tenant:
                request.command = replace(request.command, no_store=True)
                self._cache.make_private(request.lease)

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run or enough steps are in flight."""
        if len(self.steps) >= self._limits.plans_in_flight or self._would_delay_quiet_tenant():
            return None
        self._reclaim()
        step, num_preemptions = Step(StepPlan(0, []), self._clock.now, self._limits.step_tokens), self.num_preemptions
        self._schedule_prefills(self._schedule_decodes(step), step)
        self._cache.keep_headroom(len(self.running))
        if not step.requests:  # A preemption may have freed what an earlier request was waiting for.
            return self.plan() if self.num_preemptions > num_preemptions else None
        step.plan.id = next(self._step_ids)
        self.steps.append(step)
        return step

    def reserve_draft(self, request: Request, size: int) -> int:
        """Takes the pages for a draft, unless they are scarce. Returns how many of its tokens fit."""
        if self._cache.num_available_pages > len(self.running) + size // self._cache.page_size:
            self._cache.grow(request.lease, len(request.tokens) + size)
        return min(size, request.lease.num_pages * self._cache.page_size - len(request.tokens))

    def add_draft(self, step: Step, request: Request, chunk: Chunk, draft: list[int]) -> None:
        """Extends the request's decode in the only step in flight, which the ranks have yet to be sent."""
        chunk.draft = draft
        chunk.new_pages += request.lease.page_ids(request.num_pages_sent)
        chunk.entries += request.lease.take_entries(chunk.start, chunk.start + 1 + len(draft))
        step.num_drafted += len(draft)
        request.num_pages_sent = request.lease.num_pages
        request.num_expected_tokens += len(draft)
        request.num_computed_tokens = request.num_expected_tokens - 1

    def time_phases(self) -> None:
        """Records what each running request that has no token yet is waiting for."""
        for request in self.running:
            if not request.has_begun:
                transfer = self._cache.awaited_transfer(request.lease)
                request.stopwatch.enter(transfer or ("queue" if request.num_computed_tokens is None else "prefill"))

    def finish_step(self, done: StepDone) -> list[Output]:
        """Takes the result of the oldest step, once every rank has finished it."""
        step = self.steps[0]
        # Only large steps are timed, since a small one is mostly overhead. A chunk that committed nothing may have
        # kept its step waiting, so that step is not timed either.
        if step.num_tokens - len(step.requests) >= self._cache.page_size and all(done.committed):
            self._cache.record_prefill(self.step_age_s, step.num_tokens)
        self.steps.popleft()
        self._last_step_done_at = self._clock.now
        outputs: list[Output] = []
        committed = iter(done.committed)
        for request, chunk in zip(step.requests, step.plan.chunks, strict=True):
            tokens = None if chunk.sampling is None else next(committed)
            if request.num_stale_steps:
                request.num_stale_steps -= 1
            elif chunk.row in done.non_finite_rows:
                outputs += self._handle_non_finite(request)
            else:
                self._commit(request, chunk, tokens, done, outputs)
            request.num_steps -= 1
            if not request.num_steps and request in self.leaving:
                self._release(request)
        return outputs

    def _commit(
        self, request: Request, chunk: Chunk, tokens: list[int] | None, done: StepDone, outputs: list[Output]
    ) -> None:
        """Appends the tokens that the chunk committed, and confirms the KV that is right for the request's tokens."""
        num_valid = chunk.start + len(chunk.tokens) + len(chunk.draft)
        if chunk.scoring is not None and request.prompt_logprobs is not None:
            request.prompt_logprobs += done.prompt_logprobs[chunk.row]
        if tokens is not None and not request.is_finished:
            num_tokens = len(request.tokens) + len(tokens)
            if num_tokens != num_valid + 1:
                # The request's last token must be computed by a later chunk, which samples from its logits.
                num_valid = self._cache.rewind(min(num_valid, num_tokens - 1))
                request.roll_back(num_valid, num_tokens)
            if chunk.draft and request.command.sampling.is_penalised:
                request.uncounted = tokens[1:]
            for index, token in enumerate(tokens):
                outputs.append(output := request.append(token, index, done))
                if output.finish_reason:
                    self._finish(request)
                    break
        self._cache.confirm(request.lease, min(num_valid, len(request.tokens)) if request.is_finished else num_valid)

    def _handle_non_finite(self, request: Request) -> list[Output]:
        """For a request whose chunk computed NaN or infinity. Its later chunks read that KV, so they are stale."""
        request.num_stale_steps = request.num_steps - 1
        if request.is_finished:
            return []
        if not request.lease.cached.total:
            self.num_non_finite += 1
            self._finish(request)
            failure = Output(request.command.request_id, None, finish_reason="abort", error=_NOT_FINITE)
            return [replace(failure, is_fault=True, is_non_finite=True)]
        self.num_healed += 1
        request.bypasses_cache, request.cached, request.shortfall = True, CachedTokens(), Shortfall(max_cached=0)
        request.distrusted_at = request.lease.cached.total
        self._cache.distrust(request.lease)
        if request in self.running:
            self._stop(request)
        return []

    def _would_delay_quiet_tenant(self) -> bool:
        """Whether planning a step ahead would make a quiet tenant's next request wait, for that step or for a row."""
        is_crowded = self.steps and (self.steps[-1].max_tokens < self._limits.step_tokens or not self._free_rows)
        return bool(is_crowded) and self.tenants.protects_quiet_tenant

    def _schedule_decodes(self, step: Step) -> list[Request]:
        """Adds the requests that have one token left to compute, and returns the other running requests."""
        others, page_size, step_tokens = [], self._cache.page_size, self._limits.step_tokens
        for request in list(self.running):
            start, end = request.num_expected_tokens - 1, request.num_expected_tokens
            if request.num_computed_tokens != start:
                others.append(request)
            elif request not in self.running or end == request.max_num_tokens or step.num_tokens == step_tokens:
                continue
            elif request.needs_processing or not request.has_begun or end > request.num_pages_sent * page_size:
                self._schedule(request, step)
            else:  # The fast path: what `_schedule` does for a decode that needs no new page and no logits processing.
                tokens, sampling = request.tokens[start:] or [LAST_SAMPLED], request.command.sampling
                num_pages, shift, slot = request.num_pages_sent, request.rope_shift, request.adapter_slot
                chunk = Chunk(request.row, start, tokens, num_pages, [], sampling, rope_shift=shift, adapter_slot=slot)
                step.plan.chunks.append(chunk)
                step.requests.append(request)
                step.num_tokens += 1
                request.num_computed_tokens, request.num_expected_tokens = end, end + 1
                request.num_steps += 1
        return others

    def _schedule_prefills(self, prefills: list[Request], step: Step) -> None:
        """Offers the rest of the step to each tenant in turn, first for its running requests and then for new ones."""
        num_decodes, turns = step.num_tokens, self.tenants.in_turn(prefills, has_decodes=bool(step.requests))
        must_protect = bool(turns) and self.tenants.protects_quiet_tenant
        for index, tenant in enumerate(turns):
            num_before, max_before = step.num_tokens, step.max_tokens
            if must_protect:
                step.max_tokens = max(num_before, min(max_before, self.tenants.step_limit(tenant, num_decodes)))
            for request in tenant.prefills:
                if request in self.running:  # An earlier request may have preempted this one.
                    self._schedule(request, step)
            self._admit(tenant, islice(turns, index), step)
            if step.num_tokens > num_before:
                self.tenants.charge(tenant, step.num_tokens - num_before)
            else:
                step.max_tokens = max_before
            if must_protect and step.is_short_of_pages:  # Pages are about to be freed, and they are this tenant's.
                break
        self._is_full = step.is_full or step.is_short_of_pages

    def _admit(self, tenant: Tenant, earlier: Iterable[Tenant], step: Step) -> None:
        """A request that lacks pages holds up every tenant behind it, or a large one might never find room."""
        is_step_open = self._free_rows and step.num_tokens < step.max_tokens and not step.is_full
        if not (is_step_open and tenant.waiting) or tenant.is_at_limit:
            return
        promised, earlier = self._num_pages_promised(), list(earlier)
        while self._free_rows and step.num_tokens < step.max_tokens and not step.is_short_of_pages:
            if (request := self._next_in_line(tenant, earlier)) is None:
                return
            if self._cache.num_pages_to_admit(request.lease) > self._cache.num_available_pages - promised:
                step.is_full = True
                return
            self._dequeue(request)
            self.running[request] = None
            self.tenants.start(request)
            request.row = self._free_rows.pop()
            self.adapter_slots.take(request)
            self._schedule(request, step)
            promised += self._num_pages_lacking(request)

    def _next_in_line(self, tenant: Tenant, earlier: Iterable[Tenant] = ()) -> Request | None:
        if tenant.is_at_limit:
            return None
        overdue_before = self._clock.now - _MAX_PASSED_OVER_S
        unblocked = (request for request in tenant.waiting if not request.is_blocked)
        ahead = (each for other in earlier if not other.is_at_limit for each in other.waiting if not each.is_blocked)
        ready = list(islice(self.adapter_slots.admissible(unblocked, ahead, overdue_before), _QUEUE_WINDOW))
        if len(ready) < 2 or ready[0].arrived_at < overdue_before:
            return next(iter(ready), None)
        window = [request for request in ready if request.command.priority >= ready[0].command.priority]
        return max(window, key=lambda request: self._cache.num_pages_readable(request.lease))

    def _reclaim(self) -> None:
        """Preempts for a tenant that finds no row or too few pages, while another has far more than its share."""
        if len(self.tenants) < 2 or (self._free_rows and not self._is_full and not self.tenants.claimant):
            return
        tenant = self.tenants.claimant if self.leaving else None
        while not self.leaving and (needy := self.tenants.neediest()) and (request := self._next_in_line(needy)):
            num_spare = self._cache.num_available_pages - self._num_pages_promised()
            num_short = self._cache.num_pages_to_admit(request.lease) - num_spare
            has_room = self._free_rows and num_short <= 0
            if has_room or (victim := self._victim_for(request, num_short)) is None:
                tenant = needy if has_room and needy in (tenant, self.tenants.claimant) else None
                break
            self._preempt(victim)
            tenant = needy
        self.tenants.claimant = tenant

    def _victim_for(self, claim: Request, num_short: int) -> Request | None:
        """None if all victims together would free too few pages, since preempting them would then gain nothing."""
        victim, claimable = self.tenants.victim(claim), self.tenants.claimable(claim)
        freed = (
            each.lease.num_pages + each.lease.num_bounded_pages + self._num_pages_lacking(each) for each in claimable
        )
        return victim if victim and sum(freed) >= num_short else None

    def _num_pages_promised(self) -> int:
        """The pages that running requests have yet to take."""
        return sum(map(self._num_pages_lacking, self.running))

    def _num_pages_lacking(self, request: Request) -> int:
        return self._cache.num_pages_lacking(request.lease, request.num_expected_tokens)

    def _schedule(self, request: Request, step: Step) -> None:
        """Adds as many of the request's uncomputed tokens to the step as the budget and the pool allow."""
        lease, start = request.lease, request.num_computed_tokens
        if start is None:
            while (match := self._cache.match(lease)) is MatchStatus.NO_ROOM:
                if not self._preempt_for(request, step):
                    return
            if request.cached is None and lease.is_matched:
                request.cached = lease.cached.after(request.matched_earlier)
                request.shortfall = lease.shortfall(self._cache.page_size)
            if match is MatchStatus.WAITING:
                return
            start = lease.cached.total
        end = min(request.num_expected_tokens, start + step.max_tokens - step.num_tokens)
        if end == start or request.is_blocked or request.num_expected_tokens == request.max_num_tokens:
            return
        end = self._cache.fit(lease, start, end)
        is_full_of_images = step.image_bytes >= _STEP_IMAGE_BYTES or step.tile_tokens >= self._limits.step_tokens
        if is_full_of_images and request.images_between(start, end):
            return
        while not self._cache.grow(lease, end):
            if not self._preempt_for(request, step):
                return
        self._add_chunk(request, step, start, end)

    def _add_chunk(self, request: Request, step: Step, start: int, end: int) -> None:
        lease = request.lease
        if request.queue_time_s is None:
            request.queue_time_s = self._clock.now - request.arrived_at
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        new_pages = lease.page_ids(request.num_pages_sent)
        chunk = Chunk(request.row, start, tokens, request.num_pages_sent, new_pages, None, pooling=request.pooling)
        chunk.images, chunk.rope_shift = request.images_between(start, end), request.rope_shift_at(start)
        chunk.adapter_slot, chunk.entries = self.adapter_slots.fill(request, step.plan), lease.take_entries(start, end)
        if request.prompt_logprobs is not None:
            chunk.scoring = request.scoring(start, end)
        if end == request.num_expected_tokens:
            chunk.sampling, chunk.processing = request.command.sampling, request.processing()
            request.num_expected_tokens += 1
        step.plan.chunks.append(chunk)
        step.plan.load_id = max(step.plan.load_id, self._cache.pending_load_id(lease))
        step.requests.append(request)
        step.num_tokens += len(tokens)
        for image in chunk.images:
            step.image_bytes += len(image.file)
            step.tile_tokens += prod(image.tile_grid)
        request.num_computed_tokens = end
        request.num_pages_sent = lease.num_pages
        request.num_steps += 1

    def _preempt_for(self, request: Request, step: Step) -> bool:
        """Preempts a request, unless pages will soon be free. Returns whether to try again at once."""
        step.is_short_of_pages = True
        stepping = (each for each in self.running if each.num_steps)
        will_release = (self._cache.will_release(each.lease, each.num_computed_tokens or 0) for each in stepping)
        if self.leaving or self._cache.is_making_room or any(will_release):
            return False
        self._preempt(victim := self.tenants.victim() or next(reversed(self.running)))
        return victim is not request

    def _preempt(self, request: Request) -> None:
        self.num_preemptions += 1
        self._stop(request)

    def _finish(self, request: Request) -> None:
        request.is_finished = True
        del self.requests[request.command.request_id]
        self._cache.await_ending(request.command.request_id, request.lease)
        if request in self.running:
            self._stop(request)
        elif request not in self.leaving:
            self._dequeue(request)
            self._cache.close(request.lease)
        self.tenants.remove(request)

    def _stop(self, request: Request) -> None:
        del self.running[request], self.tenants[request].running[request]
        self.leaving.add(request)
        if not request.num_steps:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.leaving.remove(request)
        self._cache.close(request.lease, will_resume=not request.is_finished)
        self._free_rows.append(request.row)
        self.adapter_slots.release(request)
        if not request.is_finished:
            request.reset_row()
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        command = request.command
        request.lease = self._cache.open(
            request.tokens,
            command.namespace,
            command.no_store,
            spans=command.images,
            max_cached=request.max_cached,
            replaces=request.bypasses_cache,
            distrusted_at=request.distrusted_at,
            holds=command.holds,
            allowance=self.tenants[request].allowance,
        )
        request.stopwatch.enter("queue")
        self.tenants.enqueue(request)
        self.num_waiting += 1
        self.num_queue_changes += 1

    def _dequeue(self, request: Request) -> None:
        self.tenants[request].waiting.remove(request)
        self.num_waiting -= 1
        self.num_queue_changes += 1
