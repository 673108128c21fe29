"""The page ids of one tier, and the fence on their reuse.

An id is free only when no request uses the page, no node owns it and no transfer can touch it. A page that a node owns
and no request uses is *idle*. Idle pages are kept in eviction order.

A fallback checkpoint is as large as any other, and seldom hits. So only the latest few wait their turn in that order,
and the others are evicted first.
"""

from collections import OrderedDict
from collections.abc import Iterator

from spillover.hicache.pools.fair_shares import Occupancy
from spillover.hicache.pools.holds import HeldLast
from spillover.hicache.pools.tree import Node, Page, Role
from spillover.hicache.status import PoolStatus

_FALLBACK_SHARE = 1 / 8  # of the pool


class Pool:
    def __init__(self, num_pages: int, order: HeldLast, occupancy: Occupancy) -> None:
        self.num_pages = num_pages
        self.num_draining = 0  # pages that will be free when their transfers end
        self._num_parts = 0  # pages that the parts of entries own
        self._free = list(reversed(range(num_pages)))
        self._idle = order
        self._fallbacks: OrderedDict[Page, None] = OrderedDict()  # the idle ones that wait their turn, oldest first
        self._occupancy = occupancy

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        """The pages that can be allocated without taking any from a request."""
        return len(self._free) + self.num_draining + len(self._idle)

    @property
    def is_shared(self) -> bool:
        return self._occupancy.is_shared

    def take(self) -> Page:
        """Allocates a free page, which the caller must release."""
        return Page(self._free.pop())

    def acquire(self, page: Page) -> None:
        if not page.users:
            self._remove_idle(page)
        page.users += 1

    def release(self, page: Page) -> None:
        page.users -= 1
        if page.users:
            return
        if page.node is None:
            self._retire(page)
        elif page.node.is_spare:
            self._idle.add_first(page)
        else:
            self._idle.add(page)
            self._note_used(page)

    def own(self, page: Page, node: Node) -> None:
        page.node = node
        self._num_parts += node.part is not None
        self._occupancy.change(node.tenant, 1)

    def disown(self, page: Page) -> None:
        assert page.node is not None
        self._num_parts -= page.node.part is not None
        self._occupancy.change(page.node.tenant, -1)
        page.node = None
        if not page.users:
            self._remove_idle(page)
            self._retire(page)

    def begin_transfer(self, page: Page) -> None:
        page.transfers += 1

    def end_transfer(self, page: Page) -> None:
        page.transfers -= 1
        if not page.transfers and not page.users and page.node is None:
            self.num_draining -= 1
            self._free.append(page.id)

    def touch(self, page: Page) -> None:
        """Counts a node's page as just used."""
        if not page.users:
            self._idle.touch(page)
            self._note_used(page)

    def demote(self, page: Page) -> None:
        """Makes a node's page the next to be evicted."""
        if not page.users:
            self._remove_idle(page)
            self._idle.add_first(page)

    def end_hold(self, page: Page) -> None:
        self._idle.end_hold(page)

    def coldest(self) -> Page | None:
        return self._idle.coldest()

    def coldest_first(self) -> Iterator[Page]:
        """The pool must not change during the iteration."""
        return iter(self._idle)

    def status(self) -> PoolStatus:
        free, cached = len(self._free), len(self._idle)
        in_use = self.num_pages - free - cached
        return PoolStatus(self.num_pages, free, cached, in_use, self._idle.num_held, self._num_parts)

    def _remove_idle(self, page: Page) -> None:
        self._idle.remove(page)
        self._fallbacks.pop(page, None)

    def _note_used(self, page: Page) -> None:
        if (node := page.node) is None or node.part is None:
            return
        self._fallbacks.pop(page, None)
        if node.role is Role.FALLBACK and not node.hold_s:
            self._fallbacks[page] = None
            if len(self._fallbacks) > self.num_pages * _FALLBACK_SHARE:
                self.demote(next(iter(self._fallbacks)))

    def _retire(self, page: Page) -> None:
        if page.transfers:
            self.num_draining += 1
        else:
            self._free.append(page.id)
