"""The operations that an operator asks for: flush, drain, attach, clear, erase, and the probe of `spillover verify`.

Most of them wait for transfers, so they are generators. The caller resumes one on each turn, until it returns.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Literal, TypeVar

from spillover.clock import Clock
from spillover.hicache.config import StoreConfig
from spillover.hicache.lease import Lease
from spillover.hicache.pools.parts import Parts
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node
from spillover.hicache.store.prefetch import PrefetchAdvisor
from spillover.hicache.store.writer import Writer
from spillover.hicache.store_connection import StoreConnection
from spillover.hicache.transfers import Clear, Done

T = TypeVar("T")
Digests = list[list[int]]  # for each page, one from each rank

_WRITE_WAIT_S = 30.0  # The wait needs a bound, because some write is always pending under steady traffic.


@dataclass
class Admin:
    _enabled: bool
    _tiers: Tiers
    _parts: Parts
    _store: StoreConnection
    _writer: Writer
    _advisor: PrefetchAdvisor
    _clock: Clock

    def flush(self, device_only: bool, has_closing_leases: Callable[[], bool]) -> Iterator[None]:
        """Lets pending writes finish, and evicts every page that no request is using.

        `has_closing_leases` tells whether a stopped request has yet to close its lease, which may add writes.
        """
        wait = partial(self._wait_for_writes, self._clock.now + _WRITE_WAIT_S, has_closing_leases)
        yield from wait()
        self._tiers.queue_write_backs()
        yield from wait()
        while not self._tiers.empty_device():
            yield
        yield from wait()
        if not device_only:
            self._tiers.empty_host()

    def drain(
        self, deadline: float, running: Callable[[], Iterable[Lease]], has_closing_leases: Callable[[], bool]
    ) -> Iterator[None]:
        """Puts every page in the store, or as many as it can by the deadline."""
        for _ in range(2):  # The second round puts the pages that running requests added during the first.
            for lease in running():  # Another replica can go on only from a checkpoint.
                if lease.checkpoints and lease.publishes and lease.num_confirmed:
                    lease.checkpoints.entries.keep_last(lease.replaces)
            for node in self._tiers.tree.nodes():  # in use or not, whatever the write policy
                self._tiers.backlog.add(node)
            yield from self._wait_for_writes(deadline, has_closing_leases)

    def check_store(self) -> None:
        self._store.check()

    def attach(self, store: StoreConfig | None) -> Generator[None, None, str | None]:
        """Switches to the store, or detaches with None. If that fails, it keeps the old store and returns why."""
        if not self._enabled:
            return "the cache is disabled (--disable-radix-cache), so it can have no store"
        error: str | None = yield from _answer_of(partial(self._store.attach, store))
        self._advisor.forget_store()
        return error

    def clear_store(self, tenant: str | None, every_model: bool) -> Generator[None, None, Done]:
        earlier_puts = set(self._store.puts)
        while earlier_puts & self._store.puts:  # One of them could otherwise land after the clear.
            yield
        if tenant is not None and self._store.config is None:  # Erasing a tenant from the pools needs no store.
            return Done(0)
        self._writer.holds.forget(tenant)
        done: Done = yield from _answer_of(partial(self._store.clear, Clear(tenant, every_model)))
        return done

    def erase(self, tenant: str) -> int:
        """Takes the tenant's pages out of the pools, and returns their number."""
        nodes = [node for node in self._tiers.tree.nodes() if node.tenant == tenant and not node.is_hole]
        for node in nodes:
            self._tiers.forget(node)
        if self._tiers.reuse:
            self._tiers.reuse.erase(tenant)
        self._writer.holds.forget(tenant)
        return len(nodes)

    def insist_on_store(self, lease: Lease) -> None:
        """Makes a lease that was just opened wait for all that the store has, whatever the prefetch policy says."""
        lease.search.insists, lease.search.over = True, False

    def probe(
        self, lease: Lease, num_pages: int, leave_in: Literal["device", "host", "storage"] | None
    ) -> Generator[None, None, tuple[Digests, Digests]]:
        """Returns the digests of a closed lease's first pages, as far as the device still has them, and those of the
        checkpoint after them, if it has all of that.

        It also leaves all the pages of the lease's namespace in one tier, or in none.
        """
        leading = list(takewhile(lambda node: node.device, lease.path[1 : num_pages + 1]))
        checkpoint = self._parts.checkpoint(lease.path, num_pages) if len(leading) == num_pages else []
        hashed = leading + checkpoint if all(node.device for node in checkpoint) else leading
        pages = [node.device for node in hashed if node.device]
        nodes = lease.path[:1]
        for node in nodes:
            nodes += node.children
        digests: Digests = yield from _answer_of(partial(self._tiers.digest, pages))
        if leave_in != "device":
            wanted = set(checkpoint)  # Other checkpoints could crowd this one out of a small host pool.
            yield from self._move([node for node in nodes if node.part is None or node in wanted], nodes, leave_in)
        return digests[: len(leading)], digests[len(leading) :]

    def _move(self, copied: list[Node], nodes: list[Node], tier: Literal["host", "storage"] | None) -> Iterator[None]:
        """Copies some of the nodes to the tier, and then takes them all out of the faster ones."""
        tiers, deadline = self._tiers, self._clock.now + _WRITE_WAIT_S
        if tier == "host":
            for node in copied:
                tiers.offload(node)
        elif tier == "storage":
            tiers.backlog.add_first(copied)

        def is_moving(node: Node) -> bool:
            if node.host is not None and (node.host.arriving if tier == "host" else node.host.transfers):
                return True
            return tier == "storage" and self._store.up and node in tiers.backlog

        while any(map(is_moving, nodes)) and not self._clock.reached(deadline):
            yield
        # Page ids are reused last in, first out. Dropping the pages in this order gives each one another's id at the
        # next load, so a load that copies nothing cannot find the right KV still in place.
        for node in nodes:
            tiers.drop(node, keeps_host=tier == "host")

    def _wait_for_writes(self, deadline: float, has_closing_leases: Callable[[], bool]) -> Iterator[None]:
        while self._tiers.num_pending or self._writer.num_pending or has_closing_leases():
            if self._clock.reached(deadline):
                return
            yield


def _answer_of(start: Callable[[Callable[[T], None]], None]) -> Generator[None, None, T]:
    """Starts an operation that answers through a callback, and yields until it has answered."""
    answers: list[T] = []
    start(answers.append)
    while not answers:
        yield
    return answers[0]
