"""The order in which a pool evicts its idle pages. A request releases its last page first, so that page goes first."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Iterator

from spillover.hicache.pools.reuse import Reuse
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.pools.worth import Cohort, Group


class LeastRecentlyUsed(OrderedDict[Page, None]):
    def add(self, page: Page) -> None:
        self[page] = None

    def remove(self, page: Page) -> None:
        del self[page]

    def touch(self, page: Page) -> None:
        self.move_to_end(page)

    def coldest(self) -> Page | None:
        return next(iter(self), None)


class LeastWorth:
    """Evicts first from the group of cohorts that is worth least, or by LRU while `Reuse` is not trusted.

    A page is useless without its parent. So when a page is next to go but has a child in another cohort, it moves to
    that cohort, behind the child.
    """

    def __init__(self, reuse: Reuse, page_of: Callable[[Node], Page | None]) -> None:
        """`page_of` gives a node's page in the pool that this order is for."""
        self._reuse = reuse
        self._page_of = page_of
        self._cohorts: OrderedDict[Page, Cohort] = OrderedDict()  # least recently used first
        self._queues: dict[Cohort, LeastRecentlyUsed] = {}  # each cohort's pages
        self._groups: dict[Group, OrderedDict[Cohort, LeastRecentlyUsed]] = {}  # A group may be empty, a cohort never.
        self._ranked: list[Group] = []  # the keys of `_groups`, lowest rank first
        self._ranked_at = reuse.worths.num_fits  # Each fit changes the ranks, so `_rank` then sorts them again.

    def __len__(self) -> int:
        return len(self._cohorts)

    def __iter__(self) -> Iterator[Page]:
        if not (self._cohorts and self._reuse.is_trusted):
            yield from self._cohorts
            return
        self._least_worth()  # Only the first page yielded is sure to have no child here.
        for group in self._ranked:
            for queue in self._groups[group].values():
                yield from queue

    def coldest(self) -> Page | None:
        return self._least_worth() if self._cohorts and self._reuse.is_trusted else next(iter(self._cohorts), None)

    def add(self, page: Page) -> None:
        node = page.node
        assert node is not None
        # A span tail or a part is used whenever its parent is.
        self._file(page, self._reuse.cohort_of(node.previous_name if node.ends_span or node.part else node.name))

    def remove(self, page: Page) -> None:
        self._unfile(page, self._cohorts.pop(page))

    def touch(self, page: Page) -> None:
        self.remove(page)
        self.add(page)

    def _file(self, page: Page, cohort: Cohort) -> None:
        self._cohorts[page] = cohort
        if (queue := self._queues.get(cohort)) is None:
            queue = self._queues[cohort] = self._members(cohort.group)[cohort] = LeastRecentlyUsed()
            cohort.watchers += (self._regroup,)
        queue[page] = None

    def _unfile(self, page: Page, cohort: Cohort) -> None:
        queue = self._queues[cohort]
        del queue[page]
        if not queue:
            del self._queues[cohort], self._groups[cohort.group][cohort]
            cohort.watchers = tuple(each for each in cohort.watchers if each != self._regroup)

    def _regroup(self, cohort: Cohort, before: Group) -> None:
        self._members(cohort.group)[cohort] = self._groups[before].pop(cohort)

    def _members(self, group: Group) -> OrderedDict[Cohort, LeastRecentlyUsed]:
        if (queues := self._groups.get(group)) is None:
            self._rank()
            queues = self._groups[group] = OrderedDict()
            insort(self._ranked, group, key=self._reuse.worths.rank)
        return queues

    def _rank(self) -> None:
        worths = self._reuse.worths
        if self._ranked_at != worths.num_fits:
            self._groups = {group: queues for group, queues in self._groups.items() if queues}
            self._ranked, self._ranked_at = sorted(self._groups, key=worths.rank), worths.num_fits

    def _least_worth(self) -> Page:
        """The first page of the lowest group, once the pages that must outlast a child have moved."""
        self._rank()
        while True:
            while not (queues := self._groups[self._ranked[0]]):
                del self._groups[self._ranked.pop(0)]
            cohort = next(iter(queues))
            page = next(iter(queues[cohort]))
            assert page.node is not None
            others = []
            for child in page.node.children:
                if (below := self._page_of(child)) and (other := self._cohorts.get(below, cohort)) is not cohort:
                    others.append(other)
            if not others:
                return page
            # Following any child but the last to go would move a long document again for each question about it.
            self._unfile(page, cohort)
            self._file(page, max(others, key=self._place))

    def _place(self, cohort: Cohort) -> tuple[tuple[float, int], float]:
        """The cohort with the highest place is evicted last."""
        return self._reuse.worths.rank(cohort.group), cohort.left_at


# Both iterate in eviction order, and `add` takes a page as one that was just used.
Order = LeastRecentlyUsed | LeastWorth
