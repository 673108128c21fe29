"""The byte layout of a recurrent state in the pages that hold it, its *parts*.

A recurrent layer's heads come in *head groups*, which are divided evenly among the KV heads. Within a KV head, each
head group has whole parts to itself. So a stored object is the same at any TP size, and ranks that share a KV head
never write the same part.

    part       [slot, K/V] cells, each of which is one [token, dim] of KV, taken as float32
    head group its heads' rows, layer by layer; then, from a new cell, its convolution's rows, layer by layer

A cell is all of a page that is contiguous in both pools, so no row straddles two. Stored objects have this layout: a
change here needs a new format version.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.hicache.memory.kv_memory import KVShape
from spillover.hicache.memory.layout import HeadShare
from spillover.kernels.recurrent import StateArray

_FLOAT_BYTES = 4
_CELL_ALIGNMENT = 16  # in bytes, so that kernels may load rows as vectors


class StateArrays(NamedTuple):
    """One layer's state on one rank."""

    conv: StateArray  # a row for each channel: the rank's queries, then its keys, then its values
    heads: StateArray  # [heads * value dim, key dim]


@dataclass(frozen=True)
class StateLayout:
    shape: KVShape
    layers: tuple[int, ...]
    groups_per_head: int  # head groups for each KV head
    key_dim: int
    num_values: int  # of one head group: its heads times their value dim
    conv_width: int

    def __post_init__(self) -> None:
        if self._cell_bytes % _CELL_ALIGNMENT or self._cell_floats < max(self.key_dim, self.conv_width):
            raise ConfigError(
                f"--page-size {self.shape.page_size} is too small for this model's recurrent state: a page has "
                f"{self._cell_bytes} bytes for each layer's keys, and needs a multiple of {_CELL_ALIGNMENT} that is at "
                f"least {max(self.key_dim, self.conv_width) * _FLOAT_BYTES}"
            )

    @property
    def num_parts(self) -> int:
        return self.groups_per_head * self._parts_per_group

    def holds(self, share: HeadShare, part: int) -> bool:
        """Whether this holder of a KV head computes the part. In its pool, any other part is stale."""
        return part // self._parts_per_group in share.part_of(self.groups_per_head)

    def arrays(self, pool: Tensor, heads: list[HeadShare]) -> dict[int, StateArrays]:
        """Where each recurrent layer's rows lie in a rank's device pool."""
        ours = [(head, group) for head, share in enumerate(heads) for group in share.part_of(self.groups_per_head)]
        local_heads, groups = np.array(ours).T[:, :, None]  # each [head groups, 1]
        floats, (_, num_pages, num_planes, *_) = pool.view(-1).view(torch.float32), pool.shape
        page_stride = num_planes * len(heads) * self._cell_floats

        def array(first_cell: int, width: int, *spans: np.ndarray) -> StateArray:
            """Each span's rows for all head groups in turn, and then the next span's."""
            parts, offsets = [], []
            for rows in spans:
                cells, in_cell = np.divmod(rows, self._cell_floats // width)
                in_group, in_part = np.divmod(first_cell + cells, self._cells_per_part)
                slots, planes = np.divmod(in_part, num_planes)
                in_page = (planes * len(heads) + local_heads) * self._cell_floats + in_cell * width
                parts.append(groups * self._parts_per_group + in_group)
                offsets.append(slots * num_pages * page_stride + in_page)
            flat = [torch.from_numpy(np.concatenate(each, axis=None)).to(pool.device) for each in (parts, offsets)]
            return StateArray(floats, flat[0].int(), flat[1], width, page_stride)

        arrays = {}
        for index, layer in enumerate(self.layers):
            values, channels = (index * size + np.arange(size) for size in (self.num_values, self._num_channels))
            conv = array(self._heads_cells, self.conv_width, *np.split(channels, [self.key_dim, 2 * self.key_dim]))
            arrays[layer] = StateArrays(conv, array(0, self.key_dim, values))
        return arrays

    @property
    def _cell_bytes(self) -> int:
        return self.shape.size_bytes // self._cells_per_part

    @property
    def _cell_floats(self) -> int:
        return self._cell_bytes // _FLOAT_BYTES

    @property
    def _cells_per_part(self) -> int:
        return self.shape.num_layers * self.shape.num_planes

    @property
    def _num_channels(self) -> int:
        return 2 * self.key_dim + self.num_values

    @property
    def _heads_cells(self) -> int:
        return self._cells_for(self.num_values, self.key_dim)

    @property
    def _parts_per_group(self) -> int:
        return -(-(self._heads_cells + self._cells_for(self._num_channels, self.conv_width)) // self._cells_per_part)

    def _cells_for(self, rows_per_layer: int, width: int) -> int:
        return -(-len(self.layers) * rows_per_layer // (self._cell_floats // width))
