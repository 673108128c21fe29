"""Adds drafts to the steps that the scheduler plans, when they are likely to save time.

A drafted token is accepted only if it is the token that the request draws there, so to the request a draft is only
a change of batch.

Only a step of decodes takes drafts. A draft follows the request's last token, so such a step is *held* until the steps
before it have finished, and until the draft model, if there is one, has run. No step is planned behind it, since it may
commit any number of tokens. A step that takes no draft passes straight through, and overlaps the one before it.
"""

from typing import Protocol

from spillover.clock import Clock
from spillover.workers.messages import Output
from spillover.workers.plans import DraftPlan, StepDone
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler
from spillover.workers.scheduler.speculation.costs import NO_DRAFTS, Choice, DecodeBatch, DraftCosts, choose
from spillover.workers.scheduler.speculation.draft_model import ModelDrafter
from spillover.workers.scheduler.speculation.ngram import NgramDrafter
from spillover.workers.scheduler.step import SchedulerLimits, Step


class Drafter(Protocol):
    def chances(self, request: Request, max_size: int, cost: float, num_requests: int) -> list[float]:
        """How likely each token of a draft is to be accepted, for as long as that is above its `cost`."""

    def draft(self, step_id: int, choice: Choice) -> dict[Request, list[int]] | DraftPlan:
        """The drafts, or the first plan with which the ranks make them."""

    def learn(self, request: Request, num_accepted: int) -> None: ...

    def forget(self, request_id: str) -> None: ...


class Speculator:
    def __init__(self, scheduler: Scheduler, limits: SchedulerLimits, page_size: int, clock: Clock) -> None:
        self.num_drafted = self.num_accepted = 0
        self._scheduler = scheduler
        self._limits = limits
        self._model = ModelDrafter(scheduler, limits, page_size, clock) if limits.draft_model_context else None
        self._drafter: Drafter = self._model or NgramDrafter()
        self._costs = DraftCosts()
        self._held: Step | None = None
        self._draft_plan: DraftPlan | None = None  # that the ranks are running for the held step
        self._has_begun_drafting = False  # for the held step
        self._has_caught_up = False  # The oldest step waited for the draft model to catch up, so it is not timed.
        self._outbox: list[DraftPlan] = []

    def plan(self) -> Step | None:
        """The next step for the ranks, or None if there is none yet."""
        steps = self._scheduler.steps
        if self._held is None:
            if (steps and steps[-1].num_drafted) or (step := self._scheduler.plan()) is None:
                return None
            if step is not steps[0] and not self._choose(step).sizes:
                return step
            self._held, self._has_begun_drafting = step, False
        if self._held is not steps[0]:
            return None
        if not self._has_begun_drafting:
            self._has_begun_drafting = True
            self._draft(self._held)
        if self._draft_plan is not None:
            return None
        step, self._held = self._held, None
        return step

    def take_outbox(self) -> list[DraftPlan]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def receive_draft_result(self, done: StepDone) -> bool:
        """Takes the result if it is the draft model's, and returns whether it was."""
        if self._model is None or (plan := self._draft_plan) is None:
            return False
        self._has_caught_up |= self._model.pool.time_plan(plan, self._scheduler.step_age_s)
        self._advance_draft(self._model.resume(plan, done))
        return True

    def measure(self, done: StepDone) -> None:
        """Called when the oldest step has finished, before the scheduler takes its result."""
        step, has_caught_up, self._has_caught_up = self._scheduler.steps[0], self._has_caught_up, False
        if not self._takes_drafts(step):
            self._costs.forget_plain_steps()
            return
        if not has_caught_up:
            self._costs.record(_batch_of(step), step.num_drafted, self._scheduler.step_age_s)
        if step.num_drafted:
            for request, chunk, tokens in zip(step.requests, step.plan.chunks, done.committed, strict=True):
                if chunk.draft and not request.is_finished:
                    self.num_drafted += len(chunk.draft)
                    self.num_accepted += (num_accepted := max(0, len(tokens) - 1))
                    self._drafter.learn(request, num_accepted)

    def follow(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.finish_reason:
                self._drafter.forget(output.request_id)

    def _takes_drafts(self, step: Step) -> bool:
        plan = step.plan
        if not self._limits.draft_tokens or step.num_tokens > len(plan.chunks) or plan.load_id or plan.slot_fills:
            return False
        return all(chunk.sampling is not None for chunk in plan.chunks)

    def _choose(self, step: Step) -> Choice:
        num_requests = len(step.requests)
        if (room := self._limits.max_samples - num_requests) <= 0 or not self._takes_drafts(step):
            return NO_DRAFTS
        if (cost := self._costs.cost(batch := _batch_of(step))) is None or cost >= 1:
            return NO_DRAFTS
        budget = self._costs.budget(batch, room)
        # A trial keeps to the same few requests, or a draft model would catch up on every request for it.
        candidates = step.requests[:budget] if budget < room else step.requests
        chances = {
            request: self._drafter.chances(request, min(max_size, self._limits.draft_tokens), cost, num_requests)
            for request in candidates
            if self._is_live(request) and (max_size := request.max_draft_size) > 0
        }
        return choose(chances, num_requests, cost, budget)

    def _draft(self, step: Step) -> None:
        choice, reserve = self._choose(step), self._scheduler.reserve_draft
        if sizes := {request: fits for request, size in choice.sizes.items() if (fits := reserve(request, size))}:
            self._advance_draft(self._drafter.draft(step.plan.id, choice._replace(sizes=sizes)))

    def _advance_draft(self, drafts: dict[Request, list[int]] | DraftPlan) -> None:
        """Sends the draft model its next plan, or adds the finished drafts to the held step."""
        if isinstance(drafts, DraftPlan):
            self._draft_plan = drafts
            self._outbox.append(drafts)
            return
        step, self._draft_plan = self._scheduler.steps[0], None
        for request, chunk in zip(step.requests, step.plan.chunks, strict=True):
            if (draft := drafts.get(request)) and self._is_live(request):
                self._scheduler.add_draft(step, request, chunk, draft)

    def _is_live(self, request: Request) -> bool:
        """False if the request has stopped or been rolled back since the step was planned."""
        return request in self._scheduler.running and not request.num_stale_steps


def _batch_of(step: Step) -> DecodeBatch:
    return DecodeBatch(len(step.requests), sum([chunk.start for chunk in step.plan.chunks]))
