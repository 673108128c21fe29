"""The device and host pools under the tree: what is evicted, and when a page is offloaded or loaded.

    write_through            offloads a page as soon as it is computed
    write_through_selective  offloads a page as soon as a second request uses it, or a held one when it is evicted
    write_back               offloads a page when the device evicts it. The host pool first evicts its copies of
                             device pages, so the two capacities add up.

A page that is offloaded also joins the store's backlog. A page here is only an id; the ranks own the memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Literal

from spillover.clock import Clock
from spillover.hicache.config import CacheConfig
from spillover.hicache.pools.backlog import Backlog
from spillover.hicache.pools.eviction import LeastRecentlyUsed, LeastWorth
from spillover.hicache.pools.fair_shares import Allowances, Occupancy, Sparing
from spillover.hicache.pools.holds import HeldLast, Holds
from spillover.hicache.pools.pool import Pool
from spillover.hicache.pools.reuse import Reuse, Visit
from spillover.hicache.pools.tree import Node, Page, RadixTree
from spillover.hicache.store_connection import StoreConnection
from spillover.hicache.transfers import Copy, Digest, Done, Ledger, tally


class Tiers:
    def __init__(
        self,
        config: CacheConfig,
        device_pages: int,
        host_pages: int,
        store: StoreConnection,
        on_moved: Callable[[Node], None],
        ledger: Ledger,
        clock: Clock,
    ) -> None:
        """`on_moved` is called with each node that enters or leaves a pool."""
        self.tree = RadixTree()
        self.allowances = Allowances(self.tree.roots.values())
        self.backlog = Backlog(config.page_size, store, ledger.counters, clock)
        self._writes_back = config.write_policy == "write_back"
        capacity = device_pages + host_pages if self._writes_back else max(device_pages, host_pages)
        self.reuse = Reuse(capacity, clock) if config.eviction_policy == "learned" else None
        self.device = self._new_pool(device_pages, attrgetter("device"), config, clock)
        self.host = self._new_pool(host_pages, attrgetter("host"), config, clock)
        self.holds = Holds(config.page_size, clock, self._end_hold)
        self.loads: dict[int, int] = {}  # pages in each load or clone under way, by id, oldest first
        self._num_offloading = 0  # pages
        self._num_decoding = 0
        self._eviction_waits = False
        self._page_size = config.page_size
        self._on_moved = on_moved
        self._ledger = ledger
        self._clock = clock
        self._host_is_staging = config.host_is_staging
        self.is_selective = config.write_policy == "write_through_selective"
        self._uses_to_keep = 2 if self.is_selective else 0
        self._offloads: list[tuple[Page, Page, Node]] = []  # gathered into one copy by `tick`

    @property
    def num_pending(self) -> int:
        return len(self.loads) + self._num_offloading

    def max_held_pages(self, tenant: str) -> float:
        max_tokens = self.allowances[tenant].max_held_tokens
        return math.inf if max_tokens is None else max_tokens // self._page_size

    def tick(self) -> None:
        self.holds.expire()
        # A span tail's page may still be being cloned. Offloads are not ordered with clones, so its offload waits here.
        if self._offloads and (ready := [each for each in self._offloads if not each[0].arriving]):
            sources, targets, nodes = zip(*ready, strict=True)
            self._offloads = [each for each in self._offloads if each[0].arriving]
            self._copy("offload", sources, targets, _state_parts(nodes))

    def allocate(self, num_pages: int) -> list[Page] | None:
        """Private device pages, or None if there are too few. `is_making_room` then says whether more are coming."""
        self.holds.expire()
        self._eviction_waits = False
        if num_pages > self.device.num_available:
            return None
        self._make_room(num_pages)
        if num_pages <= self.device.num_free:
            return [self.device.take() for _ in range(num_pages)]
        self._make_room(num_pages + self._num_decoding)  # Decodes allocate first, so they need room as well.
        return None

    @contextmanager
    def sparing(self, node: Node | None) -> Iterator[None]:
        """Protects the node's device page from eviction inside the block, if there is another page to evict."""
        page = node.device if node and self.device.num_available > 1 else None
        if page:
            self.device.acquire(page)
        yield
        if page:
            self.device.release(page)

    @property
    def is_making_room(self) -> bool:
        """Whether copies under way will free device pages, or let more be evicted."""
        return self.device.num_draining > 0 or self._eviction_waits

    def keep_headroom(self, num_decoding: int) -> None:
        """With write-back an eviction frees its page only after the offload, so it starts before a decode needs it."""
        self._num_decoding = num_decoding
        if self._writes_back:
            self._make_room(min(num_decoding, self.device.num_pages // 16))

    def queue_write_backs(self) -> None:
        """Queues the puts that emptying the device would cause, so that they can finish before any page is evicted."""
        for page in self.device.coldest_first() if self._writes_back else ():
            assert page.node is not None
            self.backlog.add(page.node)

    def empty_device(self) -> bool:
        """Evicts every idle device page. Returns False if some must first wait for offloads to finish."""
        self._make_room(self.device.num_pages)
        return not self._eviction_waits

    def empty_host(self) -> None:
        for page in [page for page in self.host.coldest_first() if not page.transfers]:
            self._evict("host", page)

    def drop(self, node: Node, keeps_host: bool) -> None:
        """Takes the node out of the pools, unless a request is using it. Unlike an eviction, this writes nothing."""
        if any(page is not None and page.users for page in (node.device, node.host)):
            return
        if not keeps_host:
            self.backlog.pop(node, None)
        if node.device is not None:
            self._discard_device(node, node.device)
        if node.host is not None and keeps_host:
            self.host.touch(node.host)
        elif node.host is not None and not node.host.transfers:
            self.discard_host(node.host)

    def forget(self, node: Node) -> None:
        """Takes the node out of the pools at once. A request or a transfer that is using a page keeps it privately."""
        self.backlog.pop(node, None)
        if node.device is not None:
            self._discard_device(node, node.device)
        if node.host is not None:
            self.discard_host(node.host)

    def replace(self, node: Node) -> None:
        """Lets the page that is next published for the node take the place of the cached one, in every tier."""
        self.forget(node)
        node.overwrite, node.stored_at = True, -math.inf

    def digest(self, pages: Sequence[Page], on_done: Callable[[list[list[int]]], None]) -> None:
        """Has every rank hash these device pages, which no step may be writing."""

        def finish(done: Done) -> None:
            for page in pages:
                self.device.end_transfer(page)
            on_done(done.digests)

        for page in pages:
            self.device.begin_transfer(page)
        self._ledger.start(Digest([page.id for page in pages], _state_parts(page.node for page in pages)), finish)

    def place_on_device(self, node: Node, page: Page) -> None:
        node.device = page
        self.device.own(page, node)
        self._on_moved(node)

    def use(self, node: Node) -> None:
        """Records that a request has computed or hit this node, which is on the device."""
        node.uses += 1
        if not self._writes_back and node.uses >= self._uses_to_keep:
            if not self._host_is_staging:  # A staging area is filled only as fast as the store takes the pages.
                self.offload(node)
            self.backlog.add(node)

    def begin_visit(self, path: Sequence[Node], num_hits: int) -> Visit | None:
        """Tells the learned policy of a prompt that has been matched. `path` begins with its root."""
        if self.reuse is None:
            return None
        visit = self.reuse.begin([node.name for node in path[1:]], num_hits, path[0].tenant)
        for node in reversed(path[1 : num_hits + 1] if self.host.num_pages else ()):
            self.touch(node)  # Its copy in the host pool is idle, and would be ranked with what the request abandoned.
        return visit

    def end_visit(self, visit: Visit, nodes: Sequence[Node]) -> None:
        """Called while the request still has its device pages."""
        assert self.reuse is not None
        device, host = self.device.status(), self.host.status()
        # With write-through, the host pool has copies of the device's pages, whether they are idle or in use.
        num_host_only = max(0, host.cached - (0 if self._writes_back else device.total - device.free))
        self.reuse.end(visit, [node.name for node in nodes], device.cached + num_host_only)

    def touch(self, node: Node) -> None:
        if node.device is not None and not node.is_spare:
            self.device.touch(node.device)
        if node.host is not None and not (self._writes_back and node.device is not None):
            self.host.touch(node.host)

    def reserve_host(self, node: Node, arriving: Literal["offload", "fetch"]) -> Page | None:
        """Gives the node an empty host page, which the caller must release. None if no page can be evicted for it."""
        if not self.host.num_free:
            if (victim := self.host.coldest()) and victim.transfers:
                victim = next((page for page in self.host.coldest_first() if not page.transfers), None)
            if victim is None:
                return None
            self._evict("host", victim)
        page = node.host = self.host.take()
        page.arriving, page.is_fetched = arriving, arriving == "fetch"
        self.host.own(page, node)
        self.host.begin_transfer(page)
        return page

    def offload(self, node: Node) -> None:
        """Starts copying the node to the host pool, unless it is there or there is no room."""
        if node.host is None and node.device and not node.is_spare and (target := self.reserve_host(node, "offload")):
            self.host.release(target)
            self.device.begin_transfer(node.device)
            self._offloads.append((node.device, target, node))
            self._num_offloading += 1

    def load(self, kind: Literal["load", "clone"], sources: Sequence[Page], targets: Sequence[Page]) -> int:
        """Starts filling device pages from the host pool or from other device pages. Returns the load's id."""
        for source, target in zip(sources, targets, strict=True):
            (self.host if kind == "load" else self.device).begin_transfer(source)
            self.device.begin_transfer(target)
            target.arriving = "load"
        load_id = self._copy(kind, sources, targets, {})
        self.loads[load_id] = len(targets)
        return load_id

    def settle(self, page: Page) -> None:
        """Called after a transfer has used a host page. If the policy has no more use for it, it is evicted first."""
        node = page.node
        if node is None or node in self.backlog:
            return
        if self._host_is_staging and not page.users and not page.transfers:
            self.discard_host(page)
        elif self._writes_back and node.device is not None:
            self.host.demote(page)

    def discard_host(self, page: Page) -> None:
        if (node := page.node) is None:  # `forget` took the page from its node while a fetch was filling it.
            return
        node.host = None
        self.host.disown(page)
        if node.device is None:
            self._on_moved(node)
        self._forget_if_gone(node)

    def _new_pool(
        self, num_pages: int, page_of: Callable[[Node], Page | None], config: CacheConfig, clock: Clock
    ) -> Pool:
        new_order = partial(LeastWorth, self.reuse, page_of) if self.reuse else LeastRecentlyUsed
        occupancy, max_held = Occupancy(num_pages, self.allowances), int(num_pages * config.max_held_share)
        order = HeldLast(Sparing(new_order(), occupancy, clock), new_order, max_held, self.max_held_pages)
        return Pool(num_pages, order, occupancy)

    def _end_hold(self, node: Node) -> None:
        for pool, page in (self.device, node.device), (self.host, node.host):
            if page is not None:
                pool.end_hold(page)

    def _make_room(self, num_pages: int) -> None:
        """Evicts until this many device pages are free or draining, or until nothing more can be evicted."""
        self._eviction_waits = False
        while self.device.num_free + self.device.num_draining < num_pages:
            page = self.device.coldest()
            if page is None:
                return
            assert page.node is not None
            # A prompt's last pages are evicted first. If pages were dropped whenever offloads filled the host pool, it
            # would keep only those last pages, which cannot hit without the ones before them. Offloads end soon, so
            # eviction waits for them. It never waits for the store.
            if not self._write_out(page.node) and self._num_offloading:
                self._eviction_waits = True
                return
            self._evict("device", page)

    def _write_out(self, node: Node) -> bool:
        """Starts the writes that must precede the node's eviction. False if the host pool has no room for it."""
        if node.is_spare or (node.uses < self._uses_to_keep and not node.hold_s):
            return True
        if self._writes_back:
            self.backlog.add(node)
            if node.host is not None:
                self.host.touch(node.host)
        if self._host_is_staging and node not in self.backlog:
            return True
        self.offload(node)
        return node.host is not None

    def _evict(self, tier: Literal["device", "host"], page: Page) -> None:
        assert page.node is not None
        tally(self._ledger.counters.evicted_tokens, tier, page.node.num_tokens)
        if page.node.part and not page.node.is_spare:
            tally(self._ledger.counters.evicted_checkpoint_pages, tier)
        if tier == "device":
            self._discard_device(page.node, page)
        else:
            self.discard_host(page)

    def _discard_device(self, node: Node, page: Page) -> None:
        node.device, node.is_spare = None, False
        self.device.disown(page)
        self._on_moved(node)
        self._forget_if_gone(node)

    def _forget_if_gone(self, node: Node) -> None:
        if node.is_hole:
            self.backlog.drop(node, "evicted")
            self.holds.forget(node)
            self.tree.prune(node)

    def _copy(
        self,
        kind: Literal["offload", "load", "clone"],
        sources: Sequence[Page],
        targets: Sequence[Page],
        state_parts: dict[int, int],
    ) -> int:
        source_pool = self.host if kind == "load" else self.device
        target_pool = self.host if kind == "offload" else self.device
        started_at = self._clock.now

        def finish(done: Done) -> None:
            self._num_offloading -= len(targets) if kind == "offload" else 0
            self.loads.pop(done.id, None)
            for source, target in zip(sources, targets, strict=True):
                target.arriving = None
                source_pool.end_transfer(source)
                target_pool.end_transfer(target)
                if kind == "load":
                    self.settle(source)
            if kind != "clone":
                self._ledger.record(kind, len(targets), self._clock.now - started_at)

        copy = Copy(kind, [page.id for page in sources], [page.id for page in targets], state_parts)
        return self._ledger.start(copy, finish)


def _state_parts(nodes: Iterable[Node | None]) -> dict[int, int]:
    return {index: node.part.number for index, node in enumerate(nodes) if node and node.part and node.part.is_state}
