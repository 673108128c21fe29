"""Drafts by a small model, which the ranks run on a `DraftPlan` before the step that verifies its tokens.

The draft model has a device pool of its own, in which a request uses the same page ids as in the model's. That pool is
never offloaded or stored, so after a hit the draft model must catch up on the prompt, unless it still has those pages
from an earlier request. A mistake here can only make a draft wrong, and never an answer.

Catching up stalls the whole batch, and the request may be about to end. So it waits until drafts would have saved as
much time as catching up takes, which is never more than twice as costly as knowing the future.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from spillover.clock import Clock
from spillover.hicache.cache import Lease
from spillover.workers.plans import Chunk, DraftPlan
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import SchedulerLimits
from spillover.workers.scheduler.speculation.acceptance import Acceptance, ReplicaAcceptance

_PRIOR_ACCEPTANCE = 0.6
_FREE_TOKENS = 8  # A request that is this far behind is caught up for about the price of one token.


@dataclass(slots=True)
class _Progress:
    """What the draft model has of one request, for as long as that keeps its lease."""

    lease: Lease
    acceptance: Acceptance
    caught_up_at: float
    num_computed_tokens: int
    num_pages_named: int
    num_pages_sent: int = 0


class ModelDrafter:
    def __init__(self, limits: SchedulerLimits, page_size: int, clock: Clock) -> None:
        self._limits = limits
        self._page_size = page_size
        self._row_pages = -(-limits.draft_model_context // page_size)  # in the draft model's page table
        self._clock = clock
        self._progress: dict[str, _Progress] = {}  # by request id
        self._by_is_greedy = {is_greedy: ReplicaAcceptance(_PRIOR_ACCEPTANCE) for is_greedy in (False, True)}
        self._page_names: dict[int, bytes] = {}  # by id, of the whole pages in the draft model's pool
        self._catch_up_token_s = 0.0
        self._largest_catch_up = 0  # in tokens

    def chances(self, request: Request, max_size: int, cost: float, num_requests: int) -> list[float]:
        progress = self._progress_of(request)
        rate, max_size = progress.acceptance.rate, min(max_size, self._limits.draft_model_context - len(request.tokens))
        chances = list(takewhile(lambda chance: chance > cost, (rate**depth for depth in range(1, max_size + 1))))
        if not chances:
            progress.acceptance.fade()
        share_saved = (sum(chances) - cost * len(chances)) / (num_requests + sum(chances))
        num_behind = len(request.tokens) - progress.num_computed_tokens - _FREE_TOKENS
        is_worth_it = (self._clock.now - progress.caught_up_at) * share_saved >= num_behind * self._catch_up_token_s
        return chances if is_worth_it else []

    def draft(self, step_id: int, sizes: Mapping[Request, int]) -> DraftPlan:
        """A request that cannot catch up within one step's tokens gets no draft yet."""
        plan, spare_tokens = DraftPlan(step_id, []), self._limits.step_tokens - len(sizes)
        for request, size in sizes.items():
            progress, lease = self._progress_of(request), request.lease
            start = min(progress.num_computed_tokens, len(request.tokens) - 1)
            end = min(len(request.tokens), start + 1 + spare_tokens)
            spare_tokens -= end - start - 1
            num_sent = progress.num_pages_sent
            new_pages = lease.page_ids(num_sent)[: self._row_pages - num_sent]
            chunk = Chunk(request.row, start, request.tokens[start:end], num_sent, new_pages, None)
            if end == len(request.tokens):  # It draws with the request's own noise, so it often draws the same token.
                chunk.sampling = replace(request.command.sampling, logprobs=None)
                plan.sizes.append(size)
                progress.caught_up_at = self._clock.now
            plan.chunks.append(chunk)
            progress.num_computed_tokens, progress.num_pages_sent = end, num_sent + len(new_pages)
            self._name_pages(progress)
        return plan

    def time_plan(self, plan: DraftPlan, seconds: float) -> bool:
        """Returns whether the plan had to catch up, so that its time is not what a draft usually costs."""
        num_tokens = sum(len(chunk.tokens) for chunk in plan.chunks)
        if num_tokens <= _FREE_TOKENS * len(plan.chunks):
            return False
        self._largest_catch_up = max(self._largest_catch_up, num_tokens)
        # A small plan is mostly overhead, so it can show only that the estimate is too high.
        if 2 * num_tokens > self._largest_catch_up or seconds < num_tokens * self._catch_up_token_s:
            self._catch_up_token_s = seconds / num_tokens
        return True

    def learn(self, request: Request, num_drafted: int, num_accepted: int) -> None:
        progress = self._progress[request.command.request_id]
        progress.num_computed_tokens += min(num_accepted, num_drafted - 1)  # It never computed the last that it drew.
        for index in range(min(num_accepted + 1, num_drafted)):
            progress.acceptance.record(index < num_accepted)

    def forget(self, request_id: str) -> None:
        self._progress.pop(request_id, None)

    def _progress_of(self, request: Request) -> _Progress:
        command, lease = request.command, request.lease
        if (progress := self._progress.get(command.request_id)) is None or progress.lease is not lease:
            pages = zip(lease.page_ids(0), lease.page_names(0), strict=False)
            num_pages = len(list(takewhile(lambda page: self._page_names.get(page[0]) == page[1], pages)))
            acceptance = Acceptance(self._by_is_greedy[not command.sampling.temperature])
            progress = _Progress(lease, acceptance, self._clock.now, num_pages * self._page_size, num_pages)
            self._progress[command.request_id] = progress
        return progress

    def _name_pages(self, progress: _Progress) -> None:
        """Notes the pages that are now whole, and that the others may have been overwritten."""
        first, lease = progress.num_pages_named, progress.lease
        names = lease.page_names(first)[: progress.num_computed_tokens // self._page_size - first]
        for page_id in (page_ids := lease.page_ids(first)):
            self._page_names.pop(page_id, None)
        self._page_names.update(zip(page_ids, names, strict=False))
        progress.num_pages_named += len(names)
