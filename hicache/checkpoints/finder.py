"""Finds the last checkpoint within a lease's cached pages, in the pools or in the store. A hit ends there.

Checkpoints are sparse, so the store is first *scanned* for the entries that might make a later one than the pools have.
The best is then fetched, while the request still queues if its pages need no more room. If any part fails to come, the
next best is tried, so a missing object makes a hit shorter and never wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from spillover.hicache.pools.parts import Parts
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.store.reader import Reader, Search

_MAX_FAILED_FETCHES = 3


@dataclass(slots=True)
class Attempt:
    """A checkpoint that the lease is trying to get. At boundary 0 it has no nodes."""

    boundary: int
    search: Search  # for all of its nodes
    needs_store: bool
    pages: dict[Node, Page] = field(default_factory=dict)  # acquired on the device so far
    tier: str = "device"  # the slowest that has supplied one of them


class Finder:
    def __init__(self, parts: Parts, tiers: Tiers, reader: Reader, path: Sequence[Node], search: Search) -> None:
        """`search` is the lease's search for its pages."""
        self.failed: set[int] = set()  # the boundaries whose checkpoints the store seemed to have, but did not supply
        self.unfetched: str | None = None  # why it went on without the store
        self._parts = parts
        self._tiers = tiers
        self._reader = reader
        self._path = path
        self._pages_search = search
        self._end = 0  # the boundary up to which the lease has pages, or expects them
        self._attempt: Attempt | None = None
        self._scan: Search | None = None
        self._is_stored: dict[tuple[int, int], bool] = {}  # by group and index, for the entries that were scanned
        self._uses_store = True
        self._pinned: list[Node] = []  # Until the lease closes, so that a damaged part is remembered, and replaced.

    @property
    def is_awaited(self) -> bool:
        search = self._scan or (self._attempt and self._attempt.search)
        return bool(search and search.is_awaited)

    def expect(self, end: int) -> None:
        """Starts on the store, for a request that is queued. Its pages come first, so they must have their room."""
        if not self._end and not any(node.is_hole for node in self._path[1 : end + 1]):
            self._end = end
            self._choose()

    def attempt(self, end: int) -> Attempt | None:
        """The checkpoint to get, for a lease that has matched pages up to `end`. None while it should wait."""
        if (attempt := self._attempt) and not attempt.pages and (end != self._end or not attempt.needs_store):
            self._drop_attempt()  # The pools may have changed since it was chosen.
        self._end = end
        if self._scan and not self._reader.should_wait(self._scan, 0):
            self._end_scan()
        if self._attempt is None and self._scan is None:
            self._choose()
        return self._attempt

    def falls_short(self, end: int) -> bool:
        """Whether the best checkpoint up to `end` was an earlier one, none of which has been taken yet."""
        attempt = self._attempt
        return attempt is not None and attempt.boundary < end == self._end and not attempt.pages

    def give_up(self) -> None:
        """The attempt lacks a part that will not come."""
        attempt = self._attempt
        assert attempt is not None
        if attempt.needs_store:
            self.failed.add(attempt.boundary)
            self.unfetched = self.unfetched or attempt.search.unfetched
            self._uses_store = not attempt.search.over and len(self.failed) < _MAX_FAILED_FETCHES
        self._drop_attempt()

    def finish(self) -> None:
        """The lease has taken the attempt's pages."""
        assert self._attempt is not None
        self._attempt.pages = {}
        self.stop()

    def stop(self) -> None:
        """Asks no more of the store."""
        self._uses_store = False
        self._drop_attempt()
        if self._scan:
            self._end_scan()

    def close(self) -> None:
        self.stop()
        for node in self._pinned:
            self._tiers.tree.unpin(node)

    def _choose(self) -> None:
        """Starts an attempt, or the scan that must come first."""
        candidates = (each for each in range(self._end, 0, -1) if self._path[each].has_parts)
        local = next((each for each in candidates if self._first_missing(each, {}) is None), 0)
        for boundary in range(self._end, local, -1) if self._uses_store and self._reader.has_store else ():
            if boundary in self.failed:
                continue
            if (missing := self._first_missing(boundary, self._is_stored)) is None:
                self._begin(boundary, num_saved=boundary - local)
                return
            if missing not in self._is_stored:
                self._start_scan(*missing, local)
                return
        self._begin(local, num_saved=0)

    def _first_missing(self, boundary: int, is_stored: dict[tuple[int, int], bool]) -> tuple[int, int] | None:
        for group, index in self._parts.entries_of(boundary):
            if not is_stored.get((group, index)) and not self._parts.is_cached(self._path[index + 1], group):
                return group, index
        return None

    def _begin(self, boundary: int, num_saved: int) -> None:
        """`num_saved` is the pages of prefill that the store would save."""
        entries = sorted(self._parts.entries_of(boundary))
        nodes = [node for group, index in entries for node in self._parts.add(self._path[index + 1], group)]
        for node in nodes:
            self._tiers.tree.pin(node)
        self._pinned += nodes
        search = self._search(nodes, num_saved)
        self._attempt = Attempt(boundary, search, needs_store=num_saved > 0)
        if num_saved:
            self._pages_search.is_accompanied = True
            self._reader.fetch(search)
        else:
            search.over = True

    def _drop_attempt(self) -> None:
        if (attempt := self._attempt) is not None:
            self._reader.end(attempt.search)
            for page in attempt.pages.values():
                self._tiers.device.release(page)
        self._attempt = None

    def _start_scan(self, group: int, last: int, local: int) -> None:
        first = max(0, local + 1 - self._parts.reaches[group], last + 1 - self._reader.names_per_lookup)
        indexes = range(first, last + 1)
        witnesses = [self._parts.witness(self._path[index + 1], group) for index in indexes]
        scan = self._scan = self._search(witnesses, self._end - local)

        def note(absent: set[int]) -> None:
            self._is_stored |= {(group, index): index - first not in absent for index in indexes}
            self._scan = None
            self._choose()

        self._reader.scan(scan, note)
        if scan.over:
            self._end_scan()
            self._choose()

    def _end_scan(self) -> None:
        """Goes on without its answer, and so without the store."""
        assert self._scan is not None
        self.unfetched = self.unfetched or self._scan.unfetched
        self._reader.end(self._scan)
        self._scan, self._uses_store = None, False

    def _search(self, nodes: list[Node], num_saved: int) -> Search:
        return Search(nodes, insists=self._pages_search.insists, saves_pages=num_saved / max(1, len(nodes)))
