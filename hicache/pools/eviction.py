"""The order in which a pool evicts its idle pages. A request releases its last page first, so that page goes first."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain

from spillover.hicache.pools.reuse import Cohort, Reuse
from spillover.hicache.pools.tree import Node, Page


class LeastRecentlyUsed(OrderedDict[Page, None]):
    def add(self, page: Page) -> None:
        self[page] = None

    def add_first(self, page: Page) -> None:
        self[page] = None
        self.move_to_end(page, last=False)

    def remove(self, page: Page) -> None:
        del self[page]


class LeastWorth:
    """Evicts first from the cohort that `Reuse` ranks lowest.

    A page is useless without its parent, so a page whose child is in a better cohort moves to the child's cohort.
    """

    def __init__(self, reuse: Reuse, page_of: Callable[[Node], Page | None]) -> None:
        """`page_of` gives a node's page in the pool that this order is for."""
        self._reuse = reuse
        self._page_of = page_of
        self._first = LeastRecentlyUsed()
        self._queues: dict[Cohort, LeastRecentlyUsed] = {}  # none is empty
        self._ranked: list[Cohort] = []  # the keys of `_queues`, in their order at the epoch `_ranked_at`
        self._ranked_at = reuse.epoch
        self._cohorts: dict[Page, Cohort] = {}

    def __len__(self) -> int:
        return len(self._first) + len(self._cohorts)

    def __contains__(self, page: Page) -> bool:
        return page in self._cohorts or page in self._first

    def __iter__(self) -> Iterator[Page]:
        self._rank()
        while self._ranked and self._follows_child(next(iter(self._queues[self._ranked[0]]))):
            pass
        return chain(self._first, chain.from_iterable(map(self._queues.__getitem__, self._ranked)))

    def add(self, page: Page) -> None:
        assert page.node is not None
        self._file(page, self._reuse.cohort_of(page.node.name))

    def add_first(self, page: Page) -> None:
        self._first.add_first(page)

    def remove(self, page: Page) -> None:
        if (cohort := self._cohorts.pop(page, None)) is None:
            return self._first.remove(page)
        self._queues[cohort].remove(page)
        if not self._queues[cohort]:
            del self._queues[cohort]
            self._ranked.remove(cohort)
        return None

    def _file(self, page: Page, cohort: Cohort) -> None:
        if cohort not in self._queues:
            self._rank()
            self._queues[cohort] = LeastRecentlyUsed()
            insort(self._ranked, cohort, key=self._reuse.rank)
        self._queues[cohort].add(page)
        self._cohorts[page] = cohort

    def _rank(self) -> None:
        if self._ranked_at != self._reuse.epoch:
            self._ranked_at = self._reuse.epoch
            self._ranked.sort(key=self._reuse.rank)

    def _follows_child(self, page: Page) -> bool:
        assert page.node is not None
        for child in filter(None, map(self._page_of, page.node.children)):
            if (cohort := self._cohorts.get(child)) and cohort is not self._cohorts[page]:
                self.remove(page)
                self._file(page, cohort)
                return True
        return False


# Both iterate in eviction order, and `add` takes a page as one that was just used.
Order = LeastRecentlyUsed | LeastWorth
