"""The cache as the scheduler sees it: a lease on pages for each request. Pure: no torch, threads or clock.

A lease's life:

    open     on arrival. Names the prompt's pages, and starts looking for missing ones in the store.
    match    once admitted, until it says DONE. Takes cached pages from whichever tier has them.
    grow     before each step, for the tokens that it will compute
    confirm  after each step. Publishes the pages that are now whole, which are never written again.
    close    once no step can touch its pages. They stay cached.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import takewhile

from spillover.clock import Clock
from spillover.hicache.config import CacheConfig
from spillover.hicache.journal import Journal, PageEvents, Profile, Speeds, StoreView, Work
from spillover.hicache.names import TOKEN_BYTES, Namespace, chain_seed, pack_tokens
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page
from spillover.hicache.status import CachedTokens, CacheStatus
from spillover.hicache.store.connection import StoreConnection
from spillover.hicache.store.prefetch import PrefetchAdvisor
from spillover.hicache.store.reader import Reader, Search
from spillover.hicache.store.writer import Writer
from spillover.hicache.transfers import Ledger, Transfer

# A step waits, layer by layer, for a load up to this size: about 10 ms of PCIe. A larger one parks its request.
MAX_OVERLAPPED_LOAD_BYTES = 256 << 20


class Match(Enum):
    DONE = auto()
    WAITING = auto()  # for a transfer, or for another request that is computing the next page
    NO_ROOM = auto()


@dataclass(eq=False, slots=True)
class Lease:
    tokens: list[int]  # the request's own list, which grows
    path: list[Node]  # the root, then a node for each whole page; the last is pinned
    search: Search
    publishes: bool
    pages: list[Page] = field(default_factory=list)  # on the device, all held
    cached: CachedTokens = field(default_factory=CachedTokens)
    replaces: bool = False  # what it publishes takes the place of cached pages, in every tier
    cloned_from: Node | None = None  # gave the start of its first private page
    is_matched: bool = False
    load_id: int = 0  # the last load that fills one of `pages`
    num_confirmed: int = 0  # tokens; 0 until a step of its own has finished
    num_published: int = 0  # pages
    num_to_prefill: int = 0  # tokens; an estimate until it is matched


class Cache:
    def __init__(
        self, config: CacheConfig, root: bytes, device_pages: int, host_pages: int, ledger: Ledger, clock: Clock
    ) -> None:
        self.page_size = config.page_size
        self.link = StoreConnection(config.store, ledger, clock)
        self._journal = Journal(config.page_size, self.link, clock)
        self.tiers = Tiers(config, device_pages, host_pages, self.link, self._journal.note_moved, ledger, clock)
        self.policy = PrefetchAdvisor(config, self.link, clock)
        self.enabled = config.enabled
        self._root = root
        self._ledger = ledger
        self._tree = self.tiers.tree
        self._reader = Reader(config.page_size, self.tiers, self.policy, self.link, self._journal, ledger, clock)
        self._writer = Writer(self.tiers, self.link, self._journal, ledger, clock)
        self._num_leases = 0
        self._num_to_prefill = 0  # tokens, over all leases

    def open(self, tokens: list[int], namespace: Namespace, no_store: bool) -> Lease:
        path = [self._tree.root(chain_seed(self._root, namespace), namespace.tenant)]
        if self.enabled:
            packed, size = pack_tokens(tokens), self.page_size * TOKEN_BYTES
            for end in range(size, len(packed) + 1, size):
                path.append(self._tree.child(path[-1], packed[end - size : end]))
        self._tree.pin(path[-1])
        lease = Lease(tokens, path, self._reader.begin(path[1:]), publishes=self.enabled and not no_store)
        self._num_leases += 1
        coming = self._run(lease, lambda node: not node.is_hole or node.computed_by is not None)
        self._expect_prefill(lease, len(tokens) - len(coming) * self.page_size)
        return lease

    def num_pages_to_admit(self, lease: Lease) -> int:
        """Device pages that its known tokens need, besides those that running requests already hold."""
        shared = self._run(lease, lambda node: node.device is not None and node.device.holds > 0)
        return -(-len(lease.tokens) // self.page_size) - len(shared)

    def num_pages_readable(self, lease: Lease) -> int:
        return len(self._run(lease, lambda node: node.is_readable))

    def match(self, lease: Lease) -> Match:
        """Extends the lease over cached pages. Once DONE, `lease.cached.total` tokens need no computing."""
        while not lease.is_matched:
            if nodes := self._run(lease, lambda node: node.device is not None):
                self._share(lease, nodes)
            elif nodes := self._run(lease, lambda node: node.is_readable and node.device is None):
                if not self._load(lease, nodes):
                    return Match.NO_ROOM
            elif self._should_wait(lease):
                return Match.WAITING
            elif not self._finish_matching(lease):
                return Match.NO_ROOM
        if lease.load_id in self.tiers.loads:
            num_pages = sum(size for load_id, size in self.tiers.loads.items() if load_id <= lease.load_id)
            if num_pages * self._ledger.page_bytes > MAX_OVERLAPPED_LOAD_BYTES:
                return Match.WAITING
        return Match.DONE

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all. False if the pages are not to be had yet."""
        num_pages = -(-num_tokens // self.page_size) - len(lease.pages)
        if num_pages > 0:
            if (pages := self.tiers.allocate(num_pages)) is None:
                return False
            lease.pages += pages
        return True

    def confirm(self, lease: Lease, num_tokens: int) -> None:
        """Every rank has written the KV of the first `num_tokens`."""
        lease.num_confirmed = num_tokens
        if lease.num_to_prefill:
            self._expect_prefill(lease, len(lease.tokens) - num_tokens)
        while lease.publishes and lease.num_published < num_tokens // self.page_size:
            index = lease.num_published
            if index + 1 == len(lease.path):
                self._extend_path(lease, lease.tokens[index * self.page_size : (index + 1) * self.page_size])
            node = lease.path[index + 1]
            if lease.replaces:
                self.tiers.forget(node)
                node.overwrite, node.stored_at = True, -math.inf
            self._publish(node, lease.pages[index])
            lease.num_published += 1

    def close(self, lease: Lease, will_resume: bool = False) -> None:
        self._num_leases -= 1
        self._expect_prefill(lease, 0)
        self._reader.end(lease.search)
        tail = self._publish_tail(lease) if lease.publishes and lease.num_confirmed % self.page_size else None
        if self.tiers.reuse and lease.publishes and not will_resume:
            names = [node.name for node in (*lease.path[1 : lease.num_published + 1], tail) if node]
            self.tiers.reuse.record(names, len(names) - (lease.cached.device + lease.cached.host) // self.page_size)
        if tail:
            self.tiers.touch(tail)
        for index in reversed(range(max(len(lease.pages), len(lease.path) - 1))):
            if index + 1 < len(lease.path):
                node = lease.path[index + 1]
                self.tiers.touch(node)
                if node.computed_by is lease:
                    node.computed_by = None
            if index < len(lease.pages):
                self.tiers.device.release(lease.pages[index])
        self._tree.unpin(lease.path[-1])

    def distrust(self, lease: Lease) -> None:
        """Its request got NaN after a hit. Drops the page that it cloned; its next lease replaces the others."""
        if lease.cloned_from is not None:
            self.tiers.forget(lease.cloned_from)

    def make_private(self, lease: Lease) -> None:
        """From now on it publishes nothing, and fetches nothing."""
        lease.publishes = False
        self._reader.end(lease.search)
        for node in lease.path:
            if node.computed_by is lease:
                node.computed_by = None

    def erase(self, tenant: str) -> int:
        """Takes the tenant's pages out of the pools, and counts them."""
        nodes = [node for node in self._tree.nodes() if node.tenant == tenant and not node.is_hole]
        for node in nodes:
            self.tiers.forget(node)
        return len(nodes)

    def take_transfers(self) -> list[Transfer]:
        """Starts what is due, and returns all that the ranks have not yet been told."""
        self.link.tick()
        self._reader.tick()
        if not self._reader.has_queued_fetches:
            self._writer.tick()
        self.tiers.tick()
        return self._ledger.take_outbox()

    def watch_pages(self) -> None:
        """The next page events end in a snapshot."""
        self._journal.watch()

    def take_page_events(self) -> list[PageEvents]:
        if not self._journal.is_watched:
            return []
        work = Work(self._num_leases, self._num_to_prefill, self.tiers.device.num_available * self.page_size)
        return self._journal.take(self._tree, work, self._profile)

    @property
    def num_pending_writes(self) -> int:
        return self.tiers.num_pending + self._writer.num_pending

    def status(self) -> CacheStatus:
        return CacheStatus(
            device=self.tiers.device.status(),
            host=self.tiers.host.status(),
            pending_transfers=self.num_pending_writes + self._reader.num_pending,
            store=self.link.status(),
            counters=self._ledger.counters.snapshot(),
        )

    def _profile(self) -> Profile:
        load_s = self._ledger.seconds_per_page("load")
        prefill_s = self.policy.prefill_s_per_token.value(0.0) or None
        speeds = Speeds(prefill_s, load_s and load_s / self.page_size, self.policy.fetch_s_per_token)
        if (store := self.link.config) is None:
            return Profile(self.enabled, speeds)
        num_pages = store.capacity_bytes and store.capacity_bytes // self._ledger.page_bytes
        view = StoreView(self.link.generation, store.is_local, num_pages, self.policy.reads_store)
        return Profile(self.enabled, speeds, view)

    def _expect_prefill(self, lease: Lease, num_tokens: int) -> None:
        self._num_to_prefill += num_tokens - lease.num_to_prefill
        lease.num_to_prefill = num_tokens

    def _run(self, lease: Lease, wanted: Callable[[Node], bool]) -> list[Node]:
        """The lease's next nodes, while they are wanted. The last token's page is never shared: it must be written."""
        end = (len(lease.tokens) - 1) // self.page_size
        return list(takewhile(wanted, lease.path[len(lease.pages) + 1 : end + 1]))

    def _share(self, lease: Lease, nodes: list[Node]) -> None:
        for node in nodes:
            assert node.device is not None
            self.tiers.device.hold(node.device)
            self._take(lease, node, node.device, from_host=False)
            if node.device.arriving:
                lease.load_id = next(reversed(self.tiers.loads))

    def _load(self, lease: Lease, nodes: list[Node]) -> bool:
        sources = [node.host for node in nodes if node.host is not None]
        for page in sources:  # Making room on the device may write back, which evicts from the host pool.
            self.tiers.host.hold(page)
        targets = self.tiers.allocate(len(nodes))
        if targets is not None:
            lease.load_id = self.tiers.load("load", sources, targets)
            for node, page in zip(nodes, targets, strict=True):
                self.tiers.place_on_device(node, page)
                self._take(lease, node, page, from_host=True)
        for page in reversed(sources):
            self.tiers.host.release(page)
        return targets is not None

    def _take(self, lease: Lease, node: Node, page: Page, from_host: bool) -> None:
        lease.pages.append(page)
        lease.num_published += 1
        self._credit(lease, node, self.page_size, from_host)
        if lease.publishes:
            self.tiers.use(node)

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
        if index + 1 == len(lease.path) or (node := lease.path[index + 1]).is_readable:
            return False
        if node.computed_by is not None or (node.host is not None and node.host.arriving == "offload"):
            return True
        return self._reader.should_wait(lease.search, index)

    def _finish_matching(self, lease: Lease) -> bool:
        """Starts the first private page as a copy of the closest cached one, and claims the pages left to compute."""
        index = len(lease.pages)
        rest = lease.tokens[index * self.page_size : min((index + 1) * self.page_size, len(lease.tokens) - 1)]
        closest = partial(self._tree.closest_child, lease.path[index], pack_tokens(rest))
        with self.tiers.sparing(closest()[0]):
            if not self.grow(lease, index * self.page_size + 1):
                return False
        source, num_tokens = closest()
        if source is not None:
            page = source.device or source.host
            assert page is not None
            lease.load_id = self.tiers.load("clone" if source.device else "load", [page], lease.pages[-1:])
            self._credit(lease, source, num_tokens, from_host=source.device is None)
            lease.cloned_from = source
        self._reader.end(lease.search)
        if lease.publishes:
            for node in lease.path[index + 1 :]:
                node.computed_by = node.computed_by or lease
        self._expect_prefill(lease, len(lease.tokens) - lease.cached.total)
        lease.is_matched = True
        return True

    def _extend_path(self, lease: Lease, tokens: list[int]) -> None:
        lease.path.append(self._tree.child(lease.path[-1], pack_tokens(tokens)))
        self._tree.pin(lease.path[-1])
        self._tree.unpin(lease.path[-2])

    def _publish(self, node: Node, page: Page) -> None:
        if node.device is None:  # Otherwise another request got there first, and this page stays private.
            self.tiers.place_on_device(node, page)
        node.computed_by = None
        self.tiers.use(node)

    def _publish_tail(self, lease: Lease) -> Node:
        index = lease.num_published
        tokens = lease.tokens[index * self.page_size : lease.num_confirmed]
        packed = pack_tokens(tokens)
        node, num_tokens = self._tree.closest_child(lease.path[index], packed)
        if node is None or num_tokens < len(tokens):
            node = self._tree.child(lease.path[index], packed)
        if node.tokens == packed:  # Otherwise a longer page holds all of these tokens.
            self._publish(node, lease.pages[index])
        return node
