"""The queue of pages that are waiting to be put in the store, oldest first.

An entry pins nothing, so a slow store never costs the pools a page. A page that leaves both pools before its turn is
dropped from the queue, and counted.
"""

from collections import OrderedDict
from itertools import islice

from spillover.clock import Clock
from spillover.hicache.pools.tree import Node
from spillover.hicache.status import Counters
from spillover.hicache.store_connection import StoreConnection
from spillover.hicache.transfers import tally

# A prefix that always hits in the pools is never read from the store, so the store would evict it, and the pages after
# it could not be fetched. A page in use is therefore put again this often. The store skips it if it has it.
_REFRESH_S = 60.0


class Backlog(OrderedDict[Node, None]):
    def __init__(self, page_size: int, store: StoreConnection, counters: Counters, clock: Clock) -> None:
        super().__init__()
        self._page_size = page_size
        self._store = store
        self._counters = counters
        self._clock = clock

    def add(self, node: Node) -> None:
        """Queues the page, after any of its ancestors that the store lacks. It cannot be fetched without them."""
        if self._store.config is None:
            return
        limit = self._store.tuning.max_queued_writes
        if len(self) >= limit:
            if self._is_wanted(node):
                tally(self._counters.dropped_writes, "queue_full")
            return
        chain = []
        while node.parent is not None and self._is_wanted(node):
            chain.append(node)
            node = node.parent
        room = limit - len(self)
        self.update(dict.fromkeys(chain[::-1][:room]))
        if len(chain) > room:
            tally(self._counters.dropped_writes, "queue_full", len(chain) - room)

    def add_first(self, nodes: list[Node]) -> None:
        """Queues pages ahead of all others, in this order, even past the limit."""
        for node in reversed(nodes) if self._store.config is not None else ():
            if node in self or self._is_wanted(node):
                self[node] = None
                self.move_to_end(node, last=False)

    def first(self, num_pages: int) -> list[Node]:
        return list(islice(self, num_pages))

    def drop(self, node: Node, reason: str) -> None:
        if node in self:
            del self[node]
            tally(self._counters.dropped_writes, reason)

    def can_store(self, node: Node) -> bool:
        """No lookup could name a tail, unless it ends a span."""
        return node.ends_span or node.num_tokens == self._page_size or (node.part is not None and not node.is_spare)

    def _is_wanted(self, node: Node) -> bool:
        if not self.can_store(node):
            return False
        is_stored = node.stored_at >= max(self._store.trusted_since, self._clock.now - _REFRESH_S)
        return not is_stored and not node.is_hole and node not in self
