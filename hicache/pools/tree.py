"""The radix tree: one node for each page of tokens, and the `Page` that holds the node's KV in each pool.

A node with KV in neither pool is a *hole*, which a fetch or a prefill may fill. A hole stays in the tree only while it
has descendants or a request's path runs through it. A node with less than a page of tokens is a *tail*, and has no
children. The tail of a finished request never goes to the store; one that ends a span does (see span_tails.py).
A page's last children may be the *parts* of its entries in other groups of layers (see parts.py).
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Literal, NamedTuple

from spillover.hicache.names import count_tokens, pack_part, page_name
from spillover.hicache.routing_keys import first_key, next_key

_MAX_HOLES_SKIPPED = 64
_FIRST_PART = pack_part(0)
_by_tokens = attrgetter("tokens")


class Page:
    __slots__ = ("arriving", "id", "is_fetched", "node", "transfers", "users")

    def __init__(self, page_id: int) -> None:
        self.id = page_id
        self.node: Node | None = None  # None while the page is private to a request, and once it is evicted
        self.users = 1  # who have acquired it, and have yet to release it
        self.transfers = 0  # Unlike a user, a transfer does not change the page's place in the eviction order.
        self.arriving: Literal["offload", "load", "fetch"] | None = None
        self.is_fetched = False  # Fetched and not yet loaded, so the first request to load it counts a store hit.


class Part(NamedTuple):
    tokens: bytes  # what stands for them in its name
    group: int  # its index in `CacheLayout.bounded`
    number: int  # within its entry
    is_state: bool


class Role(IntEnum):
    """Why a checkpoint is kept. A part of several checkpoints has the highest of their roles."""

    FALLBACK = 0  # for a prompt that nothing foretells
    TURN = 1  # for the next turn of a conversation
    SHARED = 2  # for all prompts with a prefix


@dataclass(eq=False, repr=False, slots=True)
class Node:
    parent: Node | None
    tokens: bytes  # packed
    name: bytes
    routing_key: int
    tenant: str = ""
    children: list[Node] = field(default_factory=list)  # sorted by tokens, so the closest match is a neighbour
    pins: int = 0
    uses: int = 0
    device: Page | None = None
    host: Page | None = None
    computed_by: object = None  # the lease that is computing this page, which other requests wait for
    stored_at: float = -math.inf  # when the store was last known to have it
    overwrite: bool = False  # The store's copy may be damaged, so the next put replaces it.
    hold_s: float = 0.0  # the length of its hold, while it has one (see holds.py)
    ends_span: bool = False  # It is a span tail.
    part: Part | None = None
    is_spare: bool = False  # It is a part that no checkpoint needs, so it is evicted first and goes to no other tier.
    role: Role = Role.TURN  # of a part

    @property
    def previous_name(self) -> bytes:
        """The name of the page before this one; empty for a prompt's first."""
        return self.parent.name if self.parent and self.parent.parent else b""

    @property
    def num_tokens(self) -> int:
        return count_tokens(self.tokens)

    @property
    def is_hole(self) -> bool:
        return self.device is None and self.host is None

    @property
    def is_readable(self) -> bool:
        """A device page is readable even while it loads, since a step can wait for a load."""
        return self.device is not None or (self.host is not None and self.host.arriving is None)

    @property
    def is_being_fetched(self) -> bool:
        return self.device is None and self.host is not None and self.host.arriving == "fetch"

    @property
    def is_fork(self) -> bool:
        return len(self.children) > 1 and self.children[1].part is None

    @property
    def has_parts(self) -> bool:
        return bool(self.children) and self.children[-1].part is not None

    @property
    def parts(self) -> list[Node]:
        return self.children[bisect_left(self.children, _FIRST_PART, key=_by_tokens) :]

    def children_between(self, first: bytes, last: bytes) -> list[Node]:
        start = bisect_left(self.children, first, key=_by_tokens)
        return self.children[start : bisect_right(self.children, last, start, key=_by_tokens)]


class RadixTree:
    def __init__(self) -> None:
        self.roots: dict[bytes, Node] = {}  # one for each namespace, by seed

    def root(self, seed: bytes, tenant: str = "") -> Node:
        if seed not in self.roots:
            self.roots[seed] = Node(None, b"", seed, first_key(seed), tenant)
        return self.roots[seed]

    def child(self, parent: Node, tokens: bytes, part: Part | None = None) -> Node:
        """Finds the child, or adds it as a hole, which the caller must pin or fill."""
        index = bisect_left(parent.children, tokens, key=_by_tokens)
        if index == len(parent.children) or parent.children[index].tokens != tokens:
            name, key = page_name(parent.name, tokens), next_key(parent.routing_key, tokens)
            parent.children.insert(index, Node(parent, tokens, name, key, parent.tenant, part=part))
        return parent.children[index]

    def closest_child(self, parent: Node, tokens: bytes) -> tuple[Node | None, int]:
        """The readable child that shares the most leading tokens, and how many."""
        best, best_len = None, 0
        index = bisect_left(parent.children, tokens, key=_by_tokens)
        after = parent.children[index : index + _MAX_HOLES_SKIPPED]
        before = parent.children[max(0, index - _MAX_HOLES_SKIPPED) : index][::-1]
        for side in (after, before):
            node = next((node for node in side if node.is_readable), None)
            if node is not None and (shared_len := _shared_len(node.tokens, tokens)) > best_len:
                best, best_len = node, shared_len
        return best, best_len

    def nodes(self) -> list[Node]:
        """Every node, each after its parent."""
        nodes = list(self.roots.values())
        for node in nodes:
            nodes += node.children
        return nodes

    def pin(self, node: Node) -> None:
        """Keeps the node and its ancestors in the tree. Their pages can still be evicted."""
        node.pins += 1

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        self.prune(node)

    def prune(self, node: Node) -> None:
        """Removes the node and then its ancestors, for as long as each is a hole that nothing needs."""
        while node.is_hole and not node.children and not node.pins:
            if node.parent is None:
                del self.roots[node.name]
                return
            siblings = node.parent.children
            del siblings[bisect_left(siblings, node.tokens, key=_by_tokens)]
            node = node.parent


def _shared_len(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return count_tokens(a[: size - (difference.bit_length() + 7) // 8])
