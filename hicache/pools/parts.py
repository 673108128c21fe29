"""Where entries are in the tree. Each part of an entry is a node, and a child of the page whose tokens it belongs to.

So it is named by content, and is offloaded, put, fetched, verified, held and evicted as any page is. A *boundary* is a
number of whole pages, and a `path` begins with its root, so `path[boundary]` is the page that ends there.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count

from spillover.hicache.groups import CacheLayout, State
from spillover.hicache.names import pack_part, page_name
from spillover.hicache.pools.tree import Node, Part, RadixTree
from spillover.hicache.routing_keys import next_key


class Parts:
    def __init__(self, layout: CacheLayout, page_size: int, tree: RadixTree) -> None:
        self.layout = layout
        self.page_size = page_size
        self.reaches = [group.reach(page_size) for group in layout.bounded]
        self._tree = tree
        numbers = count()
        self._parts = [
            [Part(pack_part(next(numbers)), group, index, isinstance(each, State)) for index in range(each.num_parts)]
            for group, each in enumerate(layout.bounded)
        ]

    def entries_of(self, boundary: int) -> Iterator[tuple[int, int]]:
        """The group and the index of each entry of a checkpoint. A group's last entry comes first."""
        for group, reach in enumerate(self.reaches):
            for index in reversed(range(max(0, boundary - reach), boundary)):
                yield group, index

    def add(self, page: Node, group: int) -> list[Node]:
        """An entry's nodes. Those that were not in the tree are added as holes, which the caller must pin or fill."""
        return [self._tree.child(page, part.tokens, part) for part in self._parts[group]]

    def cached(self, page: Node, group: int) -> list[Node]:
        """Those of an entry's nodes that a pool has, or is about to."""
        parts = self._parts[group]
        return [node for node in page.children_between(parts[0].tokens, parts[-1].tokens) if not node.is_hole]

    def is_cached(self, page: Node, group: int) -> bool:
        """Whether the pools have a whole entry. A fetch may still fail, so a part that is being fetched is missing."""
        nodes = self.cached(page, group)
        return len(nodes) == len(self._parts[group]) and not any(node.is_being_fetched for node in nodes)

    def checkpoint(self, path: Sequence[Node], boundary: int) -> list[Node]:
        """The nodes of a checkpoint, or none unless the pools have them all."""
        if not all(self.is_cached(path[index + 1], group) for group, index in self.entries_of(boundary)):
            return []
        return [node for group, index in self.entries_of(boundary) for node in self.cached(path[index + 1], group)]

    def witness(self, page: Node, group: int) -> Node:
        """An entry's last part, outside the tree. It is put last, so a store that has it is likely to have the rest."""
        part = self._parts[group][-1]
        return Node(page, part.tokens, page_name(page.name, part.tokens), 0, page.tenant, part=part)

    def routing_key(self, page: Node, group: int) -> int:
        """Routers know a whole entry by its witness's key."""
        return next_key(page.routing_key, self._parts[group][-1].tokens)


def witness_tokens(layout: CacheLayout) -> list[bytes]:
    """For each bounded group, what stands for tokens in its witnesses' names and keys."""
    return [pack_part(end - 1) for end in accumulate(group.num_parts for group in layout.bounded)]
