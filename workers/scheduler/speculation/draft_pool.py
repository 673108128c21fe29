"""What the draft model has computed of each request, and when it is worth catching up on the rest.

The draft model has a device pool of its own, in which a request uses the same page ids as in the model's. That pool is
never offloaded or stored, so after a hit the draft model must catch up on the prompt, unless it still has those pages
from an earlier request. A mistake here can only make a draft wrong, and never an answer.

Catching up stalls the whole batch, and the request may be about to end. So it waits until drafts would have saved as
much time as catching up takes, which is the ski-rental rule. It starts at once if that would have paid for each of the
last few requests that were about as far behind, had they been cut off at this one's `max_tokens`.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from spillover.clock import Clock
from spillover.hicache.cache import Lease
from spillover.workers.plans import Chunk, DraftPlan
from spillover.workers.scheduler.request import Request

_FREE_TOKENS = 8  # A request that is this far behind is caught up for about the price of one token.
_RECENT_REQUESTS = 3


class _Decode(NamedTuple):
    """How long a request went on, from when it could first have had a draft."""

    seconds: float
    num_tokens: int


@dataclass(slots=True)
class _Progress:
    """One request's progress, which is discarded when the request gets a new lease."""

    request: Request
    lease: Lease
    peers: deque[_Decode]  # the latest of the finished requests that began about as far behind
    began_at: float
    num_tokens_at_start: int
    caught_up_at: float
    num_computed_tokens: int  # of the request's own; a draft's are counted once they are accepted
    num_pages_named: int
    num_pages_sent: int = 0


class DraftPool:
    def __init__(self, context_length: int, page_size: int, clock: Clock) -> None:
        self._page_size = page_size
        self._row_pages = -(-context_length // page_size)  # in the draft model's page table
        self._clock = clock
        self._progress: dict[str, _Progress] = {}  # by request id
        self._page_names: dict[int, bytes] = {}  # by id, of the whole pages in the pool
        self._catch_up_token_s = 0.0
        self._largest_catch_up = 0  # in tokens
        self._peers: defaultdict[int, deque[_Decode]] = defaultdict(  # by tokens behind, within a factor of four
            lambda: deque([_Decode(0.0, 1)], _RECENT_REQUESTS)
        )

    def is_worth_catching_up(self, request: Request, share_saved: float) -> bool:
        """`share_saved` is the fraction of the replica's time that drafting for this request would save."""
        progress = self._progress_of(request)
        if (num_behind := len(request.tokens) - progress.num_computed_tokens - _FREE_TOKENS) <= 0:
            return True
        num_left = request.max_num_tokens - len(request.tokens)
        likely_left_s = min(peer.seconds * min(1, num_left / peer.num_tokens) for peer in progress.peers)
        saved_s = max(self._clock.now - progress.caught_up_at, likely_left_s) * share_saved
        return saved_s >= num_behind * self._catch_up_token_s

    def catch_up(self, request: Request, max_tokens: int) -> Chunk:
        """The chunk that takes the draft model to the request's last token, or as near to it as it may go."""
        progress = self._progress_of(request)
        start = min(progress.num_computed_tokens, len(request.tokens) - 1)
        progress.num_computed_tokens = end = min(len(request.tokens), start + max_tokens)
        if end == len(request.tokens):
            progress.caught_up_at = self._clock.now
        return self.chunk(request, start, request.tokens[start:end])

    def chunk(self, request: Request, start: int, tokens: list[int]) -> Chunk:
        progress = self._progress_of(request)
        num_sent = progress.num_pages_sent
        new_pages = request.lease.page_ids(num_sent)[: self._row_pages - num_sent]
        progress.num_pages_sent += len(new_pages)
        self._name_pages(progress)
        return Chunk(request.row, start, tokens, num_sent, new_pages, None)

    def confirm(self, request: Request, num_accepted: int) -> None:
        """This many of the drafted tokens that the draft model computed have become the request's."""
        self._progress_of(request).num_computed_tokens += num_accepted

    def time_plan(self, plan: DraftPlan, seconds: float) -> bool:
        """Returns whether the plan had to catch up, so that its time is not what a draft usually costs."""
        num_tokens = plan.num_tokens
        if num_tokens <= _FREE_TOKENS * len(plan.chunks):
            return False
        self._largest_catch_up = max(self._largest_catch_up, num_tokens)
        # A small plan is mostly overhead, so it can show only that the estimate is too high.
        if 2 * num_tokens > self._largest_catch_up or seconds < num_tokens * self._catch_up_token_s:
            self._catch_up_token_s = seconds / num_tokens
        return True

    def forget(self, request_id: str) -> None:
        if progress := self._progress.pop(request_id, None):
            num_tokens = len(progress.request.tokens) - progress.num_tokens_at_start
            progress.peers.append(_Decode(self._clock.now - progress.began_at, max(1, num_tokens)))

    def _progress_of(self, request: Request) -> _Progress:
        request_id, lease = request.command.request_id, request.lease
        if (progress := self._progress.get(request_id)) is None or progress.lease is not lease:
            pages = zip(lease.page_ids(0), lease.page_names(0), strict=False)
            num_pages = len(list(takewhile(lambda page: self._page_names.get(page[0]) == page[1], pages)))
            num_computed = num_pages * self._page_size
            progress = self._progress[request_id] = _Progress(
                request,
                lease,
                peers=self._peers[(len(request.tokens) - num_computed).bit_length() // 2],
                began_at=self._clock.now,
                num_tokens_at_start=len(request.tokens),
                caught_up_at=self._clock.now,
                num_computed_tokens=num_computed,
                num_pages_named=num_pages,
            )
        return progress

    def _name_pages(self, progress: _Progress) -> None:
        """Notes the pages that are now whole, and that the others may have been overwritten."""
        first, lease = progress.num_pages_named, progress.lease
        names = lease.page_names(first)[: progress.num_computed_tokens // self._page_size - first]
        for page_id in (page_ids := lease.page_ids(first)):
            self._page_names.pop(page_id, None)
        self._page_names.update(zip(page_ids, names, strict=False))
        progress.num_pages_named += len(names)
