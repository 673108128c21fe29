"""Structured output inside the core: tells each grammar's matcher the tokens, and passes its masks to rank 0. Pure.

A matcher answers `Open` and each `Advance` with one `Mask`, for the next token. It hears only committed tokens, so
preemption and rollback do not affect it, and another replica can rebuild it.

A mask depends on the token before it, so it is sent after its step's plan, and is computed while the model runs. If it
would hold up other requests, the step goes on without it, and commits no token for that request.

For a draft, a `Peek` asks for the masks that follow its tokens, and changes nothing. The step commits no further than
the masks that come in time.

The scheduler knows none of this. It only skips a request while `Request.is_blocked` is set, which is until the grammar
has been compiled, and from when a step goes on without a mask until that mask arrives.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct

from spillover.clock import Clock
from spillover.workers.messages import Constraint, Output
from spillover.workers.plans import StepMasks
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler
from spillover.workers.scheduler.step import Step

# A step waits for its masks for as long as the quickest of this many recent steps took. Its forward pass hides that.
_STEPS_TIMED = 16
_LEAST_WAIT_S = 0.001
# A step that holds up no other request waits this long. Without a bound, a slow grammar would look like a stuck step.
_IDLE_WAIT_S = 0.1


class Open(Struct, frozen=True):
    matcher_id: int
    tenant: str
    constraint: Constraint
    output: list[int]


class Advance(Struct, frozen=True, tag=True):
    matcher_id: int
    tokens: list[int]


class Peek(Struct, frozen=True, tag=True):
    matcher_id: int
    step_id: int
    draft: list[int]


class Close(Struct, frozen=True, tag=True):
    matcher_id: int


class Mask(Struct, frozen=True, tag=True):
    matcher_id: int
    bits: bytes = b""  # one bit for each token of the vocabulary, lowest first; set if the token is allowed
    error: str | None = None
    is_fault: bool = False  # The replica caused the error, and not the constraint.


class DraftMasks(Struct, frozen=True, tag=True):
    """Answers a `Peek`, unless the matcher's process has died."""

    matcher_id: int
    step_id: int
    bits: list[bytes]  # after each token of the draft, for as long as the grammar allows them


MatcherWork = Open | Advance | Peek | Close


@dataclass(slots=True)
class _Matcher:
    id: int
    request: Request
    position: int  # of the token that its latest mask is for
    bits: bytes | None = None  # None while that mask is being computed


@dataclass(slots=True)
class _Owed:
    """The masks that the newest step needs."""

    positions: list[tuple[_Matcher, int]] = field(default_factory=list)  # that it samples for each matcher
    draft_bits: dict[int, list[bytes] | None] = field(default_factory=dict)  # by matcher id; None until they arrive


