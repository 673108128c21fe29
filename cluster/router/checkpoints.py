"""Ends a predicted hit at its last checkpoint, as a replica would, for a model with windows or a state. Pure.

The index knows an entry by the routing key of its *witness*, its last part, which follows from the key of its page.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from spillover.cluster.router.index import Keys, KeyTable, PageIndex, PrefixMatch
from spillover.hicache.groups import CacheLayout
from spillover.hicache.pools.parts import witness_tokens
from spillover.hicache.routing_keys import next_key


class CheckpointMatcher:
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
        groups = [_indexes_by_holders(index.table, keys, witness) for witness in self._witnesses]
        with_entries = _union(holders for group in groups for holders in group)

        @cache  # Most replicas have no entry of this prompt, or only the store's.
        def resumable(sets: int) -> int:
            """A bitmask of the boundaries whose checkpoints these sets have between them. It includes 0."""
            lacking = 0
            for group, reach in zip(groups, self._reaches, strict=True):
                missing = _union(indexes for holders, indexes in group.items() if not holders & sets)
                lacking |= _union(missing << distance for distance in range(1, reach + 1))
            return ~lacking

        for replica_id, match in matches.items():
            if match.anywhere:
                feed = index.feeds[replica_id]
                device, pooled = feed.booked.bit | feed.device.bit, feed.booked.bit | feed.pooled.bit
                anywhere = pooled | feed.readable.bit if feed.readable else pooled
                end = (resumable(anywhere & with_entries) & ((2 << match.anywhere) - 1)).bit_length() - 1
                device_end = end if resumable(device & with_entries) >> end & 1 else end - 1
                pooled_end = end if resumable(pooled & with_entries) >> end & 1 else end - 1
                matches[replica_id] = PrefixMatch(min(match.device, device_end), min(match.pooled, pooled_end), end)
        return matches


def _indexes_by_holders(table: KeyTable, keys: Keys, witness: bytes) -> dict[int, int]:
    """A bitmask of one group's entries for each combination of sets that holds some. There are few combinations."""
    indexes: dict[int, int] = defaultdict(int)
    for index, key in enumerate(keys):
        indexes[table.masks.get(next_key(key, witness), 0)] |= 1 << index
    return indexes


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
