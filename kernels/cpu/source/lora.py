"""LoRA for rows of many adapters in one call. A task is one tile of a group's rows, times one part of the layer.

A pair is packed as the panels of A and then those of B, so a task reads its weights once, front to back. The products
run on copies of the rows, which lets a tile's rows lie anywhere, and a row's result does not depend on the others.
"""

from typing import Any

from spillover.kernels.cpu.sizes import LORA_ENTRY_SIZE, LORA_TASK_ROWS, TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, Ints, Longs, ceil_div, jit, kernel
from spillover.kernels.cpu.source.matmul import PREFETCH_ROWS
from spillover.kernels.cpu.source.simd import load, prefetch, scratch, splat, store
from spillover.kernels.cpu.source.team import Team, reject, tasks
from spillover.kernels.cpu.source.tile import product

DEPTH_BLOCK = 192  # A task's copy of this much of its rows stays in the L1 cache.
AHEAD = PREFETCH_ROWS * WIDTH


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


@kernel
def matmul_beside_lora(
    team: Team,
    out: Floats,
    x: Floats,
    panels: Bfloats,
    bias: Floats,
    tokens: int,
    depth: int,
    num_panels: int,
    spans: int,
    deltas: Floats,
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
    """`matmul_bfloat16` for a few tokens, which also writes LoRA's products to `deltas`, for `add_deltas`.

    A decode's LoRA is bound by reading its pairs, while only a panel's first TILE_ROWS rows wait for the layer's
    weights. So a task first takes some panels, whose later rows prefetch its pair into the cache of the same core.
    """
    slots = values, num_slots, capacity, index, slot_stride, num_members, num_parts, max_rank
    stride, out_width = ceil_div(max_rank, WIDTH) * WIDTH, num_panels * WIDTH
    low, block = scratch(LORA_TASK_ROWS * stride), scratch(LORA_TASK_ROWS * DEPTH_BLOCK)
    num_tasks, num_first = max(num_tiles * num_parts, spans), min(tokens, TILE_ROWS)
    for task in tasks(team, num_tasks):
        has_tile = task < num_tiles * num_parts
        pair, rank, column, width = _find(team, task, tiles, slots, depth, out_width) if has_tile else (values, 0, 0, 0)
        first, end = num_panels * task // num_tasks, num_panels * (task + 1) // num_tasks
        share = ceil_div(packed_size(rank, depth, width), max(1, end - first))  # for each panel
        step = min(WIDTH, ceil_div(share, max(1, (tokens - 1) // TILE_ROWS) * depth))
        for panel in range(first, end):
            start, b = (bias + panel * WIDTH, 0), (panels + panel * WIDTH * depth, WIDTH)
            product(
                (out + panel * WIDTH, out_width), start, (x, depth, 1), b, num_first, depth, (b[0] + AHEAD, 0, WIDTH)
            )
            later, ahead = out + (num_first * out_width + panel * WIDTH), pair + (panel - first) * share
            inputs, paces = (x + num_first * depth, depth, 1), (step * depth // TILE_ROWS, step)
            product((later, out_width), start, inputs, b, tokens - num_first, depth, (ahead, *paces))
        if rank:
            rows, num_rows = _rows(order, tiles, task // num_parts)
            for row in range(num_rows):
                for i in range(rows[row] * out_width + column, rows[row] * out_width + column + width):
                    deltas[i] = 0
            _shrink(low, stride, block, x, rows, num_rows, 1, pair, rank, depth)
            _expand(deltas + column, out_width, block, low, stride, rows, num_rows, pair, rank, depth, width)


@kernel
def add_deltas(
    team: Team,
    out: Floats,
    out_width: int,
    depth: int,
    deltas: Floats,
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
    for task in tasks(team, num_tiles * num_parts):
        _, rank, column, width = _find(team, task, tiles, slots, depth, out_width)
        rows, num_rows = _rows(order, tiles, task // num_parts)
        for row in range(num_rows if rank else 0):
            target, source = out + (rows[row] * out_width + column), deltas + (rows[row] * out_width + column)
            for i in range(width):
                target[i] += source[i]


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
    for i in range(0, num_rows * stride, WIDTH):
        store(low + i, splat(0.0))
    for done in range(0, depth, DEPTH_BLOCK):
        size = min(DEPTH_BLOCK, depth - done)
        for row in range(num_rows):
            source, target = x + (rows[row] // rows_per_input * depth + done), block + row * DEPTH_BLOCK
            for i in range(size):
                target[i] = source[i]
        for first in range(0, rank, WIDTH):
            sums, panel = (low + first, stride), a + (first * depth + done * WIDTH)
            product(sums, sums, (block, DEPTH_BLOCK, 1), (panel, WIDTH), num_rows, size, (panel + AHEAD, 0, WIDTH))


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
    zeros, sums, b = block, block + WIDTH, pair + ceil_div(rank, WIDTH) * WIDTH * depth
    store(zeros, splat(0.0))
    done = _expand_one(out + rows[0] * out_width, low, b, rank, width) if num_rows == 1 else 0
    for first in range(done, width, WIDTH):
        panel = b + first * rank
        product((sums, WIDTH), (zeros, 0), (low, stride, 1), (panel, WIDTH), num_rows, rank, (panel + AHEAD, 0, WIDTH))
        for row in range(num_rows):
            target, source = out + (rows[row] * out_width + first), sums + row * WIDTH
            if first + WIDTH <= width:
                store(target, load(target) + load(source))
            else:
                for i in range(width - first):
                    target[i] += source[i]


@jit
def _expand_one(out: Floats, low: Floats, b: Floats, rank: int, width: int) -> int:
    """Expands one row by four panels at a time, since one panel's additions each wait for the last.

    It adds in the order that `product` does. Returns the number of columns that it has done.
    """
    done, size = width // (4 * WIDTH) * 4 * WIDTH, rank * WIDTH
    for column in range(0, done, 4 * WIDTH):
        panels = b + column * rank
        first = second = third = fourth = splat(0.0)
        for i in range(rank):
            for line in range(4):
                prefetch(panels + (4 * (size + i * WIDTH) + line * WIDTH))
            first = first + load(panels + i * WIDTH) * low[i]
            second = second + load(panels + (size + i * WIDTH)) * low[i]
            third = third + load(panels + (2 * size + i * WIDTH)) * low[i]
            fourth = fourth + load(panels + (3 * size + i * WIDTH)) * low[i]
        for place, sums in enumerate((first, second, third, fourth)):
            store(out + (column + place * WIDTH), load(out + (column + place * WIDTH)) + sums)
    return done