class Masks:
    def __init__(self, scheduler: Scheduler, max_ahead: int, clock: Clock) -> None:
        """Up to `max_ahead` waiting requests of each tenant have their grammars compiled."""
        self._scheduler = scheduler
        self._max_ahead = max_ahead
        self._clock = clock
        self._by_id: dict[int, _Matcher] = {}
        self._by_request_id: dict[str, _Matcher] = {}
        self._ids = count(1)
        self._num_queue_changes = 0  # that `_open_ahead` has seen
        self._step_times_s: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._owed: _Owed | None = None
        self._to_rank: list[StepMasks] = []
        self._to_matchers: list[MatcherWork] = []

    def expect(self, step: Step) -> None:
        """Notes the masks that a newly planned step needs."""
        for request, chunk in zip(step.requests, step.plan.chunks, strict=True):
            if not chunk.is_masked:
                continue
            owed = self._owed = self._owed or _Owed()
            if request.is_finished:  # It ended while the step was held.
                continue
            matcher = self._by_request_id[request.command.request_id]
            owed.positions.append((matcher, chunk.start + len(chunk.tokens)))
            if chunk.draft:
                owed.draft_bits[matcher.id] = None
                self._to_matchers.append(Peek(matcher.id, step.plan.id, chunk.draft))

    def release(self) -> bool:
        """Sends the newest step's masks, once all have arrived or the step can wait no longer.

        Returns whether another step may be planned. That waits for these masks, so that it can leave out a request
        whose mask is late.
        """
        if (owed := self._owed) is None:
            return True
        step, is_oldest = self._scheduler.steps[-1], len(self._scheduler.steps) == 1
        live = [(matcher, position) for matcher, position in owed.positions if not matcher.request.is_finished]
        current = [matcher for matcher, position in live if matcher.position == position]
        late = [matcher for matcher in current if matcher.bits is None]
        # A matcher at another position has yet to hear an earlier step's token. If no step is earlier, the matcher's
        # chunk is stale, and gets no mask.
        if not is_oldest and (late or len(current) < len(live)):
            return False
        lacks_draft_bits = any(owed.draft_bits.get(matcher.id, ()) is None for matcher in current)
        if (late or lacks_draft_bits) and not self._has_waited_enough(len(late)):
            return False
        for matcher in late:
            matcher.request.is_blocked = True
        bits = {
            matcher.request.row: [matcher.bits, *(owed.draft_bits.get(matcher.id) or ())]
            for matcher in current
            if matcher.bits is not None
        }
        self._to_rank.append(StepMasks(step.plan.id, bits))
        self._owed = None
        return True

    def receive(self, mask: Mask) -> list[Output]:
        """Takes a matcher's answer. If that is an error, it aborts the request and returns the request's output."""
        if (matcher := self._by_id.get(mask.matcher_id)) is None:
            return []
        if mask.error is not None:
            return self._scheduler.abort(matcher.request.command.request_id, mask.error, mask.is_fault)
        matcher.bits, matcher.request.is_blocked = _allow_stop_tokens(mask.bits, matcher.request), False
        return []

    def receive_for_draft(self, masks: DraftMasks) -> None:
        matcher = self._by_id.get(masks.matcher_id)
        if matcher and self._owed and masks.step_id == self._scheduler.steps[-1].plan.id:
            self._owed.draft_bits[matcher.id] = [_allow_stop_tokens(bits, matcher.request) for bits in masks.bits]

    def follow(self, outputs: list[Output]) -> None:
        """Advances the matchers of the requests that got tokens, and closes those of the requests that finished."""
        for output in outputs if self._by_id else ():
            if (matcher := self._by_request_id.get(output.request_id)) is None:
                continue
            if matcher.request.is_finished:
                del self._by_id[matcher.id], self._by_request_id[output.request_id]
                self._to_matchers.append(Close(matcher.id))
            elif tokens := matcher.request.tokens[matcher.position :]:
                matcher.position, matcher.bits = matcher.position + len(tokens), None
                self._to_matchers.append(Advance(matcher.id, tokens))

    def time_step(self) -> None:
        """Called when the oldest step has finished, before the scheduler takes its result."""
        self._step_times_s.append(self._scheduler.step_age_s)

    def take_outbox(self) -> tuple[list[StepMasks], list[MatcherWork]]:
        """The messages for rank 0, and those for the matchers."""
        if self._num_queue_changes != self._scheduler.num_queue_changes:
            self._num_queue_changes = self._scheduler.num_queue_changes
            self._open_ahead()
        outbox, self._to_rank, self._to_matchers = (self._to_rank, self._to_matchers), [], []
        return outbox

    def _has_waited_enough(self, num_late: int) -> bool:
        wait_s = max(_LEAST_WAIT_S, min(self._step_times_s, default=0))
        if num_late == len(self._scheduler.requests):
            wait_s = max(wait_s, _IDLE_WAIT_S)
        return self._clock.reached(self._scheduler.step_begun_at + wait_s)

    def _open_ahead(self) -> None:
        """Compiles the grammars of each tenant's first waiting requests, so that no tenant waits behind another."""
        num_ahead: Counter[str] = Counter()
        for request in self._scheduler.tenants.waiting:
            command = request.command
            if command.constraint is None:
                continue
            num_ahead[tenant := command.namespace.tenant] += 1
            if num_ahead[tenant] <= self._max_ahead and command.request_id not in self._by_request_id:
                matcher = _Matcher(next(self._ids), request, len(request.tokens))
                self._by_id[matcher.id] = self._by_request_id[command.request_id] = matcher
                output = request.tokens[len(command.prompt) :]
                self._to_matchers.append(Open(matcher.id, tenant, command.constraint, output))


def _allow_stop_tokens(bits: bytes, request: Request) -> bytes:
    """Allows the request's stop tokens wherever the grammar may end.

    A matcher knows only the end tokens in the model's configs. The token that ends a model's turn may be named by its
    tokenizer alone, and then it arrives as a stop token.
    """
    others = request.stop_token_ids - request.eos_token_ids
    if not (bits and others and any(bits[token // 8] >> token % 8 & 1 for token in request.eos_token_ids)):
        return bits
    widened = bytearray(bits)
    for token in others:
        widened[token // 8] |= 1 << token % 8
    return bytes(widened)
