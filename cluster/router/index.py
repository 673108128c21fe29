"""The router's index of the pages that each replica and store holds. It is pure, and its size is bounded.

A replica reports every change to its pools, so the index has exactly those pages. A store does not report evictions,
so the index assumes that it holds the pages most recently put or fetched, up to its capacity.

A page's key is the start of its name, which hashes all the tokens up to its end. So matching a prefix takes only set
lookups, and no radix tree.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import Generic, NamedTuple, TypeVar

from spillover.hicache.journal import PageEvents, StoreView, unpack_keys

MAX_STORED_PAGES = 1 << 19  # over all stores
_MAX_UNUSED_STORES = 16  # A machine's store stays indexed after its last replica stops, since a replacement may use it.
_SNAPSHOT_RETRY_S = 2.0
_SHARED = ""  # the name of a store that all nodes share; a local store is named after its node

Owner = TypeVar("Owner", bound=Hashable)
Keys = Sequence[int]


class PrefixMatch(NamedTuple):
    """How many leading pages of a prompt a replica can reuse. Each count includes the one before it."""

    device: int
    pooled: int  # on the device or the host
    anywhere: int  # in those pools or in the replica's store


class KeySets(Generic[Owner]):
    """A set of keys for each owner. Each key also has a bitmask of its owners, so one pass matches a prefix on all."""

    def __init__(self) -> None:
        self.keys_of: dict[Owner, dict[int, int]] = {}  # each key with its reference count
        self._masks: dict[int, int] = {}
        self._bits: dict[Owner, int] = {}
        self._owners: dict[int, Owner] = {}  # by bit

    def __len__(self) -> int:
        return len(self._masks)

    def open(self, owner: Owner, keys: dict[int, int] | None = None) -> None:
        """Adds an owner. One that needs its keys in order passes an empty OrderedDict to keep them in."""
        bit = next(1 << shift for shift in count() if 1 << shift not in self._owners)
        self.keys_of[owner], self._bits[owner], self._owners[bit] = {} if keys is None else keys, bit, owner

    def close(self, owner: Owner) -> None:
        self.clear(owner)
        del self.keys_of[owner], self._owners[self._bits.pop(owner)]

    def clear(self, owner: Owner) -> None:
        self.discard(owner, list(self.keys_of[owner]))

    def add(self, owner: Owner, keys: Iterable[int]) -> None:
        held, masks, bit = self.keys_of[owner], self._masks, self._bits[owner]
        for key in keys:
            if key in held:
                held[key] += 1
            else:
                held[key] = 1
                masks[key] = masks[key] | bit if key in masks else bit

    def release(self, owner: Owner, keys: Keys) -> None:
        """Undoes one `add` of these keys."""
        held = self.keys_of[owner]
        for key in keys:
            held[key] -= 1
        self.discard(owner, [key for key in keys if not held[key]])

    def discard(self, owner: Owner, keys: Iterable[int]) -> None:
        held, masks, bit = self.keys_of[owner], self._masks, self._bits[owner]
        for key in keys:
            if held.pop(key, None) is not None:
                if masks[key] == bit:
                    del masks[key]
                else:
                    masks[key] ^= bit

    def prefix_lengths(self, keys: Keys) -> dict[Owner, int]:
        """How many of the leading keys each owner holds, for those that hold any."""
        lengths: dict[Owner, int] = {}
        matching = self._masks.get(keys[0], 0) if keys else 0
        for depth, mask in enumerate(map(self._masks.get, keys, repeat(0))):
            if mask & matching != matching:
                lengths |= dict.fromkeys(self._owners_in(matching & ~mask), depth)
                matching &= mask
            if not matching:
                return lengths
        return lengths | dict.fromkeys(self._owners_in(matching), len(keys))

    def _owners_in(self, mask: int) -> Iterator[Owner]:
        while mask:
            yield self._owners[bit := mask & -mask]
            mask ^= bit


@dataclass(slots=True)
class _Feed:
    """How far the index has followed one replica's page events."""

    node: str
    sequence: int | None = None  # of the last event applied; None while the index waits for a snapshot
    asked_at: float | None = None  # when that snapshot was requested, by the replica's clock
    store: StoreView | None = None

    @property
    def store_name(self) -> str:
        return self.node if self.store and self.store.is_local else _SHARED

    @property
    def reads_store(self) -> bool:
        return self.store is not None and self.store.is_read


