"""The router's index of the pages that each replica and store holds. It is pure, and its size is bounded.

A replica reports every change to its pools, so the index has exactly those pages. A store does not report evictions,
so the index assumes that it holds the pages most recently put or fetched, up to its capacity.

A page's key hashes all the tokens up to its end. So matching a prefix takes only set lookups, and no radix tree. Each
lookup misses the CPU's caches, so one table answers for every tier of every replica.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby, islice, repeat
from typing import NamedTuple

from spillover.hicache.journal import PageEvents, StoreView
from spillover.hicache.routing_keys import unpack_keys

MAX_STORED_PAGES = 1 << 19  # over all stores
_MAX_UNUSED_STORES = 16  # A machine's store stays indexed after its last replica stops, since a replacement may use it.
_SNAPSHOT_RETRY_S = 2.0
_SHARED = ""  # the name of a store that all nodes share; a local store is named after its node

Keys = Sequence[int]


class PrefixMatch(NamedTuple):
    """How many leading pages of a prompt a replica can reuse. Each count includes the one before it."""

    device: int
    pooled: int  # on the device or the host
    anywhere: int  # in those pools or in the replica's store


class KeyTable:
    """Maps each key to a bitmask of the sets that hold it, so that one pass matches a prefix on all of them."""

    def __init__(self) -> None:
        self.masks: dict[int, int] = {}
        self.sets: dict[int, KeySet] = {}  # by bit

    def prefix_lengths(self, keys: Keys) -> "dict[KeySet | None, int]":
        """How many of the leading keys each set holds, for those that hold any."""
        lengths: dict[KeySet | None, int] = {}
        depth, matching = 0, self.masks.get(keys[0], 0) if keys else 0
        for mask, run in groupby(map(self.masks.get, keys, repeat(0))):
            lengths |= dict.fromkeys(self._sets_in(matching & ~mask), depth)
            if not (matching := matching & mask):
                break
            depth += len(list(run))
        lengths |= dict.fromkeys(self._sets_in(matching), depth)
        return lengths

    def _sets_in(self, mask: int) -> "Iterator[KeySet]":
        while mask:
            yield self.sets[bit := mask & -mask]
            mask ^= bit


class KeySet:
    """The keys in one tier of one replica, or in one store."""

    def __init__(self, table: KeyTable, *, is_ordered: bool = False) -> None:
        self.counts: dict[int, int] = OrderedDict() if is_ordered else {}  # how often each key has been added
        self._table = table
        self.bit = next(1 << shift for shift in count() if 1 << shift not in table.sets)
        table.sets[self.bit] = self

    def close(self) -> None:
        self.clear()
        del self._table.sets[self.bit]

    def clear(self) -> None:
        self.discard(list(self.counts))

    def add(self, keys: Iterable[int]) -> None:
        counts, masks, bit = self.counts, self._table.masks, self.bit
        for key in keys:
            if key in counts:
                counts[key] += 1
            else:
                counts[key] = 1
                masks[key] = mask | bit if (mask := masks.get(key)) else bit

    def release(self, keys: Keys) -> None:
        """Undoes one `add` of these keys."""
        counts = self.counts
        for key in keys:
            counts[key] -= 1
        self.discard([key for key in keys if not counts[key]])

    def discard(self, keys: Iterable[int]) -> None:
        counts, masks, bit = self.counts, self._table.masks, self.bit
        for key in keys:
            if counts.pop(key, None) is not None:
                if mask := masks[key] ^ bit:
                    masks[key] = mask
                else:
                    del masks[key]


@dataclass(slots=True)
class Feed:
    """What one replica holds, and how far the index has followed its page events."""

    node: str
    device: KeySet
    pooled: KeySet  # on the device or the host
    booked: KeySet  # pages that requests already sent will bring to the device
    sequence: int | None = None  # of the last event applied; None while the index waits for a snapshot
    asked_at: float | None = None  # when that snapshot was requested, by the replica's clock
    store: StoreView | None = None
    readable: KeySet | None = None  # its store's keys, if a request would wait for them

    @property
    def store_name(self) -> str:
        return self.node if self.store and self.store.is_local else _SHARED

    def clear_pools(self) -> None:
        self.device.clear()
        self.pooled.clear()

    def update_pools(self, events: PageEvents) -> None:
        if events.device or events.host or events.gone:
            device, host, gone = map(unpack_keys, (events.device, events.host, events.gone))
            self.device.discard(host + gone)
            self.device.add(device)
            self.pooled.discard(gone)
            self.pooled.add(device + host)


class PageIndex:
    def __init__(self) -> None:
        self.table = KeyTable()
        self.feeds: dict[int, Feed] = {}  # by replica
        self.stores: dict[str, KeySet] = {}  # by name
        self._capacities: dict[str, int] = {}  # of stores, in pages

    def join(self, replica_id: int, node: str) -> None:
        self.feeds[replica_id] = Feed(node, KeySet(self.table), KeySet(self.table), KeySet(self.table))

    def leave(self, replica_id: int) -> None:
        feed = self.feeds.pop(replica_id)
        for keys in (feed.device, feed.pooled, feed.booked):
            keys.close()

    def apply(self, replica_id: int, events: PageEvents) -> bool:
        """Returns False if the replica must be asked for a snapshot. Until that arrives, none of its pages match."""
        feed = self.feeds[replica_id]
        if events.profile is not None:
            self._update_store(feed, events.profile.store)
        if events.is_snapshot:
            if events.sequence == feed.sequence:  # Another router asked for this snapshot, and ours is up to date.
                return True
            feed.clear_pools()
        elif feed.sequence is None:  # The snapshot may be lost too, so it is requested again after a while.
            is_overdue = feed.asked_at is not None and events.sent_at - feed.asked_at >= _SNAPSHOT_RETRY_S
            if is_overdue or feed.asked_at is None:
                feed.asked_at = events.sent_at
            return not is_overdue
        elif events.sequence != feed.sequence + 1:
            feed.clear_pools()
            feed.sequence, feed.asked_at = None, events.sent_at
            return False
        feed.sequence = events.sequence
        feed.update_pools(events)
        if events.stored and feed.store:
            self._add_stored(feed.store_name, unpack_keys(events.stored))
        return True

    def match(self, keys: Keys) -> dict[int, PrefixMatch]:
        """By replica."""
        length = self.table.prefix_lengths(keys).get
        rows = [
            (length(feed.booked, 0), length(feed.device, 0), length(feed.pooled, 0), length(feed.readable, 0))
            for feed in self.feeds.values()
        ]
        # Most replicas have the same row, so each distinct row is converted once.
        matches = {row: PrefixMatch(max(row[:2]), max(row[:3]), max(row)) for row in set(rows)}
        return {replica_id: matches[row] for replica_id, row in zip(self.feeds, rows, strict=True)}

    def most_pooled(self, matches: Mapping[int, PrefixMatch], besides: int) -> int | None:
        """The most leading pages that any other replica has. None while the index waits for one's snapshot."""
        others = [each for each in matches if each != besides]
        if any(self.feeds[each].sequence is None for each in others):
            return None
        return max((matches[each].pooled for each in others), default=0)

    def _update_store(self, feed: Feed, store: StoreView | None) -> None:
        if feed.store and (store is None or store.generation != feed.store.generation):
            self.stores[feed.store_name].clear()
        feed.store, feed.readable = store, None
        if store is None:
            return
        name = feed.store_name
        self._capacities[name] = MAX_STORED_PAGES if store.capacity_pages is None else store.capacity_pages
        if name not in self.stores:
            self.stores[name] = KeySet(self.table, is_ordered=True)
            in_use = {each.store_name for each in self.feeds.values()}
            for unused in [each for each in self.stores if each not in in_use][:-_MAX_UNUSED_STORES]:
                self.stores.pop(unused).close()
                del self._capacities[unused]
            for each in self.stores:
                self._trim(each)
        if store.is_read:
            feed.readable = self.stores[name]

    def _add_stored(self, name: str, keys: Keys) -> None:
        """Adds the last page first, because a store evicts a prefix from its end, and `_trim` drops the oldest."""
        self.stores[name].discard(keys)
        self.stores[name].add(reversed(keys))
        self._trim(name)

    def _trim(self, name: str) -> None:
        keys = self.stores[name]
        limit = min(self._capacities[name], MAX_STORED_PAGES // len(self.stores))
        keys.discard(list(islice(keys.counts, max(0, len(keys.counts) - limit))))
