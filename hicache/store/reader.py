"""Brings a request's missing pages from the store into the host pool: a lookup, then fetches.

Both start while the request is still queued. If the request stops waiting, a fetch under way still keeps its host pages
until every rank has answered, and the pages that it brings are cached like any others.

A queue may be long enough for another request to compute a missing page, and for the pools to evict it again. If this
replica has stored the page since the lookup, the request asks again when it is admitted.

Where the store's run of pages ends in a page in which a span ends, a second search asks for that span's tail. Other
searches scan for a checkpoint and fetch it (see checkpoints/finder.py).

Tenants take turns at the store, and share the room in its queue and in the host pool.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from spillover.clock import Clock
from spillover.hicache.config import CacheConfig
from spillover.hicache.journal import Journal
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.store.prefetch import PrefetchAdvisor
from spillover.hicache.store.turns import Turns
from spillover.hicache.store_connection import StoreConnection
from spillover.hicache.transfers import Done, Fetch, Ledger, Lookup, tally

BATCHES_PER_LOOKUP = 8


@dataclass(eq=False, slots=True)
class Search:
    """One request's lookups and fetches. The store is thought to hold `nodes[start:end]`."""

    nodes: list[Node]
    start: float = math.inf
    end: int = 0
    asking: bool = False  # A lookup is queued or under way.
    asked_at: float = -math.inf  # The lookup's answer may leave out what was stored after this.
    over: bool = False  # The request will wait for nothing more from the store.
    waiting_since: float | None = None
    fetched: dict[Node, Page] = field(default_factory=dict)  # It has acquired these host pages, until they are loaded.
    insists: bool = False  # It waits for all that the store has, whatever the prefetch policy says.
    tails: dict[int, "Search"] = field(default_factory=dict)  # for the span tails, by the index of their page
    saves_pages: float = 1  # the pages of prefill that each of `nodes` saves
    is_accompanied: bool = False  # Its request also has a search for a checkpoint.
    on_found: Callable[[int], None] | None = None  # is told how many of `nodes` the pools and the store have
    on_scanned: Callable[[set[int]], None] | None = None  # Set for a scan, which only finds which `nodes` are absent.
    # These say why the request went without pages that the store may have:
    unfetched: str | None = None  # the first reason to give up, or the first failure of a fetch
    num_found: int = 0  # The lookups reached this far into `nodes`, whatever the fetches then brought.
    is_answered: bool = False  # The lookups also found that the store has no more.

    @property
    def tenant(self) -> str:
        return self.nodes[0].tenant if self.nodes else ""

    @property
    def is_awaited(self) -> bool:
        return any(each.waiting_since is not None and not each.over for each in (self, *self.tails.values()))

    @property
    def may_hold_host_pages(self) -> bool:
        """Whether its request may hold any. A search cannot see those of the request's others, so it assumes so."""
        return bool(self.fetched) or self.nodes[0].ends_span or self.is_accompanied


@dataclass(eq=False, slots=True)
class _Batch:
    search: Search
    start: int
    pages: list[Page]
    started_at: float = 0.0  # when the sidecars had a thread free for it


