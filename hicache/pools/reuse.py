"""Learns from the traffic how soon pages are used again. Pure: its time, the *epoch*, counts pages entering the cache.

When a request ends, each of its pages is given a *kind*, and joins the *cohort* of that kind and the present epoch.
Pages are remembered by name long after they are evicted, so a reuse is seen whether or not it hits. The number of
reuses over the time spent waiting for them gives each kind's reuse rate at each age. A cohort's *worth* is the most
hits that its pages can earn for each epoch that they occupy, if they are kept for the best length of time.

No kind and no age is favoured in advance. In traffic that loops, for example, the oldest pages are worth most.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_EPOCHS_TO_FILL = 16  # The cache fills once in this many epochs, which sets how finely ages are told apart.
_MIN_EPOCH_PAGES = 8
_MIN_REQUESTS = 64  # Until this many requests have ended, pages are evicted by age.
_HORIZON = 2**9 - 1  # epochs that a page is remembered; a small cache fills many times before a user replies
# A name takes about 200 bytes. Once the names exceed both of these bounds, the oldest are forgotten early.
_AMPLE_NAMES = 1 << 19
_NAMES_PER_PAGE = 8
_KEEP = 1 - 1 / (2 * _HORIZON)  # the share of the evidence that is kept from one epoch to the next
_WIDTHS = [2**span for span in range(_HORIZON.bit_length())]  # Ages are grouped in spans of this many epochs.

# A kind is the conversation's turn and the number of pages that the turn added, both on a log scale. For a page that
# other conversations share, it is -1 and the number of those conversations, on a log scale.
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
    """One kind's history of reuse. Each list has an entry for each span of age."""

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
        # The key None is for all kinds together.
        self._worths: dict[Kind | None, list[float]] = {None: [0.0] * len(_WIDTHS)}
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
        for _ in range(2 * num_new):  # Names are forgotten a few at a time, so that no step pays for a whole epoch.
            oldest = next(iter(self._pages.values())).cohort
            if self.epoch - oldest.epoch < _HORIZON and len(self._pages) <= self._max_names:
                break
            self._pages.popitem(last=False)
            self._stop_waiting(oldest, has_returned=False)

    def cohort_of(self, name: bytes) -> Cohort:
        return memory.cohort if (memory := self._pages.get(name)) else self._cohort(None)

    def rank(self, cohort: Cohort) -> tuple[float, int]:
        """The lowest rank is evicted first. Ranks change only with `epoch`, and follow age until there is evidence."""
        age = self.epoch - cohort.epoch
        if age >= _HORIZON:
            return 0.0, cohort.epoch
        if cohort.kind is None and age < _EPOCHS_TO_FILL:
            return math.inf, cohort.epoch
        return self._worths.get(cohort.kind, self._worths[None])[_span(age)], cohort.epoch

    def _cohort(self, kind: Kind | None) -> Cohort:
        if (cohort := self._cohorts.get((kind, self.epoch))) is None:
            cohort = self._cohorts[kind, self.epoch] = Cohort(kind, self.epoch)
            if kind is not None:  # Only kinds with evidence are aged, and ageing is what drops their cohorts.
                self._evidence.setdefault(kind, _Evidence())
        return cohort

    def _stop_waiting(self, cohort: Cohort, has_returned: bool) -> None:
        """One of the cohort's pages was reused or forgotten. A forgotten page is no evidence about later ages."""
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
        """Recomputes the worths. A kind's rate at one age is smoothed towards its rate over all ages, and that towards
        the rate of all kinds. Each prior weighs as much as one request.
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
    """The share of an epoch that a cohort's pages wait. In their first epoch they arrive halfway, on average."""
    return 1.0 if span else 0.5


def _worths(rates: Sequence[float]) -> list[float]:
    """For a page in the middle of each span: the best ratio of hits to time kept, over every age to evict it at."""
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
