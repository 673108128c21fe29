"""Sorts a model's layers into the groups of its `CacheLayout`, and says where in a page each one's cache lies.

A page has a *slot* for each full layer. A window group's layers fill those slots in as many pages as they need: its
*parts*. Each part has a page table of its own, so a window layer runs the same kernels as a full one. Slots rise with
layers in every group, so that a step can begin while a load is still filling the later slots.

In Gemma 4, window layers have other heads than full ones. Each full head's bytes then hold its share of the window
heads, so that a stored object is the same at any TP size. A window layer may need more or less than a slot:

    more  its page of tokens is *cut* into shorter pages, which lie in adjacent parts that share a table
    less  several layers share the slot, interleaved head by head, and each is one of its *lanes*

Stored objects have this arrangement: a change here needs a new format version.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.hicache.groups import CacheLayout, Full, State, Window
from spillover.hicache.memory.kv_memory import KVShape
from spillover.hicache.memory.states import StateLayout
from spillover.workers.models.spec import Architecture


class Placement(NamedTuple):
    slot: int  # A state lies in all slots. It names the last, so that its layer waits for a whole load.
    group: int | None = None  # its index in `CacheLayout.bounded`; None is the full group
    part: int = 0  # the first, if its pages are cut
    table: int = 0  # The full group's page table is the first, and those of the windows' parts follow in order.
    lane: int = 0


class WindowHeads(NamedTuple):
    """How a window layer's heads fill a slot."""

    dim: int
    num_cuts: int = 1
    num_lanes: int = 1

    def view(self, slot: Tensor) -> Tensor:
        """[page, K/V, head, lane, token, dim] from a slot's [page, K/V, head, token, dim]."""
        return slot.view(*slot.shape[:2], -1, self.num_lanes, slot.shape[3] // self.num_cuts, self.dim)


@dataclass(frozen=True)
class CacheMap:
    layout: CacheLayout
    kv_shape: KVShape
    placements: Mapping[int, Placement]  # by layer, for those that keep KV or a state
    window_heads: WindowHeads
    states: StateLayout | None = None

    @property
    def windows(self) -> list[Window]:
        """They are the first of the bounded groups, so a window has the same index in both lists."""
        return [group for group in self.layout.bounded if isinstance(group, Window)]

    @property
    def num_tables(self) -> int:
        return self.first_table(len(self.windows))

    def first_table(self, group: int) -> int:
        return 1 + self.num_parts_before(group) // self.window_heads.num_cuts

    def num_parts_before(self, group: int) -> int:
        return sum(each.num_parts for each in self.layout.bounded[:group])

    def kv_views(self, pool: Tensor) -> dict[int, Tensor]:
        """Each attention layer's [page, K/V, head, token, dim] of the device pool."""
        recurrent = self.states.layers if self.states else ()
        return {
            layer: self.window_heads.view(pool[place.slot])[:, :, :, place.lane] if place.table else pool[place.slot]
            for layer, place in self.placements.items()
            if layer not in recurrent
        }

    def unused_slots(self, group: int, lane: int) -> list[tuple[int, int]]:
        """The part and slot of each place in a window's entry whose lane no layer writes."""
        places = [place for place in self.placements.values() if (place.group, place.lane) == (group, lane)]
        used = {(place.part + cut, place.slot) for place in places for cut in range(self.window_heads.num_cuts)}
        parts, slots = range(self.windows[group].num_parts), range(self.kv_shape.num_layers)
        return [(part, slot) for part in parts for slot in slots if (part, slot) not in used]


def map_cache(architecture: Architecture, context_length: int, page_size: int, kv_dtype: torch.dtype) -> CacheMap:
    """`context_length` is the model's own, so that replicas which serve shorter contexts share their pages."""
    by_window = _layers_by_window(architecture, context_length)
    full = by_window.pop(0)
    shape = KVShape(len(full), 1 if architecture.latent else 2, page_size, architecture.head_dim, kv_dtype)
    placements = {layer: Placement(slot) for slot, layer in enumerate(full)}
    heads = _window_heads(architecture, page_size)
    bounded: list[Window | State] = []
    for size, layers in sorted(by_window.items()):
        num_tables = -(-len(layers) // (len(full) * heads.num_lanes))
        first_table = 1 + sum(each.num_parts for each in bounded) // heads.num_cuts
        for index, layer in enumerate(layers):
            slot, table = divmod(index // heads.num_lanes, num_tables)
            part, lane = table * heads.num_cuts, index % heads.num_lanes
            placements[layer] = Placement(slot, len(bounded), part, first_table + table, lane)
        bounded.append(Window(layers, size, num_tables * heads.num_cuts))
    for layer, source in enumerate(architecture.kv_sources, architecture.num_layers - len(architecture.kv_sources)):
        placements[layer] = placements[source]
    if states := _state_layout(architecture, shape):
        placements |= dict.fromkeys(states.layers, Placement(len(full) - 1, len(bounded)))
        bounded.append(State(states.layers, states.num_parts))
    return CacheMap(CacheLayout(Full(full), tuple(bounded)), shape, dict(sorted(placements.items())), heads, states)


def _layers_by_window(architecture: Architecture, context_length: int) -> dict[int, tuple[int, ...]]:
    """The attention layers, by the size of the window behind which their pages are freed. The full ones are under 0."""
    without_kv = {*architecture.mlp_only_layers, *(architecture.recurrent.layers if architecture.recurrent else ())}
    layers = tuple(
        layer for layer in range(architecture.num_layers - len(architecture.kv_sources)) if layer not in without_kv
    )
    if not layers:
        raise ConfigError("a model with no attention layer is not supported, because its KV gives a page its size")
    windows = architecture.windows if architecture.frees_windows else ()
    sizes = {layer: windows[layer] if windows and windows[layer] < context_length else 0 for layer in layers}
    if architecture.window_head_dim:  # With other heads they cannot join the full group, whatever their window.
        sizes = {layer: architecture.windows[layer] for layer in layers}
    if all(sizes.values()):  # The tree's pages are the full group's, so there must be one.
        return {0: layers}
    return {size: tuple(layer for layer in layers if sizes[layer] == size) for size in set(sizes.values())}


def _window_heads(architecture: Architecture, page_size: int) -> WindowHeads:
    if not (dim := architecture.window_head_dim):
        return WindowHeads(architecture.head_dim)
    width = architecture.window_kv_heads // architecture.num_kv_heads * dim  # for each full head
    common = math.gcd(width, architecture.head_dim)
    heads = WindowHeads(dim, num_cuts=width // common, num_lanes=architecture.head_dim // common)
    if page_size % heads.num_cuts:
        raise ConfigError(f"--page-size must be a multiple of {heads.num_cuts} to fit this model's window layers")
    return heads


def _state_layout(architecture: Architecture, shape: KVShape) -> StateLayout | None:
    if (config := architecture.recurrent) is None or not config.layers:
        return None
    if config.num_groups % architecture.num_kv_heads:
        raise ConfigError(
            f"the model's {config.num_groups} groups of recurrent heads cannot be divided among its "
            f"{architecture.num_kv_heads} KV heads, under which their state is stored"
        )
    return StateLayout(
        shape,
        config.layers,
        groups_per_head=config.num_groups // architecture.num_kv_heads,
        key_dim=config.key_dim,
        num_values=config.num_heads // config.num_groups * config.value_dim,
        conv_width=config.conv_taps - 1,
    )
