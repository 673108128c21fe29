"""LoRA for rows of many adapters in one call. A task is one tile of a group's rows, times one part of the layer.

A pair is packed as the panels of A and then those of B, so a task reads its weights once, front to back. The products
run on copies of the rows, which lets a tile's rows lie anywhere, and a row's result does not depend on the others.
"""

from typing import Any

from spillover.kernels.cpu.sizes import LORA_ENTRY_SIZE, LORA_TASK_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import fill, load, scratch, splat, store
from spillover.kernels.cpu.source.team import Team, reject, tasks
from spillover.kernels.cpu.source.tile import NUM_STREAMS, WIDE_VECTORS, product, spaced

DEPTH_BLOCK = 192  # A task's copy of this much of its rows stays in the L1 cache.
EXPAND_COLUMNS = WIDE_VECTORS * WIDTH  # at most DEPTH_BLOCK, whose space they reuse


@jit
def packed_size(rank: int, depth: int, width: int) -> int:
    return (ceil_div(rank, WIDTH) * depth + ceil_div(width, WIDTH) * rank) * WIDTH


@kernel
def group_rows(
    team: Team, order: Ints, tiles: Ints, starts: Ints, groups: Ints, num_rows: int, num_groups: int, num_tiles: int
) -> None:
    """A counting sort, on one thread. `starts` is scratch space for a number for each group."""
    for group in range(num_groups):
        starts[group] = 0
    for row in range(num_rows):
        if groups[row] >= num_groups:
            reject(team)
            return
        if groups[row] >= 0:
            starts[groups[row]] += 1
    end = entry = 0
    for group in range(num_groups):
        start, end = end, end + starts[group]
        starts[group] = start
        for first in range(start, end, LORA_TASK_ROWS):
            tiles[entry], tiles[entry + 1], tiles[entry + 2] = group, first, min(first + LORA_TASK_ROWS, end)
            entry += 3
    for unused in range(entry, 3 * num_tiles):
        tiles[unused] = 0
    for row in range(num_rows):
        if groups[row] >= 0:
            order[starts[groups[row]]] = row
            starts[groups[row]] += 1


@jit
def _find(team: Team, task: int, tiles: Ints, slots: Any, depth: int, out_width: int) -> tuple[Floats, int, int, int]:
    """A task's pair, its rank, and its part's first column and width. The rank is 0 if there is nothing to do."""
    values, num_slots, capacity, index, slot_stride, num_members, num_parts, max_rank = slots
    tile = tiles + task // num_parts * 3
    slot, member = tile[0] // num_members, tile[0] % num_members
    if tile[1] == tile[2]:
        return values, 0, 0, 0
    if slot < num_slots:
        entry = index + (slot * slot_stride + (member * num_parts + task % num_parts) * LORA_ENTRY_SIZE)
        offset, rank, column, width = entry[0], entry[1], entry[2], entry[3]
        is_inside = offset + packed_size(rank, depth, width) <= capacity and column + width <= out_width
        if is_inside and min(offset, rank, column, width) >= 0 and rank <= max_rank:
            return values + (slot * capacity + offset), rank, column, width
    reject(team)
    return values, 0, 0, 0


@kernel
def add_lora(
    team: Team,
    out: Floats,
    out_width: int,
    x: Floats,
    ids: Ints,  # the same address as `x`, and read in its place if `is_lookup`
    is_lookup: int,
    depth: int,
    rows_per_input: int,
    order: Ints,
    tiles: Ints,
    num_tiles: int,
    values: Floats,
    num_slots: int,
    capacity: int,
    index: Longs,
    slot_stride: int,
    num_members: int,
    num_parts: int,
    max_rank: int,
) -> None:
    slots = values, num_slots, capacity, index, slot_stride, num_members, num_parts, max_rank
    stride = ceil_div(max_rank, WIDTH) * WIDTH
    low, block = scratch(LORA_TASK_ROWS * stride), scratch(LORA_TASK_ROWS * DEPTH_BLOCK)
    for task in tasks(team, num_tiles * num_parts):
        pair, rank, column, width = _find(team, task, tiles, slots, depth, out_width)
        if rank:
            rows, num_rows = _rows(order, tiles, task // num_parts)
            if is_lookup:
                _look_up(low, stride, ids, rows, num_rows, pair, rank, depth)
            else:
                _shrink(low, stride, block, x, rows, num_rows, rows_per_input, pair, rank, depth)
            _expand(out + column, out_width, block, low, stride, rows, num_rows, pair, rank, depth, width)


@jit
def _rows(order: Ints, tiles: Ints, tile: int) -> tuple[Ints, int]:
    return order + tiles[3 * tile + 1], tiles[3 * tile + 2] - tiles[3 * tile + 1]


@jit
def _look_up(low: Floats, stride: int, ids: Ints, rows: Ints, num_rows: int, a: Floats, rank: int, depth: int) -> None:
    for row in range(num_rows):
        token = ids[rows[row]]
        for first in range(0, rank, WIDTH):
            found = load(a + (first * depth + token * WIDTH)) if 0 <= token < depth else splat(0.0)
            store(low + (row * stride + first), found)


@jit
def _shrink(
    low: Floats,
    stride: int,
    block: Floats,
    x: Floats,
    rows: Ints,
    num_rows: int,
    rows_per_input: int,
    a: Floats,
    rank: int,
    depth: int,
) -> None:
    """low [rows, rank] = x[rows] @ A^T"""
    fill(low, num_rows * stride, 0.0)
    for done in range(0, depth, DEPTH_BLOCK):
        size = min(DEPTH_BLOCK, depth - done)
        for row in range(num_rows):
            source, target = x + (rows[row] // rows_per_input * depth + done), block + row * DEPTH_BLOCK
            for i in range(size):
                target[i] = source[i]
        for first in range(0, rank, WIDTH):
            sums, panel = (low + first, stride), a + (first * depth + done * WIDTH)
            ahead = spaced(panel + size * WIDTH, size * WIDTH // NUM_STREAMS, WIDTH // NUM_STREAMS)
            product(sums, sums, (block, DEPTH_BLOCK), (panel, WIDTH, 0), ahead, num_rows, 1, size)


@jit
def _expand(
    out: Floats,
    out_width: int,
    block: Floats,
    low: Floats,
    stride: int,
    rows: Ints,
    num_rows: int,
    pair: Floats,
    rank: int,
    depth: int,
    width: int,
) -> None:
    """out[rows, :width] += low @ B^T"""
    b, num_panels = pair + ceil_div(rank, WIDTH) * WIDTH * depth, ceil_div(width, WIDTH)
    zeros, sums, size = scratch(EXPAND_COLUMNS), (block, EXPAND_COLUMNS), rank * WIDTH
    fill(zeros, EXPAND_COLUMNS, 0.0)
    for first in range(0, num_panels, WIDE_VECTORS):
        panels, count = b + first * size, min(WIDE_VECTORS, num_panels - first)
        ahead = spaced(panels + WIDE_VECTORS * size, size, WIDTH)
        product(sums, (zeros, 0), (low, stride), (panels, WIDTH, size), ahead, num_rows, count, rank)
        num_columns = min(EXPAND_COLUMNS, width - first * WIDTH)
        for row in range(num_rows):
            target, source = out + (rows[row] * out_width + first * WIDTH), block + row * EXPAND_COLUMNS
            for i in range(0, num_columns - WIDTH + 1, WIDTH):
                store(target + i, load(target + i) + load(source + i))
            for i in range(num_columns // WIDTH * WIDTH, num_columns):
                target[i] += source[i]