class PageIndex:
    def __init__(self) -> None:
        self.device = KeySets[int]()
        self.pooled = KeySets[int]()  # on the device or the host
        self.booked = KeySets[int]()  # pages that requests already sent will bring to the device
        self.stored = KeySets[str]()
        self._feeds: dict[int, _Feed] = {}
        self._capacities: dict[str, int] = {}  # of stores, in pages

    def join(self, replica_id: int, node: str) -> None:
        self._feeds[replica_id] = _Feed(node)
        for key_sets in (self.device, self.pooled, self.booked):
            key_sets.open(replica_id)

    def leave(self, replica_id: int) -> None:
        del self._feeds[replica_id]
        for key_sets in (self.device, self.pooled, self.booked):
            key_sets.close(replica_id)

    def apply(self, replica_id: int, events: PageEvents) -> bool:
        """Returns False if the replica must be asked for a snapshot. Until that arrives, none of its pages match."""
        feed = self._feeds[replica_id]
        if events.profile is not None:
            self._update_store(feed, events.profile.store)
        if events.is_snapshot:
            if events.sequence == feed.sequence:  # Another router asked for this snapshot, and ours is up to date.
                return True
            self._clear_pools(replica_id)
        elif feed.sequence is None:  # The snapshot may be lost too, so it is requested again after a while.
            is_overdue = feed.asked_at is not None and events.sent_at - feed.asked_at >= _SNAPSHOT_RETRY_S
            if is_overdue or feed.asked_at is None:
                feed.asked_at = events.sent_at
            return not is_overdue
        elif events.sequence != feed.sequence + 1:
            self._clear_pools(replica_id)
            feed.sequence, feed.asked_at = None, events.sent_at
            return False
        feed.sequence = events.sequence
        self._update_pools(replica_id, events)
        if events.stored and feed.store:
            self._add_stored(feed.store_name, unpack_keys(events.stored))
        return True

    def match(self, keys: Keys, replica_ids: Sequence[int]) -> list[PrefixMatch]:
        stored = {}
        if in_store := self.stored.prefix_lengths(keys):
            stored = {each: in_store.get(feed.store_name, 0) for each, feed in self._feeds.items() if feed.reads_store}
        by_tier = [*(each.prefix_lengths(keys) for each in (self.booked, self.device, self.pooled)), stored]
        rows = list(zip(*(map(lengths.get, replica_ids, repeat(0)) for lengths in by_tier), strict=True))
        # Most replicas have the same row, so each distinct row is converted once.
        matches = {row: PrefixMatch(max(row[:2]), max(row[:3]), max(row)) for row in set(rows)}
        return [matches[row] for row in rows]

    def _clear_pools(self, replica_id: int) -> None:
        self.device.clear(replica_id)
        self.pooled.clear(replica_id)

    def _update_pools(self, replica_id: int, events: PageEvents) -> None:
        if events.device or events.host or events.gone:
            device, host, gone = map(unpack_keys, (events.device, events.host, events.gone))
            self.device.discard(replica_id, host + gone)
            self.device.add(replica_id, device)
            self.pooled.discard(replica_id, gone)
            self.pooled.add(replica_id, device + host)

    def _update_store(self, feed: _Feed, store: StoreView | None) -> None:
        if feed.store and (store is None or store.generation != feed.store.generation):
            self.stored.clear(feed.store_name)
        feed.store = store
        if store is None:
            return
        is_new = (name := feed.store_name) not in self._capacities
        self._capacities[name] = MAX_STORED_PAGES if store.capacity_pages is None else store.capacity_pages
        if is_new:
            self.stored.open(name, OrderedDict())
            in_use = {each.store_name for each in self._feeds.values()}
            for unused in [each for each in self._capacities if each not in in_use][:-_MAX_UNUSED_STORES]:
                self.stored.close(unused)
                del self._capacities[unused]
            for each in self._capacities:
                self._trim(each)

    def _add_stored(self, name: str, keys: Keys) -> None:
        """Adds the last page first, because a store evicts a prefix from its end, and `_trim` drops the oldest."""
        self.stored.discard(name, keys)
        self.stored.add(name, reversed(keys))
        self._trim(name)

    def _trim(self, name: str) -> None:
        keys = self.stored.keys_of[name]
        limit = min(self._capacities[name], MAX_STORED_PAGES // len(self._capacities))
        self.stored.discard(name, list(islice(keys, max(0, len(keys) - limit))))
