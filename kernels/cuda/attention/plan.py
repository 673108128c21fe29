"""Cuts a step's attention into items that fill the card. It runs on the host, once a step for each kind of layer.

A *run* is adjacent tokens of one request: a decode, a prefill's chunk, or a whole draft. A *tile* is as many of a run's
tokens as one program holds, so they read their keys once between them. An *item* is a tile and one *split* of its keys.
A tile with one split writes the output. One with several writes a *part* for each token and split, to be merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spillover.kernels.cuda.attention.tilings import Tiling
from spillover.kernels.types import HostBatch

ITEM_SIZE, MERGE_SIZE = 8, 4
WAVES = (1, 2, 4, 8)  # how many times over the splits may fill the card

# The fixed splits begin here. They lengthen with the position, so a context of 128k has 24 and its parts stay few.
FIXED_STARTS = np.array([0, 1024, 2048, 3072, *(n << power for power in range(10, 29) for n in range(4, 8))])


class Runs(NamedTuple):
    tokens: np.ndarray  # the index of each run's first token in the step
    lengths: np.ndarray
    positions: np.ndarray  # of that token in its sequence
    rows: np.ndarray  # of the page table

    def pick(self, which: np.ndarray | slice) -> "Runs":
        return Runs(*(column[which] for column in self))


class _Tiles(NamedTuple):
    """A column for each field, and an entry for each tile. The first four are its `Runs`."""

    tokens: np.ndarray
    lengths: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    key_starts: np.ndarray
    key_ends: np.ndarray
    first_splits: np.ndarray
    num_splits: np.ndarray


class Work(NamedTuple):
    """The tables of one launch of `attend_tiles`, and of the `merge_parts` that follows it."""

    items: np.ndarray  # [items, ITEM_SIZE]: a tile's `Runs`, the start and end of its keys, its first part, its splits
    merges: np.ndarray  # [tokens, MERGE_SIZE]: a token, its first part, its first split and how many it has


def find_runs(host: HostBatch) -> Runs:
    """Joins each draft's sequences into one run. The result shares no memory with `host`."""
    starts, rows = host.query_starts.astype(np.int64), host.rows
    positions = host.seq_lens - (starts[1:] - starts[:-1])
    is_edge = np.ones(len(starts), bool)
    is_edge[1:-1] = (rows[1:] != rows[:-1]) | (positions[1:] != host.seq_lens[:-1])
    edges, is_first = starts[is_edge], is_edge[:-1]
    return Runs(edges[:-1], edges[1:] - edges[:-1], positions[is_first], rows[is_first])


