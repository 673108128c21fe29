"""LoRA for rows of many adapters in two launches: a *shrink* by A to the adapter's rank, and an *expand* by B.

Rows are sorted into tiles as the experts' pairs are, once for all the layers that share them. A program finds its
tile's matrices and their rank in the slots' index, so grids depend on shapes alone, and a graph serves any adapters.
Programs past a tile's real rank, or of a layer that its adapter lacks, end at once.

A small batch has too few tiles to fill the SMs, so its shrink is split along the depth. The expand adds the splits up
in a fixed order, and each value has one writer, so results repeat bit for bit. For results that do not depend on
the batch either, every batch gets the large one's tiling.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.experts import sort_pairs
from spillover.kernels.types import LORA_ALIGNMENT, LORA_ENTRY_SIZE, LoraWeights, RowGroups


class LoraTiling(NamedTuple):
    rows: int
    splits: int
    depth: int
    columns: int


# Chosen from the compiler's output, not from timings: no register spills.
SMALL_BATCH, LARGE_BATCH = LoraTiling(16, 8, 128, 128), LoraTiling(64, 1, 64, 64)
MAX_SMALL_BATCH = 512  # rows
FLOAT32_DEPTH = 32  # Without tensor cores, or without aligned rows, a product needs more registers.
BLOCK_RANK = 16


def group_rows(groups: Tensor, num_groups: int, is_batch_invariant: bool) -> RowGroups:
    return RowGroups(*sort_pairs(groups, num_groups, _tiling(len(groups), is_batch_invariant).rows, skips_some=True))


def add_lora(out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights, is_batch_invariant: bool) -> None:
    if not (out.numel() and weights.depth):
        return
    tiling, (_, num_members, num_parts, _) = _tiling(len(out), is_batch_invariant), weights.index.shape
    rank_blocks = triton.cdiv(weights.max_rank, BLOCK_RANK)
    column_blocks = triton.cdiv(max(weights.widths), tiling.columns)
    low = out.new_empty(len(out), num_parts, tiling.splits, rank_blocks * BLOCK_RANK, dtype=torch.float32)
    slots = weights.values, weights.values.stride(0), weights.index, weights.index.stride(0), num_members
    shared = (rows.order, rows.tiles, *slots, rank_blocks)
    sizes = {"DEPTH": weights.depth, "PARTS": num_parts, "SPLITS": tiling.splits, "BLOCK_ROWS": tiling.rows}
    is_plain = out.element_size() == 2 and weights.depth % 8 == 0
    _shrink[(len(rows.tiles) * num_parts * rank_blocks, tiling.splits)](
        low,
        x.contiguous(),
        len(out) // len(x),
        *shared,
        **sizes,
        BLOCK_DEPTH=tiling.depth if is_plain else FLOAT32_DEPTH,
    )
    _expand[(len(rows.tiles) * num_parts * column_blocks,)](
        out,
        low,
        out.shape[1],
        column_blocks,
        *shared,
        **sizes,
        BLOCK_COLUMNS=tiling.columns,
        WIDTH_DIVISOR=math.gcd(8, *weights.widths),
    )


def _tiling(num_rows: int, is_batch_invariant: bool) -> LoraTiling:
    return LARGE_BATCH if is_batch_invariant or num_rows > MAX_SMALL_BATCH else SMALL_BATCH


_ALIGNMENT, _ENTRY_SIZE, _BLOCK_RANK = map(tl.constexpr, (LORA_ALIGNMENT, LORA_ENTRY_SIZE, BLOCK_RANK))
_VARYING = ["slot_stride", "num_members", "rank_blocks"]


@triton.jit  # type: ignore[untyped-decorator]
def _find(
    tile: tl.tensor,
    part: tl.tensor,
    tiles: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    index: tl.tensor,
    slot_stride: tl.tensor,
    num_members: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's span of `order`, its entry in the index, its rank, which is 0 in an unused tile, and its A."""
    group = tl.load(tiles + tile * 3)
    start = tl.load(tiles + tile * 3 + 1)
    end = tl.load(tiles + tile * 3 + 2)
    slot = (group // num_members).to(tl.int64)
    entry = index + slot * slot_stride + (group % num_members * PARTS + part) * _ENTRY_SIZE
    rank = tl.load(entry + 1, mask=start < end, other=0).to(tl.int32)
    return start, end, entry, rank, values + slot * capacity + tl.multiple_of(tl.load(entry), _ALIGNMENT)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["rows_per_input", *_VARYING], do_not_specialize_on_alignment=["index"]
)
def _shrink(
    low: tl.tensor,
    x: tl.tensor,
    rows_per_input: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    index: tl.tensor,
    slot_stride: tl.tensor,
    num_members: tl.tensor,
    rank_blocks: tl.tensor,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Writes a block of ranks in `low` [rows, parts, splits, ranks]. A tile's programs are adjacent, to share `x`."""
    first_rank = tl.program_id(0) % rank_blocks * _BLOCK_RANK
    tile, part = tl.program_id(0) // rank_blocks // PARTS, tl.program_id(0) // rank_blocks % PARTS
    split = tl.program_id(1)
    start, end, _, rank, a = _find(tile, part, tiles, values, capacity, index, slot_stride, num_members, PARTS)
    if first_rank >= rank:
        return

    places = start + tl.arange(0, BLOCK_ROWS)
    rows = tl.load(order + places, mask=places < end, other=0).to(tl.int64)[:, None]
    real_rows = (places < end)[:, None]
    ranks = first_rank + tl.arange(0, _BLOCK_RANK)[None, :]
    if x.dtype.element_ty.is_int():
        ids = tl.load(x + rows, mask=real_rows, other=0) + split * DEPTH  # Only the first split finds anything.
        is_found = (ids >= 0) & (ids < DEPTH) & (ranks < rank)
        product = tl.load(a + ranks * DEPTH + ids, mask=is_found, other=0.0).to(tl.float32)
    else:
        SPAN: tl.constexpr = (DEPTH + SPLITS * BLOCK_DEPTH - 1) // (SPLITS * BLOCK_DEPTH) * BLOCK_DEPTH
        depths = split * SPAN + tl.arange(0, BLOCK_DEPTH)
        left = x + rows // rows_per_input * DEPTH + depths[None, :]
        right = a + ranks * DEPTH + depths[:, None]
        product = tl.zeros([BLOCK_ROWS, _BLOCK_RANK], tl.float32)
        for done in range(0, SPAN, BLOCK_DEPTH):
            inside = depths < DEPTH - done
            inputs = tl.load(left + done, mask=real_rows & inside[None, :], other=0.0)
            matrix = tl.load(right + done, mask=(ranks < rank) & inside[:, None], other=0.0)
            product = tl.dot(inputs, matrix, product, input_precision="ieee")
    tl.store(
        low + ((rows * PARTS + part) * SPLITS + split) * rank_blocks * _BLOCK_RANK + ranks, product, mask=real_rows
    )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["column_blocks", *_VARYING], do_not_specialize_on_alignment=["index"]
)
def _expand(
    out: tl.tensor,
    low: tl.tensor,
    out_width: tl.tensor,
    column_blocks: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    index: tl.tensor,
    slot_stride: tl.tensor,
    num_members: tl.tensor,
    rank_blocks: tl.tensor,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDTH_DIVISOR: tl.constexpr,
) -> None:
    first_column = tl.program_id(0) % column_blocks * BLOCK_COLUMNS
    tile, part = tl.program_id(0) // column_blocks // PARTS, tl.program_id(0) // column_blocks % PARTS
    start, end, entry, rank, a = _find(tile, part, tiles, values, capacity, index, slot_stride, num_members, PARTS)
    # Dividing and multiplying changes neither number, and tells the compiler that it may use wide loads and stores.
    part_start = tl.load(entry + 2).to(tl.int32) // WIDTH_DIVISOR * WIDTH_DIVISOR
    width = tl.load(entry + 3).to(tl.int32) // WIDTH_DIVISOR * WIDTH_DIVISOR
    if (rank == 0) | (first_column >= width):
        return

    places = start + tl.arange(0, BLOCK_ROWS)
    rows = tl.load(order + places, mask=places < end, other=0).to(tl.int64)[:, None]
    real_rows = (places < end)[:, None]
    columns = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    split_stride = rank_blocks * _BLOCK_RANK
    b = a + rank * DEPTH + columns
    product = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first_rank in tl.range(0, rank, _BLOCK_RANK, num_stages=1):
        ranks = first_rank + tl.arange(0, _BLOCK_RANK)
        source = low + (rows * PARTS + part) * SPLITS * split_stride + ranks[None, :]
        shrunk = tl.zeros([BLOCK_ROWS, _BLOCK_RANK], tl.float32)
        for split in tl.static_range(SPLITS):
            shrunk += tl.load(source + split * split_stride, mask=real_rows, other=0.0)
        matrix = tl.load(b + ranks[:, None] * width, mask=(ranks < rank)[:, None] & (columns < width), other=0.0)
        product = tl.dot(shrunk.to(matrix.dtype), matrix, product, input_precision="ieee")
    target, is_real = out + rows * out_width + part_start + columns, real_rows & (columns < width)
    tl.store(target, (tl.load(target, mask=is_real) + product).to(out.dtype.element_ty), mask=is_real)
