"""Follows a plan's `Entry`s: where each row's windows and state lie in the device pool.

A new entry holds another request's bytes, and may go to a store that tenants share. So whatever no layer will write is
zeroed before the step runs.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spillover.hicache.groups import Entry
from spillover.hicache.memory.kv_memory import as_words
from spillover.kernels.upload import upload
from spillover.workers.models.placement import CacheMap
from spillover.workers.plans import Chunk


class RowEntries:
    def __init__(self, cache_map: CacheMap, pool: Tensor, tables: np.ndarray) -> None:
        """`tables` is the host's [table, row, page]. Its last row, and the pool's last page, are a graph's scratch."""
        self._page_size, self._num_pages = cache_map.kv_shape.page_size, pool.shape[1]
        _, self._num_cuts, num_lanes = cache_map.window_heads
        self._slots_of_pages = as_words(pool).view(len(pool) * self._num_pages, pool.shape[2:4].numel(), num_lanes, -1)
        self._slot_starts = np.arange(len(pool))[:, None] * self._num_pages
        self._tables = tables
        self._scratch_row = tables.shape[1] - 1
        self._first_tables = [cache_map.first_table(group) for group in range(len(cache_map.windows))]
        self._unused_slots = [
            [cache_map.unused_slots(group, lane) for lane in range(num_lanes)]
            for group in range(len(cache_map.windows))
        ]
        # The pages of the state that each row last wrote.
        self._states = np.zeros((tables.shape[1], cache_map.states.num_parts if cache_map.states else 0), np.int32)
        self._states[self._scratch_row] = self._num_pages - 1

    def update_windows(self, chunks: Sequence[Chunk]) -> tuple[list[int], list[int]]:
        """Returns the flat indexes in the page tables that change, and their pages. Zeroes new entries' padding."""
        _, num_rows, row_pages = self._tables.shape
        table_size, num_cuts = num_rows * row_pages, self._num_cuts
        indexes: list[int] = []
        pages: list[int] = []
        unused: defaultdict[int, list[int]] = defaultdict(list)  # by lane
        for chunk in chunks:
            for entry in chunk.entries:
                if not self._is_state(entry):
                    row_start = self._first_tables[entry.group] * table_size + chunk.row * row_pages
                    first = row_start + entry.index * num_cuts
                    starts = range(first, first + len(entry.pages) // num_cuts * table_size, table_size)
                    indexes += (start + cut for start in starts for cut in range(num_cuts))
                    pages += entry.pages
                    if not self._is_checkpoint(entry, chunk):
                        for lane, places in enumerate(self._unused_slots[entry.group]):
                            unused[lane] += [slot * self._num_pages + entry.pages[part] for part, slot in places]
        for lane, slots in unused.items():
            self._zero(slots, lane)
        return indexes, pages

    def window_slots(self, chunks: Sequence[Chunk], num_tokens: int) -> np.ndarray:
        """`AttentionBatch.slots` for each window table. Tokens past the chunks' go to the scratch page."""
        rows, starts, lengths = np.array([(chunk.row, chunk.start, len(chunk.tokens)) for chunk in chunks]).T
        positions = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
        page_size = self._page_size // self._num_cuts
        indexes, offsets = np.divmod(positions, page_size)
        slots = np.full((len(self._tables) - 1, num_tokens), (self._num_pages - 1) * page_size, np.int32)
        slots[:, : len(positions)] = self._tables[1:, rows.repeat(lengths), indexes] * page_size + offsets
        return slots

    def advance_states(self, chunks: Sequence[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [chunk, part] pages that are read, and those that are written. Zeroes the new states."""
        rows = [chunk.row for chunk in chunks]
        sources, targets = self._states[rows], self._states[rows]
        new: list[int] = []
        for index, chunk in enumerate(chunks):
            for entry in chunk.entries:
                if self._is_state(entry):
                    (sources if self._is_checkpoint(entry, chunk) else targets)[index] = entry.pages
            if chunk.start == 0 and chunk.row != self._scratch_row:
                sources[index] = targets[index]
                new.append(index)
            elif chunk.entries and (sources[index] != targets[index]).any():
                new.append(index)
        self._states[rows] = targets
        if new:
            self._zero((self._slot_starts + np.unique(targets[new])).ravel())
        return sources, targets

    def _is_state(self, entry: Entry) -> bool:
        return entry.group == len(self._first_tables)

    def _is_checkpoint(self, entry: Entry, chunk: Chunk) -> bool:
        return (entry.index + 1) * self._page_size <= chunk.start

    def _zero(self, indexes: list[int] | np.ndarray, lane: int | slice = slice(None)) -> None:
        """Each index is `slot * pages + page`."""
        if len(indexes):
            lanes = self._slots_of_pages[:, :, lane]
            lanes.index_fill_(0, upload(indexes, lanes.device, torch.int64), 0)
