"""Drafts by a small model. The ranks run one `DraftPlan` for each token, before the step that verifies them all.

The draft model's probability for the token that it drew says much about whether the model will agree, so acceptance is
measured apart for each level of that *confidence*. A draft goes on for as long as its next token is likely to pay.
"""

import math
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from spillover.clock import Clock
from spillover.workers.logprobs import unpack_logprobs
from spillover.workers.plans import Chunk, DraftPlan, StepDone
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler
from spillover.workers.scheduler.speculation.acceptance import Acceptance, ReplicaAcceptance
from spillover.workers.scheduler.speculation.costs import NO_DRAFTS, Choice
from spillover.workers.scheduler.speculation.draft_pool import DraftPool
from spillover.workers.scheduler.step import SchedulerLimits

# Where measuring starts: for a token that has yet to be drawn, and for one with each eighth of confidence.
_PRIOR = 0.6
_PRIOR_BY_CONFIDENCE = [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.95]


@dataclass(slots=True)
class _Draft:
    """A request's latest draft, and what its earlier ones have shown."""

    overall: Acceptance
    by_confidence: list[Acceptance]
    max_size: int = 0
    tokens: list[int] = field(default_factory=list)
    levels: list[Acceptance] = field(default_factory=list)  # one for each token
    num_computed: int = 0  # of its tokens, by the draft model

    @property
    def chance(self) -> float:
        """That all of its tokens are accepted."""
        return math.prod(level.rate for level in self.levels)


class ModelDrafter:
    def __init__(self, scheduler: Scheduler, limits: SchedulerLimits, page_size: int, clock: Clock) -> None:
        self.pool = DraftPool(limits.draft_model_context, page_size, clock)
        self._scheduler = scheduler
        self._limits = limits
        self._drafts: dict[str, _Draft] = {}  # by request id
        self._acceptance = ReplicaAcceptance([_PRIOR, *_PRIOR_BY_CONFIDENCE])
        self._choice = NO_DRAFTS  # for the step that is held
        self._under_way: dict[Request, _Draft] = {}

    def chances(self, request: Request, max_size: int, cost: float, num_requests: int) -> list[float]:
        command = request.command
        if (draft := self._drafts.get(command.request_id)) is None:
            overall, *by_confidence = self._acceptance.for_request(command)
            draft = self._drafts[command.request_id] = _Draft(overall, by_confidence)
        draft.max_size = min(max_size, self._limits.draft_model_context - len(request.tokens))
        powers = (draft.overall.rate**depth for depth in range(1, draft.max_size + 1))
        if not (chances := list(takewhile(lambda chance: chance > cost, powers))):
            draft.overall.fade()
        share_saved = (sum(chances) - cost * len(chances)) / (num_requests + sum(chances))
        return chances if self.pool.is_worth_catching_up(request, share_saved) else []

    def draft(self, step_id: int, choice: Choice) -> DraftPlan:
        """The plan for the first token. A request that cannot catch up within one step's tokens gets no draft yet."""
        plan, spare_tokens = DraftPlan(step_id, []), self._limits.step_tokens - len(choice.sizes)
        self._choice, self._under_way = choice, {}
        for request in choice.sizes:
            plan.chunks.append(chunk := self.pool.catch_up(request, 1 + spare_tokens))
            spare_tokens -= len(chunk.tokens) - 1
            if chunk.start + len(chunk.tokens) == len(request.tokens):
                draft = self._under_way[request] = self._drafts[request.command.request_id]
                draft.tokens, draft.levels, draft.num_computed = [], [], 0
                _draw_after(chunk, request)
        return plan

    def resume(self, plan: DraftPlan, done: StepDone) -> dict[Request, list[int]] | DraftPlan:
        """Takes a plan's result, and gives the plan for the next token, or else the drafts."""
        rows = [chunk.row for chunk in plan.chunks if chunk.sampling is not None]
        drawn, least = dict(zip(rows, done.committed, strict=True)), self._choice.least_chance
        going_on: dict[Request, _Draft] = {}
        for request, draft in self._under_way.items():
            if not (tokens := drawn.get(request.row)) or request not in self._scheduler.running:
                continue
            level = draft.by_confidence[_confidence(done.packed_logprobs[request.row][0])]
            # The draft model has already run for this token, so only verifying it, about half its cost, is left to pay.
            if draft.tokens and draft.chance * level.rate < least / 2:
                continue
            draft.tokens += tokens
            draft.levels.append(level)
            if draft.chance * draft.overall.rate > least and self._has_room(request, draft):
                going_on[request] = draft
        num_drafted = sum(len(draft.tokens) for draft in self._under_way.values())
        # A plan for a few of the requests takes nearly as long as one for all.
        cost = least * (len(going_on) + len(self._under_way)) / 2
        gain = sum(draft.chance * draft.overall.rate for draft in going_on.values())
        if gain <= cost or num_drafted + len(going_on) > self._choice.budget:
            return {request: draft.tokens for request, draft in self._under_way.items()}
        return DraftPlan(plan.id, [self._next_chunk(request, draft) for request, draft in going_on.items()])

    def learn(self, request: Request, num_accepted: int) -> None:
        draft = self._drafts[request.command.request_id]
        self.pool.confirm(request, min(num_accepted, draft.num_computed))
        for index, level in enumerate(draft.levels[: num_accepted + 1]):
            level.record(index < num_accepted)
            draft.overall.record(index < num_accepted)

    def forget(self, request_id: str) -> None:
        self._drafts.pop(request_id, None)
        self.pool.forget(request_id)

    def _has_room(self, request: Request, draft: _Draft) -> bool:
        size = len(draft.tokens) + 1
        return size <= draft.max_size and self._scheduler.reserve_draft(request, size) == size

    def _next_chunk(self, request: Request, draft: _Draft) -> Chunk:
        draft.num_computed += 1
        chunk = self.pool.chunk(request, len(request.tokens) + len(draft.tokens) - 1, draft.tokens[-1:])
        return _draw_after(chunk, request)


def _draw_after(chunk: Chunk, request: Request) -> Chunk:
    """The draft model draws with the request's own noise, so it often draws the same token as the model."""
    chunk.sampling = replace(request.command.sampling, logprobs=0)
    return chunk


def _confidence(packed_logprobs: bytes) -> int:
    logprobs, num_levels = unpack_logprobs(packed_logprobs), len(_PRIOR_BY_CONFIDENCE)
    assert logprobs is not None
    return min(num_levels - 1, int(num_levels * math.exp(logprobs.chosen)))
