"""A request's lease on device pages, and the prefix match that fills the start of it with cached pages.

A match goes through the prompt's pages in order. It shares those on the device, loads those in the host pool, and
waits for those that a transfer or another request is about to supply. The page after the match is private to the
request, and starts as a copy of the cached page that shares the most tokens with it. If a span ends in that page, the
match first waits for the span's tail, as it would for a page.

`PrefixMatcher` does that, and knows nothing of checkpoints. A model with windows or a state has a `ResumingMatcher`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import chain, takewhile

from spillover.hicache.checkpoints.entries import Entries
from spillover.hicache.checkpoints.finder import Attempt, Finder
from spillover.hicache.config import Hold
from spillover.hicache.groups import Entry
from spillover.hicache.names import Span, pack_tokens
from spillover.hicache.pools.reuse import Visit
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.span_tails import SpanTails
from spillover.hicache.status import CachedTokens, Shortfall, Unresumed
from spillover.hicache.store.reader import Reader, Search

_Take = Callable[[Node, Page, bool], None]  # is given a node, its acquired device page, and whether that is a new load


class MatchStatus(Enum):
    DONE = auto()
    WAITING = auto()  # for a transfer, or for another request that is computing the next page
    NO_ROOM = auto()  # in the device pool


@dataclass(slots=True)
class Checkpoints:
    """A lease's windows and state: the entries that it has, and its search for a checkpoint to resume from."""

    entries: Entries
    finder: Finder
    num_paged: int | None = None  # the pages that the lease matched, once it can match no more
    is_resumed: bool = False

    def unresumed(self, page_size: int) -> Unresumed:
        finder, num_paged = self.finder, self.num_paged or 0
        # A few pages are not worth a scan, and most boundaries have no checkpoint, so the store is not blamed for that.
        if finder.unfetched is None or (finder.unfetched == "below_threshold" and not finder.failed):
            return Unresumed(num_paged * page_size)
        return Unresumed(num_paged * page_size, finder.unfetched, max(finder.failed, default=num_paged) * page_size)

    def last_kept(self, boundaries: Iterable[int]) -> list[Node]:
        """The nodes of the last checkpoint that was kept up to each of these boundaries."""
        return [*dict.fromkeys(chain.from_iterable(map(self.entries.last_checkpoint, boundaries)))]

    def close(self) -> None:
        self.entries.close()
        self.entries.touch()
        self.finder.close()


@dataclass(eq=False, slots=True)
class Lease:
    """Code outside hicache uses only `cached`, `is_matched`, `num_*pages`, `page_*`, `take_entries` and `shortfall`."""

    tokens: list[int]  # the request's own list, which grows as it generates
    spans: Sequence[Span]
    num_initial: int  # the length of `tokens` when the lease was opened
    max_cached: int  # the most tokens that the cache may supply
    path: list[Node]  # the root, then a node for each whole page; the last is pinned
    span_tails: SpanTails | None
    search: Search
    publishes: bool
    replaces: bool  # The pages that it publishes replace the cached ones, in every tier.
    holds: Sequence[Hold]  # that it asks for or renews, which begin when it closes
    checkpoints: Checkpoints | None = None  # set if the model has windows or a state
    pages: list[Page] = field(default_factory=list)  # the full group's, on the device, all acquired
    cached: CachedTokens = field(default_factory=CachedTokens)  # matched so far
    cloned_from: Node | None = None  # the node that its first private page was copied from
    is_matched: bool = False
    visit: Visit | None = None  # once it is matched, if the learned eviction policy follows it
    load_id: int = 0  # the last load that fills one of `pages`
    num_confirmed: int = 0  # tokens; 0 until a step of its own has finished
    num_published: int = 0  # pages
    num_to_prefill: int = 0  # tokens; an estimate until it is matched

    @property
    def num_pages(self) -> int:
        return len(self.pages)

    @property
    def num_bounded_pages(self) -> int:
        return self.checkpoints.entries.num_pages if self.checkpoints else 0

    def take_entries(self, start: int, end: int) -> tuple[Entry, ...]:
        """The entries that the ranks must be told of for a chunk."""
        return self.checkpoints.entries.take_unsent(start, end) if self.checkpoints else ()

    def page_ids(self, first: int) -> list[int]:
        return [page.id for page in self.pages[first:]]

    def page_names(self, first: int) -> list[bytes]:
        """The names of its published pages."""
        return [node.name for node in self.path[first + 1 : self.num_published + 1]]

    def shortfall(self, page_size: int) -> Shortfall | None:
        """For a lease that is matched. None if it needs no checkpoint, and took all that any tier had."""
        search, unresumed = self.search, self.checkpoints.unresumed(page_size) if self.checkpoints else None
        if search.unfetched is None and unresumed is None and self.max_cached == self.num_initial - 1:
            return None
        return Shortfall(self.max_cached, search.unfetched, search.num_found * page_size, search.is_answered, unresumed)

    def pack(self, start: int, end: int) -> bytes:
        return pack_tokens(self.tokens[start:end], self.spans, start)


