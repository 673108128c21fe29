"""Learns from the traffic how soon pages are wanted again. Pure, with a clock that counts pages entering the cache.

When a request ends, each of its pages gets a *kind*, and joins that kind's *cohort* for the present epoch. Pages are
remembered by name long after they are evicted, so a return is seen whether or not it hits. Returns over time spent
waiting give each kind's rate of reuse at each age. A cohort's worth is then the most hits for each epoch of space that
its pages can earn, if they are kept for the best length of time.

Nothing here says which kinds are good, or that young pages are: in a loop the old ones are worth most.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_EPOCHS_TO_FILL = 16  # the cache: how finely ages are told apart
_MIN_EPOCH_PAGES = 8
_MIN_REQUESTS = 64  # Until then the order is by age.
_HORIZON = 2**9 - 1  # epochs for which a page is remembered. A tight cache fills many times before a user replies.
# A name takes about 200 bytes. Past both of these bounds the oldest are forgotten early.
_AMPLE_NAMES = 1 << 19
_NAMES_PER_PAGE = 8
_KEEP = 1 - 1 / (2 * _HORIZON)  # of the evidence, each epoch
_WIDTHS = [2**span for span in range(_HORIZON.bit_length())]  # of the spans of age, in epochs

# Turns before this one and pages that it added; or, for a page that other conversations share, -1 and their number.
Kind = tuple[int, int]


@dataclass(eq=False, slots=True)
class Cohort:
    kind: Kind | None  # None for pages whose request has not ended
    epoch: int
    num_waiting: int = 0  # pages that have not returned


@dataclass(slots=True)
class _Memory:
    cohort: Cohort
    turn: int  # of the request that added the page
    uses: int


@dataclass(slots=True)
class _Evidence:
    """By span of age."""

    returns: list[float] = field(default_factory=lambda: [0.0] * len(_WIDTHS))
    waits: list[float] = field(default_factory=lambda: [0.0] * len(_WIDTHS))  # pages times epochs
    waiting: list[int] = field(default_factory=lambda: [0] * len(_WIDTHS))  # pages that have not returned


class Reuse:
    def __init__(self, num_pages: int) -> None:
        self.epoch = 0
        self._epoch_pages = max(_MIN_EPOCH_PAGES, num_pages // _EPOCHS_TO_FILL)
        self._max_names = max(_AMPLE_NAMES, _NAMES_PER_PAGE * num_pages)
        self._num_entered = 0  # in this epoch
        self._pages: OrderedDict[bytes, _Memory] = OrderedDict()  # by name, oldest first
        self._cohorts: dict[tuple[Kind | None, int], Cohort] = {}
        self._evidence: dict[Kind | None, _Evidence] = defaultdict(_Evidence)
        self._worths: dict[Kind | None, list[float]] = {None: [0.0] * len(_WIDTHS)}  # None pools every kind
        self._num_requests = self._num_pages = 0

    def record(self, names: Sequence[bytes], num_entered: int) -> None:
        """A request has ended with these pages, of which `num_entered` were in neither pool."""
        if not names:
            return
        self._advance(max(0, num_entered))
        self._num_requests += 1
        self._num_pages += len(names)
        known = [self._pages.pop(name, None) for name in names]
        num_new = known.count(None)
        turn = next((memory.turn + bool(num_new) for memory in reversed(known) if memory), 0)
        own = self._cohort((turn.bit_length(), (num_new.bit_length() + 1) // 2))
        for name, memory in zip(names, known, strict=True):
            if memory is None:
                memory = _Memory(own, turn, uses=1)
            else:
                self._stop_waiting(memory.cohort, has_returned=True)
                num_others = memory.uses - (turn - memory.turn)
                memory.cohort = self._cohort((-1, num_others.bit_length())) if num_others > 0 else own
                memory.uses += 1
            memory.cohort.num_waiting += 1
            self._evidence[memory.cohort.kind].waiting[0] += 1
            self._pages[name] = memory
        for _ in range(2 * num_new):  # A few at a time, so that no step pays for a whole epoch.
            oldest = next(iter(self._pages.values())).cohort
            if self.epoch - oldest.epoch < _HORIZON and len(self._pages) <= self._max_names:
                break
            self._pages.popitem(last=False)
            self._stop_waiting(oldest, has_returned=False)

    def cohort_of(self, name: bytes) -> Cohort:
        return memory.cohort if (memory := self._pages.get(name)) else self._cohort(None)

    def rank(self, cohort: Cohort) -> tuple[float, int]:
        """The lowest goes first. It changes only with `epoch`. Without evidence, the order is by age."""
        age = self.epoch - cohort.epoch
        if age >= _HORIZON:
            return 0.0, cohort.epoch
        if cohort.kind is None and age < _EPOCHS_TO_FILL:
            return math.inf, cohort.epoch
        return self._worths.get(cohort.kind, self._worths[None])[_span(age)], cohort.epoch

    def _cohort(self, kind: Kind | None) -> Cohort:
        if (cohort := self._cohorts.get((kind, self.epoch))) is None:
            cohort = self._cohorts[kind, self.epoch] = Cohort(kind, self.epoch)
        return cohort

    def _stop_waiting(self, cohort: Cohort, has_returned: bool) -> None:
        """For one of its pages. One that is forgotten says nothing about the ages that it did not reach."""
        cohort.num_waiting -= 1
        if (age := self.epoch - cohort.epoch) < _HORIZON:
            evidence, span = self._evidence[cohort.kind], _span(age)
            evidence.waiting[span] -= 1
            evidence.returns[span] += has_returned
            evidence.waits[span] += _share(span) / 2

    def _advance(self, num_entered: int) -> None:
        num_epochs, self._num_entered = divmod(self._num_entered + num_entered, self._epoch_pages)
        for _ in range(num_epochs):
            self.epoch += 1
            self._cohorts.pop((None, self.epoch - 1), None)
            for kind, evidence in self._evidence.items():
                self._age(kind, evidence)
        if num_epochs and self._evidence and self._num_requests >= _MIN_REQUESTS:
            self._fit(_KEEP**num_epochs)

    def _age(self, kind: Kind | None, evidence: _Evidence) -> None:
        """An epoch has passed, so the oldest cohort in each span leaves it."""
        for span, width in reversed(list(enumerate(_WIDTHS))):
            evidence.waits[span] += evidence.waiting[span] * _share(span)
            if cohort := self._cohorts.get((kind, self.epoch - (2 * width - 1))):
                evidence.waiting[span] -= cohort.num_waiting
                if span + 1 < len(_WIDTHS):
                    evidence.waiting[span + 1] += cohort.num_waiting
        self._cohorts.pop((kind, self.epoch - _HORIZON), None)

    def _fit(self, keep: float) -> None:
        """Each estimate leans, with the weight of one request, on a broader one: a kind's rate at an age on its rate
        over all ages, and that on the rate of all kinds.
        """
        kinds = self._evidence.values()
        for evidence in kinds:
            evidence.returns = [keep * each for each in evidence.returns]
            evidence.waits = [keep * each for each in evidence.waits]
        returns = map(sum, zip(*(evidence.returns for evidence in kinds), strict=True))
        waits = map(sum, zip(*(evidence.waits for evidence in kinds), strict=True))
        pooled = [returned / waited if waited else 0.0 for returned, waited in zip(returns, waits, strict=True)]
        self._worths[None] = _worths(pooled)

        prior = self._num_pages / self._num_requests
        for kind, evidence in self._evidence.items():
            expected = [rate * waited for rate, waited in zip(pooled, evidence.waits, strict=True)]
            factor = (sum(evidence.returns) + prior) / (sum(expected) + prior)
            spans = zip(pooled, evidence.returns, expected, strict=True)
            self._worths[kind] = _worths([rate * factor * (n + prior) / (e * factor + prior) for rate, n, e in spans])


def _span(age: int) -> int:
    return (age + 1).bit_length() - 1


def _share(span: int) -> float:
    """Of an epoch, that a cohort's pages wait through. They join in the course of their first."""
    return 1.0 if span else 0.5


def _worths(rates: Sequence[float]) -> list[float]:
    """From the middle of each span of age: the best ratio of hits to time kept, over every age at which to give up."""
    worths = []
    for first in range(len(rates)):
        waiting, hits, kept, best = 1.0, 0.0, 0.0, 0.0
        for span in range(first, len(rates)):
            rate, width = rates[span], _WIDTHS[span] / (2 if span == first else 1)
            returning = -waiting * math.expm1(-rate * width)
            hits, kept = hits + returning, kept + (returning / rate if returning else waiting * width)
            waiting -= returning
            best = max(best, hits / kept)
        worths.append(best)
    return worths