class Reader:
    def __init__(
        self, config: CacheConfig, tiers: Tiers, store: StoreConnection, journal: Journal, ledger: Ledger, clock: Clock
    ) -> None:
        self.advisor = PrefetchAdvisor(config, store, clock)
        self._page_size = config.page_size
        self._tiers = tiers
        self._store = store
        self._journal = journal
        self._ledger = ledger
        self._clock = clock
        self._lookups = Turns[Search]()
        self._unsent = Turns[_Batch]()
        self._in_flight: list[_Batch] = []  # that the ranks have been given, oldest first
        self._num_lookups = 0  # under way
        # These two are by tenant. A count that reaches 0 is removed.
        self._num_fetching: Counter[str] = Counter()  # pages whose fetch is queued or under way
        self._num_acquired: Counter[str] = Counter()  # host pages, in its searches' `fetched`
        self._timed_until = 0.0

    @property
    def num_pending(self) -> int:
        return len(self._lookups) + len(self._unsent) + self._num_lookups + len(self._in_flight)

    @property
    def has_queued_fetches(self) -> bool:
        return bool(self._unsent)

    @property
    def has_store(self) -> bool:
        return self._store.config is not None

    @property
    def names_per_lookup(self) -> int:
        return BATCHES_PER_LOOKUP * self._store.tuning.batch_size

    def begin(self, search: Search) -> None:
        first_hole = next((index for index, node in enumerate(search.nodes) if node.is_hole), None)
        if first_hole is not None and self._store.up:
            self._ask(search, first_hole)
        elif self._store.up:
            self._note_found(search, len(search.nodes))

    def scan(self, search: Search, on_scanned: Callable[[set[int]], None]) -> None:
        """Asks which of the nodes the store lacks. The answer comes only if the search is not over by then."""
        search.on_scanned = on_scanned
        if self._store.up:
            self._ask(search, 0)
        else:
            self._give_up(search, "store_down")

    def fetch(self, search: Search) -> None:
        """Starts on nodes that the store is thought to have, with no lookup."""
        search.start, search.end, search.asked_at = 0, len(search.nodes), math.inf
        self._decide(search, 0)

    def missing_tail(self, search: Search, index: int) -> Search | None:
        """The search for the span tail in page `index`, if there is one and no readable page has its tokens."""
        if (tail := search.tails.get(index)) is None:
            return None
        node = tail.nodes[0]
        assert node.parent is not None
        return tail if self._tiers.tree.closest_child(node.parent, node.tokens)[1] < node.num_tokens else None

    def should_wait(self, search: Search, index: int) -> bool:
        """Whether an admitted request should wait for the store to supply its page `index`, which no pool has.

        This also starts the lookup or the fetch, if that page has none yet.
        """
        if search.over or self._store.config is None:
            return False
        if not self._store.up:
            self._give_up(search, "store_down")
        elif (node := search.nodes[index]).is_hole and not search.asking:
            if index < search.start or (index >= search.end and node.stored_at > search.asked_at):
                self._ask(search, index)
            elif index >= search.end:
                return False
            elif not self._reserve(search, index, self._tiers.host.num_pages) and search.may_hold_host_pages:
                self._give_up(search, "host_full")  # Waiting for host pages while holding some could deadlock.
        if search.insists:
            return not search.over
        if search.waiting_since is None:
            search.waiting_since = self._clock.now
        end = len(search.nodes) if search.asking or search.end <= index else search.end
        num_pages = end - int(min(index, search.start))
        num_saved = num_pages * search.saves_pages
        if search.asking and not self.advisor.awaits_lookup(num_pages, num_saved):
            self._give_up(search, "slower")
        elif self._clock.reached(search.waiting_since + self.advisor.patience_s(num_saved)):
            if search.fetched:  # Time the fetch so far, so that the next request already knows that it is slow.
                self.advisor.time_fetch(self._clock.now - search.waiting_since, num_pages)
            self._give_up(search, "deadline")
        return not search.over

    def release(self, search: Search, node: Node) -> None:
        """Releases the node's host page, if the search acquired it."""
        if (page := search.fetched.pop(node, None)) is not None:
            self._tiers.host.release(page)
            _count(self._num_acquired, search.tenant, -1)

    def end(self, search: Search) -> None:
        search.over = True
        for tail in search.tails.values():
            self.end(tail)
        for page in reversed(search.fetched.values()):
            self._tiers.host.release(page)
            self._tiers.settle(page)
        _count(self._num_acquired, search.tenant, -len(search.fetched))
        search.fetched.clear()
        for batch in self._unsent.remove(search.tenant, lambda batch: batch.search is search):
            self._land(batch, Done(0))

    def tick(self) -> None:
        threads = self._store.tuning.threads
        while self._lookups and (self._num_lookups < threads or not self._store.up):
            search = self._lookups.pop()
            if not self._store.up:
                search.asking = False
            elif search.on_scanned:
                self._start_scan(search, search.on_scanned)
            else:
                self._start_lookup(search)
        while self._unsent and (len(self._in_flight) < self._store.max_fetches or not self._store.up):
            batch = self._unsent.pop()
            if self._store.up:
                self._start_fetch(batch)
            else:
                self._land(batch, Done(0))

    def _ask(self, search: Search, index: int) -> None:
        if self._is_below_threshold(search, len(search.nodes) - index):
            self._give_up(search, "below_threshold")
        elif self._is_queue_full(search.tenant):
            self._give_up(search, "queue_full")
        else:
            search.start, search.end, search.asking, search.is_answered = index, index, True, False
            search.asked_at = self._clock.now
            self._lookups.append(search.tenant, search)

    def _is_queue_full(self, tenant: str) -> bool:
        """One tenant may fill the queue, so the limit is doubled for a tenant that has under a quarter of it."""
        limit, num_own = self._store.tuning.max_queued_reads, self._lookups.count(tenant) + self._unsent.count(tenant)
        return len(self._lookups) + len(self._unsent) >= (2 * limit if num_own < limit / 4 else limit)

    def _note_found(self, search: Search, index: int) -> None:
        """The match is expected to end in page `index`. What it needs there should come with the pages."""
        if search.on_found:
            search.on_found(index)
        tail = self.missing_tail(search, index)
        if tail is not None and tail.start == math.inf and not tail.over and tail.nodes[0].is_hole:
            self._ask(tail, 0)

    def _is_below_threshold(self, search: Search, num_pages: int) -> bool:
        num_saved = num_pages * search.saves_pages * self._page_size
        return num_saved < self._store.tuning.prefetch_threshold and not search.insists

    def _start_lookup(self, search: Search) -> None:
        """A long prompt takes several lookups, so that each can meet the deadline of one call."""
        first, started_at = search.end, self._clock.now
        names = [node.name for node in search.nodes[first : first + self.names_per_lookup]]

        def finish(done: Done) -> None:
            self._num_lookups -= 1
            search.end = search.num_found = first + done.num_pages
            may_have_more = done.num_pages == len(names) and search.end < len(search.nodes)
            search.asking, search.is_answered = may_have_more and not search.over, not (may_have_more or done.failure)
            if done.failure:
                self._give_up(search, done.failure)
            else:
                self.advisor.lookup_s.add(self._clock.now - started_at)
                self.advisor.lookup_hit_share.add(done.num_pages, len(names))
            if search.asking:
                self._lookups.append(search.tenant, search, is_first=True)
            elif search.end > search.start and not search.over:
                self._decide(search, int(search.start))
            if not search.asking and not search.over:
                self._note_found(search, search.end)

        self._num_lookups += 1
        node = search.nodes[first]
        self._store.call(Lookup(names, node.tenant, node.previous_name, self._ledger.page_bytes), finish)

    def _start_scan(self, search: Search, on_scanned: Callable[[set[int]], None]) -> None:
        def finish(done: Done) -> None:
            self._num_lookups -= 1
            search.asking = False
            if done.failure:
                self._give_up(search, done.failure)
            elif not search.over:
                on_scanned(done.absent)

        self._num_lookups += 1
        self._store.call(Lookup([node.name for node in search.nodes], search.tenant, is_scan=True), finish)

    def _decide(self, search: Search, start: int) -> None:
        num_pages = search.end - start
        missing = [index for index in range(start, search.end) if search.nodes[index].is_hole]
        num_saved = len(missing) * search.saves_pages
        if self._is_below_threshold(search, num_pages):
            self._give_up(search, "below_threshold")
        elif not missing:
            return
        elif search.insists or self.advisor.awaits_fetch(
            len(missing), num_saved, self._num_ahead(search, len(missing))
        ):
            self._reserve(search, missing[0], self._room_while_queued(search.tenant))
        else:
            self._give_up(search, "slower")
            if not self._num_fetching:
                trial = Search(search.nodes, end=search.end, over=True)
                self._reserve(trial, missing[0], self.advisor.num_trial_pages)

    def _num_ahead(self, search: Search, num_pages: int) -> int:
        """How many queued pages would be fetched before the last of these, given that tenants take turns."""
        own = self._num_fetching[search.tenant]
        others = (count for tenant, count in self._num_fetching.items() if tenant != search.tenant)
        return own + sum(min(count, own + num_pages) for count in others)

    def _room_while_queued(self, tenant: str) -> int:
        """A request may be far back in the queue, so it leaves half of the host pool to those that are running.

        Its pages cannot be evicted meanwhile, so a tenant that is not alone in the pool takes only half of that.
        """
        host = self._tiers.host
        room = host.num_available - (host.num_pages + 1) // 2
        return min(room, host.num_pages // 4 - self._num_acquired[tenant]) if host.is_shared else room

    def _reserve(self, search: Search, start: int, max_pages: int) -> bool:
        """Finds host pages for the run of holes at `start` and queues their fetches. Returns whether it found any."""
        pages = []
        for node in search.nodes[start : min(search.end, start + max(0, max_pages))]:
            if not node.is_hole or (page := self._tiers.reserve_host(node, "fetch")) is None:
                break
            pages.append(page)
        for page in reversed(pages):
            assert page.node is not None
            if search.over:
                self._tiers.host.release(page)
            else:
                self.release(search, page.node)  # It may still have a page that an erasure took from the node.
                search.fetched[page.node] = page
                _count(self._num_acquired, search.tenant, 1)
        tuning = self._store.tuning
        size = max(1, min(tuning.batch_size, math.ceil(len(pages) / tuning.threads)))
        for first in range(0, len(pages), size):
            self._unsent.append(search.tenant, _Batch(search, start + first, pages[first : first + size]))
        _count(self._num_fetching, search.tenant, len(pages))
        return bool(pages)

    def _start_fetch(self, batch: _Batch) -> None:
        batch.started_at = self._clock.now
        if not self._in_flight:
            self._timed_until = batch.started_at

        def finish(done: Done) -> None:
            self._in_flight.remove(batch)
            if len(self._in_flight) >= (threads := self._store.tuning.threads):
                self._in_flight[threads - 1].started_at = self._clock.now  # The oldest queued one takes the thread.
            self._ledger.record("fetch", done.num_pages, self._clock.now - batch.started_at)
            # Fetches overlap, so each is charged only the time since the last one ended.
            if num_pages := done.num_pages or int(done.failure == "timeout"):
                self.advisor.time_fetch(self._clock.now - self._timed_until, num_pages)
            self._timed_until = self._clock.now
            self._land(batch, done)

        nodes = batch.search.nodes[batch.start : batch.start + len(batch.pages)]
        self._in_flight.append(batch)
        self._store.call(
            Fetch([node.name for node in nodes], [page.id for page in batch.pages], nodes[0].tenant), finish
        )

    def _land(self, batch: _Batch, done: Done) -> None:
        """Keeps the batch's leading pages that every rank verified, and discards the rest."""
        search, gap = batch.search, batch.start + done.num_pages
        _count(self._num_fetching, search.tenant, -len(batch.pages))
        if done.num_pages < len(batch.pages):
            search.end, search.unfetched = min(search.end, gap), search.unfetched or done.failure
        if done.failure == "damaged":  # Damage rarely stops at one page, and the later ones went unchecked.
            for node in search.nodes[gap:]:
                node.overwrite, node.stored_at = True, -math.inf
        self._journal.note_stored(search.nodes[batch.start : gap])
        for index, page in enumerate(batch.pages, batch.start):
            node = search.nodes[index]
            self._tiers.host.end_transfer(page)
            if index < gap:
                page.arriving = None
                if not node.overwrite:
                    node.stored_at = self._clock.now
                self._journal.note_moved(node)
                if search.over:
                    self._tiers.settle(page)
            else:
                self.release(search, node)
                self._tiers.discard_host(page)

    def _give_up(self, search: Search, reason: str) -> None:
        if not search.over:
            search.over, search.unfetched = True, search.unfetched or reason
            tally(self._ledger.counters.skipped_fetches, reason)
        if reason not in ("below_threshold", "slower"):  # A tail saves more than a page, so it is weighed on its own.
            for tail in search.tails.values():
                tail.over = True


def _count(counts: Counter[str], tenant: str, change: int) -> None:
    counts[tenant] += change
    if not counts[tenant]:
        del counts[tenant]
