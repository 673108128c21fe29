"""Ends a predicted hit at its last checkpoint, as a replica would, for a model with windows or a state. Pure.

The index knows an entry by the routing key of its last part, which follows from the key of its page.
"""

from collections.abc import Iterable
from functools import cache

from spillover.cluster.router.index import Keys, KeySet, PageIndex, PrefixMatch
from spillover.hicache.groups import CacheLayout
from spillover.hicache.pools.parts import witness_tokens
from spillover.hicache.routing_keys import next_key


class Checkpoints:
    def __init__(self, layout: CacheLayout, page_size: int) -> None:
        self._witnesses = witness_tokens(layout)
        self._reaches = [group.reach(page_size) for group in layout.bounded]

    def keys_from(self, boundary: int, keys: Keys) -> list[int]:
        """The entries that a request has at some time, if its hit ends at `boundary`.

        It keeps them wherever it meets a fork, so a request that is sent after it can resume at any of their pages.
        """
        groups = zip(self._witnesses, self._reaches, strict=True)
        return [next_key(key, witness) for witness, reach in groups for key in keys[max(0, boundary - reach) :]]

    def match(self, index: PageIndex, keys: Keys) -> dict[int, PrefixMatch]:
        """Like `PageIndex.match`. A checkpoint that is in a slower tier than its pages stands for the last of them."""
        matches = index.match(keys)
        keys = keys[: max(each.anywhere for each in matches.values())]
        masks = [[index.table.masks.get(next_key(key, each), 0) for key in keys] for each in self._witnesses]
        with_entries = _union(mask for group in masks for mask in group)

        @cache  # Most replicas have no entry of this prompt, or only the store's.
        def last(boundary: int, sets: int) -> int:
            """The last boundary, up to this one, whose checkpoint these sets have between them."""
            while (missing := self._missing(masks, boundary, sets)) is not None:
                boundary = missing
            return boundary

        def bits(*sets: KeySet | None) -> int:
            return with_entries & _union(each.bit for each in sets if each)

        for replica_id, match in matches.items():
            if match.anywhere:
                feed = index.feeds[replica_id]
                end = last(match.anywhere, bits(feed.booked, feed.pooled, feed.readable))
                on_device = self._missing(masks, end, bits(feed.booked, feed.device)) is None
                pooled = self._missing(masks, end, bits(feed.booked, feed.pooled)) is None
                matches[replica_id] = PrefixMatch(
                    min(match.device, end - (not on_device)), min(match.pooled, end - (not pooled)), end
                )
        return matches

    def _missing(self, masks: list[list[int]], boundary: int, sets: int) -> int | None:
        """The index of an entry of this checkpoint that none of the sets has. The boundaries in between need it too."""
        for group, reach in zip(masks, self._reaches, strict=True):
            for index in range(max(0, boundary - reach), boundary):
                if not group[index] & sets:
                    return index
        return None


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
