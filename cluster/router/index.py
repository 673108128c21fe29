"""What a router believes each replica and store holds. Pure, and bounded.

A replica's pages are known exactly, from its events, so they are as many as its pools hold. A store evicts in silence,
so its pages are a guess: those most recently put or fetched, up to its capacity.

Pages are known by key alone. A name covers all the tokens before it, so no tree is needed to match a prefix.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import Generic, NamedTuple, TypeVar

from spillover.hicache.journal import PageEvents, StoreView, unpack_keys

MAX_STORED_PAGES = 1 << 19  # over all stores
_MAX_UNUSED_STORES = 16  # A machine's store is remembered for the replica that will replace its last one.
_SNAPSHOT_PATIENCE_S = 2.0
_SHARED = ""  # in place of a node, for a store that all of them see

Owner = TypeVar("Owner", bound=Hashable)
Keys = Sequence[int]


class Match(NamedTuple):
    """How many leading pages of a prompt a replica has. Each count includes the one before."""

    device: int
    pooled: int
    anywhere: int  # with its store


class Holdings(Generic[Owner]):
    """Who holds which keys. Each key has a mask with a bit for each owner, so one pass matches a prefix on them all."""

    def __init__(self) -> None:
        self.keys_of: dict[Owner, dict[int, int]] = {}  # each with the number of times that it is held
        self._masks: dict[int, int] = {}
        self._bits: dict[Owner, int] = {}
        self._owners: dict[int, Owner] = {}  # by bit

    def __len__(self) -> int:
        return len(self._masks)

    def open(self, owner: Owner, keys: dict[int, int] | None = None) -> None:
        """`keys` is an empty mapping to keep them in, for an owner that needs them ordered."""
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

    def runs(self, keys: Keys) -> dict[Owner, int]:
        """How many of the leading keys each owner holds, for those that hold any."""
        runs: dict[Owner, int] = {}
        alive = self._masks.get(keys[0], 0) if keys else 0
        for depth, mask in enumerate(map(self._masks.get, keys, repeat(0))):
            if mask & alive != alive:
                runs |= dict.fromkeys(self._each(alive & ~mask), depth)
                alive &= mask
            if not alive:
                return runs
        return runs | dict.fromkeys(self._each(alive), len(keys))

    def _each(self, mask: int) -> Iterator[Owner]:
        while mask:
            yield self._owners[bit := mask & -mask]
            mask ^= bit


@dataclass(slots=True)
class _Feed:
    """The events of one life of a replica."""

    node: str
    sequence: int | None = None  # of the last one applied; None while a snapshot is awaited
    asked_at: float | None = None  # for that snapshot, by the replica's clock
    store: StoreView | None = None

    @property
    def store_name(self) -> str:
        return self.node if self.store and self.store.is_local else _SHARED

    @property
    def reads_store(self) -> bool:
        return self.store is not None and self.store.is_read


class PageIndex:
    def __init__(self) -> None:
        self.device = Holdings[int]()
        self.pooled = Holdings[int]()  # on the device or the host
        self.booked = Holdings[int]()  # will be on the device, once requests that were sent have begun
        self.stored = Holdings[str]()
        self._feeds: dict[int, _Feed] = {}
        self._capacities: dict[str, int] = {}  # of stores, in pages

    def join(self, replica_id: int, node: str) -> None:
        self._feeds[replica_id] = _Feed(node)
        for holdings in (self.device, self.pooled, self.booked):
            holdings.open(replica_id)

    def leave(self, replica_id: int) -> None:
        del self._feeds[replica_id]
        for holdings in (self.device, self.pooled, self.booked):
            holdings.close(replica_id)

    def apply(self, replica_id: int, events: PageEvents) -> bool:
        """False if the replica must be asked for a snapshot. Its pages are unknown until that comes."""
        feed = self._feeds[replica_id]
        if events.profile is not None:
            self._see_store(feed, events.profile.store)
        if events.is_snapshot:
            if events.sequence == feed.sequence:  # Another router asked for it.
                return True
            self._forget(replica_id)
        elif feed.sequence is None:  # The snapshot may be lost too.
            is_overdue = feed.asked_at is not None and events.sent_at - feed.asked_at >= _SNAPSHOT_PATIENCE_S
            if is_overdue or feed.asked_at is None:
                feed.asked_at = events.sent_at
            return not is_overdue
        elif events.sequence != feed.sequence + 1:
            self._forget(replica_id)
            feed.sequence, feed.asked_at = None, events.sent_at
            return False
        feed.sequence = events.sequence
        self._move(replica_id, events)
        if events.stored and feed.store:
            self._remember(feed.store_name, unpack_keys(events.stored))
        return True

    def match(self, keys: Keys, replica_ids: Sequence[int]) -> list[Match]:
        stored = {}
        if in_store := self.stored.runs(keys):
            stored = {each: in_store.get(feed.store_name, 0) for each, feed in self._feeds.items() if feed.reads_store}
        runs = self.booked.runs(keys), self.device.runs(keys), self.pooled.runs(keys), stored
        rows = list(zip(*(map(run.get, replica_ids, repeat(0)) for run in runs), strict=True))
        matches = {row: Match(max(row[:2]), max(row[:3]), max(row)) for row in set(rows)}  # Most replicas are alike.
        return [matches[row] for row in rows]

    def _forget(self, replica_id: int) -> None:
        self.device.clear(replica_id)
        self.pooled.clear(replica_id)

    def _move(self, replica_id: int, events: PageEvents) -> None:
        if events.device or events.host or events.gone:
            device, host, gone = map(unpack_keys, (events.device, events.host, events.gone))
            self.device.discard(replica_id, host + gone)
            self.device.add(replica_id, device)
            self.pooled.discard(replica_id, gone)
            self.pooled.add(replica_id, device + host)

    def _see_store(self, feed: _Feed, store: StoreView | None) -> None:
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

    def _remember(self, name: str, keys: Keys) -> None:
        """Tail first, as a store ranks them, so that a prefix loses its head last."""
        self.stored.discard(name, keys)
        self.stored.add(name, reversed(keys))
        self._trim(name)

    def _trim(self, name: str) -> None:
        keys = self.stored.keys_of[name]
        limit = min(self._capacities[name], MAX_STORED_PAGES // len(self._capacities))
        self.stored.discard(name, list(islice(keys, max(0, len(keys) - limit))))