@dataclass(frozen=True, slots=True)
class Planner:
    """Plans for one tiling of one kind of layer.

    With `is_batch_invariant` a token's splits depend on its position alone, and not on what else is in the step.
    """

    tiling: Tiling
    num_sms: int
    num_kv_heads: int
    group: int  # query heads for each KV head
    window: int
    is_batch_invariant: bool

    @property
    def tile_heads(self) -> int:
        return min(self.group, self.tiling.rows)

    @property
    def tile_tokens(self) -> int:
        return self.tiling.rows // self.tile_heads

    @property
    def programs_per_item(self) -> int:
        return self.num_kv_heads * -(-self.group // self.tile_heads)

    @property
    def wave(self) -> int:
        """How many programs the card runs at once."""
        return self.num_sms * self.tiling.per_sm

    def most_items(self, num_tokens: int, max_seq_len: int) -> int:
        if self.is_batch_invariant:
            return num_tokens * int(FIXED_STARTS.searchsorted(max_seq_len))
        return num_tokens + WAVES[-1] * self.wave // self.programs_per_item

    def plan(self, runs: Runs, max_parts: int) -> Iterator[Work]:
        """Only fixed splits can need more than `max_parts` parts. They then take several launches."""
        tiles = self._cut(runs)
        keys, ends = self.tiling.keys, tiles.positions + tiles.lengths
        starts = np.maximum(tiles.positions + 1 - self.window, 0) // keys * keys if self.window else 0 * ends
        if self.is_batch_invariant:
            firsts = FIXED_STARTS.searchsorted(starts, "right") - 1
            counts = np.maximum(FIXED_STARTS.searchsorted(ends) - firsts, 1)
        else:
            firsts, counts = 0 * ends, self._count_splits(-((starts - ends) // keys))
        table = np.array([*tiles, starts, ends, firsts, counts])
        num_parts = tiles.lengths * counts * (counts > 1)
        while len(num_parts):
            num_fitting = num_parts.cumsum().searchsorted(max_parts, "right")
            assert num_fitting > 0
            yield self._work(_Tiles(*table[:, :num_fitting]), num_parts[:num_fitting])
            table, num_parts = table[:, num_fitting:], num_parts[num_fitting:]

    def _cut(self, runs: Runs) -> Runs:
        size = self.tile_tokens
        run, index = spread(-(-runs.lengths // size))
        (tokens, lengths, positions, rows), offsets = runs.pick(run), index * size
        return Runs(tokens + offsets, np.minimum(lengths - offsets, size), positions + offsets, rows)

    def _count_splits(self, blocks: np.ndarray) -> np.ndarray:
        """Splits each tile's blocks of keys in proportion to their number, so that the launch ends soonest."""
        # Starting a program and passing on its parts costs about as much as these blocks, so no split is shorter.
        overhead = 2 * max(1, self.tiling.rows // self.tiling.keys)
        total, longest = int(blocks.sum()) * self.programs_per_item, int(blocks.max())

        def duration(counts: np.ndarray) -> int:
            """The longest programs start first, and each wave is taken to last as long as its longest."""
            programs = np.sort(-(-blocks // counts).repeat(counts))[::-1].repeat(self.programs_per_item)
            return int((programs[:: self.wave] + overhead).sum() + overhead * (counts.max() > 1))

        shares = dict.fromkeys(max(overhead, total / (waves * self.wave)) for waves in WAVES)
        choices = [np.maximum(blocks / share + 1e-9, 1).astype(np.int64) for share in shares if 2 * share <= longest]
        return min([np.ones_like(blocks), *choices], key=duration) if choices else np.ones_like(blocks)

    def _work(self, tiles: _Tiles, num_parts: np.ndarray) -> Work:
        """A token's parts are adjacent, in the order of its splits."""
        first_parts = num_parts.cumsum() - num_parts
        return Work(self._items(tiles, first_parts), _merges(tiles, first_parts))

    def _items(self, tiles: _Tiles, first_parts: np.ndarray) -> np.ndarray:
        tile, split = spread(tiles.num_splits)
        of_item, keys = _Tiles(*(column[tile] for column in tiles)), self.tiling.keys
        bounds = np.array([split, split + 1])
        if self.is_batch_invariant:
            edges = FIXED_STARTS[of_item.first_splits + bounds]
        else:
            num_blocks = -((of_item.key_starts - of_item.key_ends) // keys)
            edges = of_item.key_starts + num_blocks * bounds // of_item.num_splits * keys
        starts, ends = np.maximum(edges[0], of_item.key_starts), np.minimum(edges[1], of_item.key_ends)
        run = of_item.tokens, of_item.lengths, of_item.positions, of_item.rows
        items = np.array([*run, starts, ends, first_parts[tile] + split, of_item.num_splits])
        # The longest start first. Those that read the same keys start together, so that all but one find them in L2.
        return items.T[np.lexsort((starts, of_item.rows, (starts - ends) // keys))]


def _merges(tiles: _Tiles, first_parts: np.ndarray) -> np.ndarray:
    tile, token = spread(tiles.lengths * (tiles.num_splits > 1))
    counts = tiles.num_splits[tile]
    tokens, parts = tiles.tokens[tile] + token, first_parts[tile] + token * counts
    return np.array([tokens, parts, tiles.first_splits[tile], counts]).T


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeats each index `counts` times, and numbers the repeats: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
