"""Measures what a drafted token costs, and picks the drafts that give the most tokens a second.

A *cost* is the time that one drafted token adds to a step, over the time that one request's token takes in a plain
step. It is near 0 while a step is bound by reading the weights, and near 1 once it is bound by arithmetic. It is found
by comparing a step that has drafts with a recent plain step of the same requests, so it includes everything: the draft
model, the wait for the previous step's result, and attention over long contexts.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import median
from typing import NamedTuple

from spillover.workers.scheduler.request import Request

_UNMEASURED_COST = 0.12  # low enough that a likely draft is tried, and so measured
_TRIAL_TOKENS = 3
_LEAST_COST = 0.02  # Noise can make a draft look free.
_MIN_SAMPLES, _MAX_SAMPLES = 3, 9
_COMPARABLE_STEPS = 32  # A plain step is the yardstick for this many steps after it.
_FORGET_AFTER_STEPS = 512  # without a sample, so that a cost that stopped all drafts is measured again
_MAX_FORGET_AFTER_STEPS = 8192  # The wait doubles for as long as each new measurement stops them again.
_LEAST_SPEED_UP = 1.03


class Choice(NamedTuple):
    """The drafts that one step should have."""

    sizes: dict[Request, int]  # Requests that get none are left out.
    least_chance: float  # A token pays if it is likelier than this to be accepted.
    budget: int  # the most tokens, over all drafts


NO_DRAFTS = Choice({}, 1.0, 0)


class DecodeBatch(NamedTuple):
    """A decode step before any draft is added."""

    num_requests: int
    context_tokens: int  # over all of them

    @property
    def bucket(self) -> tuple[int, int]:
        """Batches share their costs if their sizes, and their mean contexts in 1,024s, are within a power of two."""
        return self.num_requests.bit_length(), (self.context_tokens // self.num_requests >> 10).bit_length()


@dataclass(slots=True)
class _Samples:
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))
    steps_since_last: int = 0
    forget_after_steps: int = _FORGET_AFTER_STEPS


class DraftCosts:
    def __init__(self) -> None:
        self._samples: defaultdict[tuple[int, int], _Samples] = defaultdict(_Samples)
        self._plain_s: deque[float] = deque(maxlen=3)  # of the last plain steps, all with `_plain_requests`
        self._plain_requests = 0
        self._steps_since_plain = 0
        self._sizes_seen: set[int] = set()

    def cost(self, batch: DecodeBatch) -> float | None:
        """None if the next step must be plain, to have something to compare with."""
        samples = self._samples[batch.bucket]
        is_known = len(samples.costs) >= _MIN_SAMPLES
        if not self._has_plain_step(batch) and not (is_known and samples.steps_since_last < _COMPARABLE_STEPS):
            return None
        return max(_LEAST_COST, median(samples.costs)) if is_known else _UNMEASURED_COST

    def budget(self, batch: DecodeBatch, room: int) -> int:
        """How many tokens a step may draft. Only a few while their cost is a guess, since it may be far too low."""
        is_known = len(self._samples[batch.bucket].costs) >= _MIN_SAMPLES
        return room if is_known else min(room, max(_TRIAL_TOKENS, batch.num_requests // 2))

    def record(self, batch: DecodeBatch, num_drafted: int, seconds: float) -> None:
        samples = self._samples[batch.bucket]
        samples.steps_since_last += 1
        if samples.steps_since_last == samples.forget_after_steps:
            samples.costs.clear()
            samples.forget_after_steps = min(2 * samples.forget_after_steps, _MAX_FORGET_AFTER_STEPS)
        if (size := batch.num_requests + num_drafted) not in self._sizes_seen:
            self._sizes_seen.add(size)  # The first step of a size may compile or record something.
        elif not num_drafted:
            if not self._has_plain_step(batch):
                self._plain_s.clear()
            self._plain_s.append(seconds)
            self._plain_requests, self._steps_since_plain = batch.num_requests, 0
        elif self._has_plain_step(batch) and (plain_s := median(self._plain_s)):
            samples.costs.append((seconds / plain_s - 1) * batch.num_requests / num_drafted)
            samples.steps_since_last = 0
            if len(samples.costs) > _MIN_SAMPLES:
                samples.forget_after_steps = _FORGET_AFTER_STEPS
        self._steps_since_plain += 1

    def forget_plain_steps(self) -> None:
        """Other requests have joined the batch, so earlier plain steps say nothing of the next."""
        self._plain_requests = 0

    def _has_plain_step(self, batch: DecodeBatch) -> bool:
        return self._plain_requests == batch.num_requests and self._steps_since_plain <= _COMPARABLE_STEPS


def choose(chances: Mapping[Request, Sequence[float]], num_requests: int, cost: float, budget: int) -> Choice:
    """Takes the likeliest tokens for as long as each raises the expected tokens a second.

    A request's `chances` say how likely each token of its draft is to be accepted, so they never rise. Time is counted
    in one request's share of a plain step.
    """
    offers = [(chance, request) for request, each in chances.items() for chance in each]
    sizes: dict[Request, int] = {}
    tokens = time = float(num_requests)
    for chance, request in sorted(offers, key=itemgetter(0), reverse=True)[:budget]:
        if chance <= cost * tokens / time:
            break
        sizes[request] = sizes.get(request, 0) + 1
        tokens, time = tokens + chance, time + cost
    return Choice(sizes if tokens / time >= _LEAST_SPEED_UP else {}, cost * tokens / time, budget)