class PrefixMatcher:
    def __init__(self, page_size: int, tiers: Tiers, reader: Reader) -> None:
        self._page_size = page_size
        self._tiers = tiers
        self._reader = reader

    def match(self, lease: Lease) -> MatchStatus:
        """Extends the lease over as many cached pages as it can for now."""
        if lease.is_matched:
            return MatchStatus.DONE
        status = self._take_cached(lease)
        return MatchStatus.NO_ROOM if status is MatchStatus.DONE and not self._finish(lease) else status

    def next_nodes(self, lease: Lease, condition: Callable[[Node], bool]) -> list[Node]:
        """The nodes that the lease could match next, up to the first that fails the condition."""
        return list(takewhile(condition, lease.path[len(lease.pages) + 1 : lease.max_cached // self._page_size + 1]))

    def _take_cached(self, lease: Lease) -> MatchStatus:
        take = partial(self._take, lease)
        while True:
            if nodes := self.next_nodes(lease, lambda node: node.device is not None):
                self._share(lease, nodes, take)
            elif nodes := self.next_nodes(lease, lambda node: node.is_readable and node.device is None):
                if not self._load(lease, nodes, take):
                    return MatchStatus.NO_ROOM
            else:
                return MatchStatus.WAITING if self._should_wait(lease) else MatchStatus.DONE

    def _share(self, lease: Lease, nodes: list[Node], take: _Take) -> None:
        for node in nodes:
            assert node.device is not None
            self._tiers.device.acquire(node.device)
            take(node, node.device, False)
            if node.device.arriving:
                lease.load_id = next(reversed(self._tiers.loads))

    def _load(self, lease: Lease, nodes: list[Node], take: _Take) -> bool:
        sources = [node.host for node in nodes if node.host is not None]
        for page in sources:  # Making room on the device may evict from the host pool, but not these.
            self._tiers.host.acquire(page)
        targets = self._tiers.allocate(len(nodes))
        if targets is not None:
            lease.load_id = self._tiers.load("load", sources, targets)
            for node, page in zip(nodes, targets, strict=True):
                self._tiers.place_on_device(node, page)
                take(node, page, True)
        for page in reversed(sources):
            self._tiers.host.release(page)
        return targets is not None

    def _take(self, lease: Lease, node: Node, page: Page, from_host: bool) -> None:
        lease.pages.append(page)
        lease.num_published += 1
        self._credit(lease, node, self._page_size, from_host)
        if lease.publishes:
            self._tiers.use(node)

    def _credit(self, lease: Lease, node: Node, num_tokens: int, from_host: bool) -> None:
        if not from_host or node.host is None:
            lease.cached.device += num_tokens
        elif node.host.is_fetched:
            lease.cached.storage += num_tokens
            node.host.is_fetched = False
        else:
            lease.cached.host += num_tokens
        self._reader.release(lease.search, node)

    def _should_wait(self, lease: Lease) -> bool:
        index = len(lease.pages)
        if index + 1 < len(lease.path) and self._is_coming(lease.search, index):
            return True
        tail = self._reader.missing_tail(lease.search, index)
        return tail is not None and self._is_coming(tail, 0)

    def _is_coming(self, search: Search, index: int) -> bool:
        if (node := search.nodes[index]).is_readable:
            return False
        if node.computed_by is not None or (node.host is not None and node.host.arriving == "offload"):
            return True
        return self._reader.should_wait(search, index)

    def _partial_page(self, lease: Lease) -> bytes:
        """The packed tokens after its matched pages that the start of a cached page may supply."""
        start = len(lease.pages) * self._page_size
        return lease.pack(start, min(start + self._page_size, lease.max_cached))

    def _finish(self, lease: Lease) -> bool:
        """Gives the lease its first private page, and claims the pages left to compute. False if there is no room."""
        index = len(lease.pages)
        closest = partial(self._tiers.tree.closest_child, lease.path[index], self._partial_page(lease))
        with self._tiers.sparing(closest()[0]):
            pages = self._tiers.allocate(1)
        if pages is None:
            return False
        lease.pages += pages
        source, num_tokens = closest()  # The allocation may have evicted the earlier answer.
        if source is not None:
            page = source.device or source.host
            assert page is not None
            lease.load_id = self._tiers.load("clone" if source.device else "load", [page], pages)
            self._credit(lease, source, num_tokens, from_host=source.device is None)
            lease.cloned_from = source
        self._reader.end(lease.search)
        if lease.publishes:
            for node in lease.path[index + 1 :]:
                node.computed_by = node.computed_by or lease
            if lease.span_tails:
                lease.span_tails.claim(lease.cached.total)
        lease.is_matched = True
        return True


class ResumingMatcher(PrefixMatcher):
    """After the pages, it gets the last checkpoint within them in the same way, and gives back the pages after that.

    So a hit ends at a page boundary, and the first private page starts empty.
    """

    def _take_cached(self, lease: Lease) -> MatchStatus:
        checkpoints = lease.checkpoints
        assert checkpoints is not None
        if checkpoints.num_paged is None and (status := super()._take_cached(lease)) is not MatchStatus.DONE:
            return status
        return MatchStatus.DONE if checkpoints.is_resumed else self._match_checkpoint(lease, checkpoints)

    def _should_wait(self, lease: Lease) -> bool:
        return len(lease.pages) != lease.max_cached // self._page_size and super()._should_wait(lease)

    def _partial_page(self, lease: Lease) -> bytes:
        return b""

    def _match_checkpoint(self, lease: Lease, checkpoints: Checkpoints) -> MatchStatus:
        end, finder = len(lease.pages), checkpoints.finder
        if checkpoints.num_paged is None:
            checkpoints.num_paged = end
            self._reader.end(lease.search)

        def awaits_peer() -> bool:
            """Another request is computing these pages again, and will keep a checkpoint at the fork."""
            return lease.path[end].computed_by is not None and finder.falls_short(end)

        # Choosing an attempt walks the prompt, which is too slow to repeat on every turn of a wait.
        while not awaits_peer() and (attempt := finder.attempt(end)) and not awaits_peer():
            search, take = attempt.search, partial(self._take_part, attempt)
            rest = [node for node in search.nodes if node not in attempt.pages]
            if not rest:
                self._resume(lease, checkpoints, attempt)
                return MatchStatus.DONE
            if nodes := [node for node in rest if node.device is not None]:
                self._share(lease, nodes, take)
            elif nodes := [node for node in rest if node.is_readable]:
                if not self._load(lease, nodes, take):
                    return MatchStatus.NO_ROOM
            elif self._is_coming(search, search.nodes.index(rest[0])):
                break
            else:
                finder.give_up()
        return MatchStatus.WAITING

    def _resume(self, lease: Lease, checkpoints: Checkpoints, attempt: Attempt) -> None:
        """Ends the hit at the checkpoint. The lease will keep one wherever it found pages or a store without one."""
        entries, boundary = checkpoints.entries, attempt.boundary
        entries.resume(boundary, attempt.pages, lease.publishes)
        entries.wanted |= {len(lease.pages), *checkpoints.finder.failed} - {boundary}
        checkpoints.finder.finish()
        checkpoints.is_resumed = True
        while len(lease.pages) > boundary:
            self._tiers.device.release(lease.pages.pop())
        lease.num_published = boundary
        lease.cached = lease.cached.first(boundary * self._page_size)
        if attempt.tier != "device" and not getattr(lease.cached, attempt.tier):  # It counts as the last page.
            lease.cached = lease.cached.after(CachedTokens(**{attempt.tier: self._page_size}))

    def _take_part(self, attempt: Attempt, node: Node, page: Page, from_host: bool) -> None:
        attempt.pages[node] = page
        if from_host and node.host is not None:
            attempt.tier = "storage" if node.host.is_fetched or attempt.tier == "storage" else "host"
            node.host.is_fetched = False
        self._reader.release(attempt.search, node)
