"""`Cache`, the facade through which the scheduler uses the tiers. Pure: it has no torch, threads or clock.

Each request has a lease on its pages, which goes through these calls:

    open     on arrival. Names the prompt's pages, and starts looking for the missing ones in the store.
    match    once admitted, until it returns DONE. Takes cached pages from whichever tier has them.
    fit      before each step, to learn where its chunk must end.
    grow     then, for the tokens that the chunk will compute.
    confirm  after each step. Publishes the pages that have become whole, which are never written again.
    close    once no step can touch its pages. They stay cached, and its holds begin.

The cache moves no bytes itself. Its driver sends the ranks what `take_transfers` returns, and passes their answers to
`report`. Operations on the whole cache, such as a flush, are methods of `Cache.admin`.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Literal

from spillover.clock import Clock
from spillover.hicache.admin import Admin
from spillover.hicache.checkpoints.entries import Entries
from spillover.hicache.checkpoints.finder import Finder
from spillover.hicache.config import Allowance, CacheConfig, Ending, Hold
from spillover.hicache.groups import CacheLayout
from spillover.hicache.journal import Journal, PageEvents, Profile, Speeds, StoreView, Work
from spillover.hicache.lease import Checkpoints, Lease, MatchStatus, PrefixMatcher, ResumingMatcher
from spillover.hicache.names import Namespace, Span, chain_seed, count_tokens, pack_pages
from spillover.hicache.pools.parts import Parts
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.span_tails import SpanTails
from spillover.hicache.status import CachedTokens, CacheStatus, Shortfall, StoreStatus
from spillover.hicache.store.reader import Reader, Search
from spillover.hicache.store.writer import Writer
from spillover.hicache.store_connection import StoreConnection
from spillover.hicache.transfers import Done, Ledger, Transfer

__all__ = ["Allowance", "Cache", "CachedTokens", "Lease", "MatchStatus", "Shortfall"]

# A step may overlap a load of up to this size, about 10 ms of PCIe, and waits for it layer by layer. A request with a
# larger load stays out of steps until the load has finished.
_MAX_OVERLAPPED_LOAD_BYTES = 256 << 20
_REWRITTEN_TOKENS = 8  # In a chat's next prompt, the template may rewrite this many of the last one's last tokens.


class Cache:
    def __init__(
        self,
        config: CacheConfig,
        root: bytes,
        clock: Clock,
        *,
        device_pages: int,
        host_pages: int,
        page_bytes: int,
        num_ranks: int = 1,
        layout: CacheLayout | None = None,
    ) -> None:
        self.layout = layout or CacheLayout()
        self.page_size = config.page_size
        self.enabled = config.enabled
        self._root = root
        self._allows_holds = config.max_held_share > 0
        self._ledger = ledger = Ledger(num_ranks, page_bytes)
        self._store = store = StoreConnection(config.store, ledger, clock)
        self._journal = journal = Journal(config.page_size, store, clock)
        self._tiers = tiers = Tiers(config, device_pages, host_pages, store, journal.note_moved, ledger, clock)
        self._tree = tiers.tree
        self._parts = Parts(self.layout, config.page_size, tiers.tree)
        self._checkpoint_interval = max(1, config.checkpoint_interval // config.page_size)  # pages
        self._reader = Reader(config, tiers, store, journal, ledger, clock)
        self._advisor = self._reader.advisor  # decides whether a fetch beats computing
        self._writer = Writer(config, tiers, store, journal, ledger, clock)
        matcher = ResumingMatcher if self.layout.bounded else PrefixMatcher
        self._matcher = matcher(config.page_size, tiers, self._reader)
        self.admin = Admin(config.enabled, tiers, self._parts, store, self._writer, self._advisor, clock)
        self._num_leases = 0
        self._num_to_prefill = 0  # tokens, over all leases

    # The life of a lease

    def open(
        self,
        tokens: list[int],
        namespace: Namespace,
        no_store: bool,
        *,
        spans: Sequence[Span] = (),
        max_cached: int | None = None,
        replaces: bool = False,
        distrusted_at: int = 0,
        holds: Sequence[Hold] = (),
        allowance: Allowance | None = None,
    ) -> Lease:
        """The lease keeps `tokens`, and the caller appends the output to that same list.

        The cache supplies at most `max_cached` tokens, and never the last, whose logits the request needs. With
        `replaces`, the pages that the lease publishes take the place of the cached ones, and so does the checkpoint
        after `distrusted_at` tokens.
        """
        max_cached = len(tokens) - 1 if max_cached is None else min(max_cached, len(tokens) - 1)
        path = [self._tree.root(chain_seed(self._root, namespace), namespace.tenant)]
        if allowance:
            self._tiers.allowances[namespace.tenant] = allowance
        if self.enabled:
            for packed in pack_pages(tokens, spans, self.page_size)[: (max_cached + 1) // self.page_size]:
                path.append(self._tree.child(path[-1], packed))
        self._tree.pin(path[-1])
        has_tails = spans and self.enabled and not self.layout.bounded
        tails = SpanTails(path[0], tokens, spans, self.page_size, self._tiers) if has_tails else None
        search = Search(path[1:], tails=tails.searches(max_cached) if tails else {})
        publishes = self.enabled and not no_store
        holds = [*holds, *self._tiers.holds.along(path[1:])] if self._allows_holds else []
        lease = Lease(tokens, spans, len(tokens), max_cached, path, tails, search, publishes, replaces, holds)
        if self.layout.bounded:
            lease.checkpoints = self._open_checkpoints(lease, distrusted_at)
        self._reader.begin(search)
        self._num_leases += 1
        coming = self._matcher.next_nodes(lease, lambda node: not node.is_hole or node.computed_by is not None)
        self._expect_prefill(lease, len(coming) * self.page_size)
        return lease

    def match(self, lease: Lease) -> MatchStatus:
        """Extends the lease over cached pages. Once DONE, the first `lease.cached.total` tokens need no computing."""
        was_matched = lease.is_matched
        if (status := self._matcher.match(lease)) is not MatchStatus.DONE:
            return status
        if not was_matched and lease.checkpoints:
            num_paged_tokens = (lease.checkpoints.num_paged or 0) * self.page_size
            self._ledger.counters.unresumed_tokens += num_paged_tokens - lease.cached.total
        self._expect_prefill(lease, lease.cached.total)
        if lease.publishes and lease.visit is None:
            num_hits = (lease.cached.device + lease.cached.host) // self.page_size
            lease.visit = self._tiers.begin_visit(lease.path, num_hits)
            if lease.checkpoints and lease.visit:
                lease.checkpoints.entries.touch()
        if load_id := self.pending_load_id(lease):
            num_pages = sum(size for earlier_id, size in self._tiers.loads.items() if earlier_id <= load_id)
            if num_pages * self._ledger.page_bytes > _MAX_OVERLAPPED_LOAD_BYTES:
                return MatchStatus.WAITING
        return MatchStatus.DONE

    def fit(self, lease: Lease, start: int, end: int) -> int:
        """`end`, or an earlier place at which windows or a state need a chunk of the lease's tokens to stop."""
        return lease.checkpoints.entries.chunk_end(start, end, lease.publishes) if lease.checkpoints else end

    def rewind(self, num_tokens: int) -> int:
        """Where a request must go on from, if its steps after `num_tokens` were wrong. A state cannot be undone."""
        return num_tokens - num_tokens % self.page_size if self.layout.has_state else num_tokens

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        """Gives the lease pages for `num_tokens` in all. Returns False if the device pool cannot spare them yet."""
        entries = lease.checkpoints.entries if lease.checkpoints else None
        num_pages = max(0, -(-num_tokens // self.page_size) - len(lease.pages))
        if num_pages := num_pages + (entries.num_pages_to_grow(num_tokens) if entries else 0):
            if (pages := self._tiers.allocate(num_pages)) is None:
                return False
            if entries:
                entries.grow(num_tokens, pages)
            lease.pages += pages
        return True

    def confirm(self, lease: Lease, num_tokens: int) -> None:
        """Records that every rank has written the KV of the first `num_tokens`, and publishes their whole pages."""
        lease.num_confirmed = num_tokens
        if lease.num_to_prefill:
            self._expect_prefill(lease, num_tokens)
        while lease.publishes and lease.num_published < num_tokens // self.page_size:
            index = lease.num_published
            if index + 1 == len(lease.path):
                self._extend_path(lease, lease.pack(index * self.page_size, (index + 1) * self.page_size))
            node = lease.path[index + 1]
            if lease.replaces:
                self._tiers.replace(node)
            self._publish(node, lease.pages[index])
            lease.num_published += 1
        if lease.span_tails and lease.publishes:
            lease.span_tails.publish(lease.pages, lease.cached.total, num_tokens, lease.replaces)
        if lease.checkpoints:
            lease.checkpoints.entries.confirm(num_tokens // self.page_size, lease.publishes, lease.replaces)

    def close(self, lease: Lease, will_resume: bool = False) -> None:
        """`will_resume` marks a preemption, which the learned eviction policy must not count as a request's end."""
        self._num_leases -= 1
        self._num_to_prefill -= lease.num_to_prefill
        self._reader.end(lease.search)
        checkpoints, tail = lease.checkpoints, None
        if checkpoints and lease.publishes and lease.num_confirmed:
            checkpoints.entries.keep_last(lease.replaces)
            checkpoints.entries.supersede()
        elif lease.publishes and lease.num_confirmed % self.page_size:
            tail = self._publish_tail(lease)
        if lease.visit and lease.publishes and not will_resume:
            own_tail = [tail] if tail and tail.num_tokens == lease.num_confirmed % self.page_size else []
            self._tiers.end_visit(lease.visit, lease.path[1 : lease.num_published + 1] + own_tail)
        if lease.publishes and lease.holds:
            self._begin_holds(lease, tail)
        if tail:
            self._tiers.touch(tail)
        if lease.span_tails:
            lease.span_tails.close()
        if checkpoints:  # It is closed first, and so evicted first, since a checkpoint is useless without its pages.
            checkpoints.close()
        for index in reversed(range(max(len(lease.pages), len(lease.path) - 1))):
            if index + 1 < len(lease.path):
                node = lease.path[index + 1]
                self._tiers.touch(node)
                if node.computed_by is lease:
                    node.computed_by = None
            if index < len(lease.pages):
                self._tiers.device.release(lease.pages[index])
        self._tree.unpin(lease.path[-1])

    def await_ending(self, request_id: str, lease: Lease) -> None:
        """The request has finished. Only its sender sees its text, so `note_ending` may follow, even after `close`."""
        if self._tiers.reuse and lease.visit and lease.publishes:
            self._tiers.reuse.await_ending(request_id, lease.visit)

    def note_ending(self, request_id: str, ending: Ending) -> None:
        if self._tiers.reuse:
            self._tiers.reuse.note_ending(request_id, ending)

    def distrust(self, lease: Lease) -> None:
        """For a request that computed NaN after a hit. Drops the page that it matched only in part, if any.

        The pages that it matched whole are replaced later, by its next lease.
        """
        if lease.cloned_from is not None:
            self._tiers.forget(lease.cloned_from)

    def make_private(self, lease: Lease) -> None:
        """Stops the lease from publishing or fetching any more pages."""
        lease.publishes = False
        self._reader.end(lease.search)
        if lease.span_tails:
            lease.span_tails.drop_claims()
        if lease.checkpoints:
            lease.checkpoints.finder.stop()
        for node in lease.path:
            if node.computed_by is lease:
                node.computed_by = None

    # What the scheduler plans with

    @property
    def num_available_pages(self) -> int:
        """The device pages that can be allocated without taking any from a request."""
        return self._tiers.device.num_available

    @property
    def is_making_room(self) -> bool:
        """Whether copies under way will free device pages, so that a failed `grow` may soon succeed."""
        return self._tiers.is_making_room

    def num_pages_to_admit(self, lease: Lease) -> int:
        """The device pages that the lease's tokens need, besides those that running requests already use."""
        shared = self._matcher.next_nodes(lease, lambda node: node.device is not None and node.device.users > 0)
        return self.layout.num_pages(len(lease.tokens), self.page_size) - len(shared)

    def num_pages_lacking(self, lease: Lease, num_tokens: int) -> int:
        """The device pages that the lease has yet to take, in order to run to this many tokens."""
        num_pages = max(0, -(-num_tokens // self.page_size) - len(lease.pages))
        if lease.checkpoints:
            num_pages += max(0, self.layout.num_bounded_pages(num_tokens, self.page_size) - lease.num_bounded_pages)
        return num_pages

    def will_release(self, lease: Lease, num_tokens: int) -> bool:
        """Whether confirming this many tokens may free some of the lease's pages."""
        return lease.checkpoints is not None and num_tokens // self.page_size > lease.num_confirmed // self.page_size

    def num_pages_readable(self, lease: Lease) -> int:
        """The pages that the lease could match in the pools, without waiting for the store."""
        return len(self._matcher.next_nodes(lease, lambda node: node.is_readable))

    def pending_load_id(self, lease: Lease) -> int:
        """The load that a step must wait for before it reads the lease's pages, or 0 if there is none."""
        return lease.load_id if lease.load_id in self._tiers.loads else 0

    def awaited_transfer(self, lease: Lease) -> Literal["fetch", "load"] | None:
        if not lease.is_matched:
            is_awaited = lease.search.is_awaited or (lease.checkpoints and lease.checkpoints.finder.is_awaited)
            return "fetch" if is_awaited else None
        return "load" if self.pending_load_id(lease) and lease.cached.total > lease.cached.device else None

    def keep_headroom(self, num_running: int) -> None:
        """Starts the evictions that take time, so that running requests find a free page when they need one."""
        self._tiers.keep_headroom(num_running)

    def record_prefill(self, seconds: float, num_tokens: int) -> None:
        """The cache compares the speed of prefills with the store's, to decide whether a fetch is worth its wait."""
        self._advisor.prefill_s_per_token.add(seconds, num_tokens)

    # Transfers, events and status

    def take_transfers(self) -> list[Transfer]:
        """Starts the transfers that are due, and returns all that the ranks have not been sent yet."""
        self._store.tick()
        self._reader.tick()
        if not self._reader.has_queued_fetches:
            self._writer.tick()
        self._tiers.tick()
        return self._ledger.take_outbox()

    def report(self, done: Done) -> None:
        """Takes one rank's answer to a transfer."""
        self._ledger.report(done)

    def watch_pages(self) -> None:
        """Turns page events on. The next ones end in a snapshot."""
        self._journal.watch()

    def take_page_events(self) -> list[PageEvents]:
        if not self._journal.is_watched:
            return []
        work = Work(self._num_leases, self._num_to_prefill, self.num_available_pages * self.page_size)
        return self._journal.take(self._tree, self._parts, work, self._profile)

    def status(self) -> CacheStatus:
        self._tiers.holds.expire()
        return CacheStatus(
            device=self._tiers.device.status(),
            host=self._tiers.host.status(),
            pending_transfers=self._tiers.num_pending + self._writer.num_pending + self._reader.num_pending,
            store=self._store.status(),
            counters=deepcopy(self._ledger.counters),
        )

    def store_status(self) -> StoreStatus | None:
        """None if no store is attached, or while a connection attempt has yet to show whether the store is up."""
        return None if self._store.is_connecting else self._store.status()

    def _profile(self) -> Profile:
        load_s = self._ledger.seconds_per_page("load")
        prefill_s = self._advisor.prefill_s_per_token.value(0.0) or None
        speeds = Speeds(prefill_s, load_s and load_s / self.page_size, self._advisor.fetch_s_per_token)
        if (store := self._store.config) is None:
            return Profile(self.enabled, speeds)
        num_pages = store.capacity_bytes and store.capacity_bytes // self._ledger.page_bytes
        view = StoreView(self._store.generation, store.is_local, num_pages, self._advisor.reads_store)
        return Profile(self.enabled, speeds, view)

    def _expect_prefill(self, lease: Lease, start: int) -> None:
        """Counts the lease's initial tokens from `start` on in the work that routers are told of."""
        num_tokens = max(0, lease.num_initial - start)
        self._num_to_prefill += num_tokens - lease.num_to_prefill
        lease.num_to_prefill = num_tokens

    def _open_checkpoints(self, lease: Lease, distrusted_at: int) -> Checkpoints:
        entries = Entries(self._parts, self._tiers, lease.path, lease.num_initial, self._checkpoint_interval)
        last = lease.num_initial - 1
        ends = [last, last - min(_REWRITTEN_TOKENS, self.page_size // 2), lease.max_cached, distrusted_at]
        entries.wanted |= {end // self.page_size for end in [*ends, *(hold.num_tokens or 0 for hold in lease.holds)]}
        finder = Finder(self._parts, self._tiers, self._reader, lease.path, lease.search)
        lease.search.on_found = lambda end: finder.expect(min(end, lease.max_cached // self.page_size))
        return Checkpoints(entries, finder)

    def _extend_path(self, lease: Lease, packed: bytes) -> None:
        lease.path.append(self._tree.child(lease.path[-1], packed))
        self._tree.pin(lease.path[-1])
        self._tree.unpin(lease.path[-2])

    def _begin_holds(self, lease: Lease, tail: Node | None) -> None:
        """A hold leaves out the page in which it ends, since each request would fill that page differently."""
        num_held = 0  # tokens
        for hold in sorted(lease.holds, key=lambda hold: (-hold.ttl_s, -(hold.num_tokens or math.inf))):
            num_tokens = len(lease.tokens) if hold.num_tokens is None else hold.num_tokens
            if num_tokens > num_held:
                end = min(num_tokens, (lease.num_published + 1) * self.page_size - 1)  # An abort leaves fewer pages.
                nodes = lease.path[1 : end // self.page_size + 1]
                nodes += lease.span_tails.nodes_within(end) if lease.span_tails else ()
                nodes += [tail] if tail and hold.num_tokens is None else ()
                if lease.checkpoints:  # A chat's next prompt may repeat the output, or only the prompt.
                    ends = [end] if hold.num_tokens is not None else [min(end, lease.num_initial - 1), end]
                    nodes += lease.checkpoints.last_kept(each // self.page_size for each in ends)
                self._tiers.holds.keep(nodes[num_held // self.page_size :], hold.ttl_s)
                self._writer.holds.keep(nodes, hold.ttl_s, self._tiers.max_held_pages(lease.path[0].tenant))
                num_held = num_tokens

    def _publish(self, node: Node, page: Page) -> None:
        if node.device is None:  # Otherwise another request got there first, and this page stays private.
            self._tiers.place_on_device(node, page)
        node.computed_by = None
        self._tiers.use(node)

    def _publish_tail(self, lease: Lease) -> Node:
        """Caches the request's last, partial page, so that reuse is exact to the token."""
        index = lease.num_published
        packed = lease.pack(index * self.page_size, lease.num_confirmed)
        node, num_tokens = self._tree.closest_child(lease.path[index], packed)
        if node is None or num_tokens < count_tokens(packed):
            node = self._tree.child(lease.path[index], packed)
        if node.tokens == packed:  # Otherwise a longer page holds all of these tokens.
            self._publish(node, lease.pages[index])
        return node
