"""What a replica tells routers: the whole pages that it holds, the work that it has, and how fast it is.

The journal records nothing until a router watches it. From then on, each turn that changes anything ends in one
numbered `PageEvents`, which gives the final state of each page that moved. A snapshot repeats the latest number, so a
router that is up to date can skip a snapshot that another router asked for.

Routers see an entry of a window or a state as one page, in the slowest tier that any of its parts is in.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct

from spillover.clock import Clock
from spillover.hicache.pools.parts import Parts
from spillover.hicache.pools.tree import Node, RadixTree
from spillover.hicache.routing_keys import pack_keys
from spillover.hicache.store_connection import StoreConnection

# An event is sent this often even if nothing has changed, so that a router notices when it has lost one.
_HEARTBEAT_S = 1.0


class Work(Struct, frozen=True, array_like=True):
    """A replica's load, counting the requests of all routers."""

    requests: int = 0
    prefill_tokens: int = 0  # tokens that its requests have yet to prefill
    available_tokens: int = 0  # room in the device pool that no request holds


class Speeds(Struct, frozen=True, array_like=True):
    """Seconds for each token, or None until measured."""

    prefill_s: float | None = None
    load_s: float | None = None
    fetch_s: float | None = None


class StoreView(Struct, frozen=True, array_like=True):
    generation: int  # changes when the store is cleared or swapped
    is_local: bool  # Other machines may not see the pages that this one puts.
    capacity_pages: int | None
    is_read: bool  # The store is up, and a request would wait for its pages.


class Profile(Struct, frozen=True, array_like=True):
    """The facts about a replica that change slowly."""

    keeps_pages: bool = True
    speeds: Speeds = Speeds()
    store: StoreView | None = None


class PageEvents(Struct, frozen=True, tag=True, omit_defaults=True):
    sequence: int
    sent_at: float  # by the replica's clock
    work: Work
    is_snapshot: bool = False
    device: bytes = b""  # packed routing keys of the pages on the device
    host: bytes = b""  # of those that are only in the host pool
    gone: bytes = b""  # of those that have left both pools
    stored: bytes = b""  # of the pages and parts that were put or fetched; the store may have evicted them since
    profile: Profile | None = None  # sent with a snapshot, a heartbeat or a change of store


class _Places(NamedTuple):
    """Routing keys, as in `PageEvents`."""

    device: list[int]
    host: list[int]
    gone: list[int]


class Journal:
    def __init__(self, page_size: int, store: StoreConnection, clock: Clock) -> None:
        self.is_watched = False
        self._page_size = page_size
        self._store = store
        self._clock = clock
        self._sequence = 0
        self._owes_snapshot = False
        self._moved: dict[bytes, Node] = {}  # by name, since a pruned page may come back as another node
        self._moved_entries: dict[tuple[bytes, int], Node] = {}  # the page of each, by that page's name and the group
        self._stored: list[Node] = []
        self._told_work = Work()
        self._told_store: tuple[bool, int] | None = None
        self._profiled_at = -math.inf

    def watch(self) -> None:
        self.is_watched = self._owes_snapshot = True

    def note_moved(self, node: Node) -> None:
        """The node has entered or left a pool."""
        if not self.is_watched:
            return
        if node.part and node.parent:
            self._moved_entries[node.parent.name, node.part.group] = node.parent
        else:
            self._moved[node.name] = node

    def note_stored(self, nodes: list[Node]) -> None:
        if self.is_watched:
            self._stored += nodes

    def take(self, tree: RadixTree, parts: Parts, work: Work, profile: Callable[[], Profile]) -> list[PageEvents]:
        events = []
        store = self._store.up, self._store.generation
        # The heartbeat needs no alarm, because a router that watches also polls the status, which causes a turn.
        owes_profile = store != self._told_store or self._clock.now >= self._profiled_at + _HEARTBEAT_S
        # A change in the available tokens alone is not worth an event. It goes out with the next page that fills.
        has_news = (work.requests, work.prefill_tokens) != (self._told_work.requests, self._told_work.prefill_tokens)
        if self._moved or self._moved_entries or self._stored or has_news or owes_profile:
            self._sequence += 1
            entries = [(page, group) for (_, group), page in self._moved_entries.items()]
            places = self._places(self._moved.values(), entries, parts)
            events.append(self._event(places, self._stored, work, profile() if owes_profile else None))
            self._moved, self._moved_entries, self._stored, self._told_work, self._told_store = {}, {}, [], work, store
            if owes_profile:
                self._profiled_at = self._clock.now
        if self._owes_snapshot:
            self._owes_snapshot = False
            nodes = tree.nodes()
            stored = [node for node in nodes if node.stored_at >= self._store.trusted_since > -math.inf]
            held = [node for node in nodes if not node.is_hole]
            entries = [(each.parent, each.part.group) for each in held if each.parent and each.part]
            places = self._places(held, dict.fromkeys(entries), parts)
            events.append(self._event(places, stored, work, profile(), is_snapshot=True))
        return events

    def _places(self, nodes: Iterable[Node], entries: Iterable[tuple[Node, int]], parts: Parts) -> _Places:
        device, host, gone = places = _Places([], [], [])
        for node in nodes:
            if node.num_tokens < self._page_size:
                continue
            if node.device is not None:
                device.append(node.routing_key)
            elif node.host is not None and node.host.arriving != "fetch":  # A fetch may still fail; an offload cannot.
                host.append(node.routing_key)
            else:
                gone.append(node.routing_key)
        for page, group in entries:
            if not parts.is_cached(page, group):
                gone.append(parts.routing_key(page, group))
            elif all(node.device for node in parts.cached(page, group)):
                device.append(parts.routing_key(page, group))
            else:
                host.append(parts.routing_key(page, group))
        return places

    def _event(
        self, places: _Places, stored: list[Node], work: Work, profile: Profile | None, is_snapshot: bool = False
    ) -> PageEvents:
        return PageEvents(
            sequence=self._sequence,
            sent_at=self._clock.now,
            work=work,
            is_snapshot=is_snapshot,
            device=pack_keys(places.device),
            host=pack_keys(places.host),
            gone=pack_keys(places.gone),
            stored=pack_keys([node.routing_key for node in stored if not node.ends_span]),
            profile=profile,
        )
