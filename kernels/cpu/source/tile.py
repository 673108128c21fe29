"""The one matrix product that linear layers, LoRA and attention share: `out = start + a @ b`.

Each output is one chain of fused multiply-adds, from `start` and in order of depth. So its bits do not depend on the
product's shape, and a caller may cut the depth anywhere if it starts each piece from the last one's `out`.

A *tile* is the sums that stay in registers. Each step loads a row of `b` and adds it to every row of sums, times an
element of `a`. Since `a` is read an element at a time it is never packed, and nothing outside it is touched.
A *reader* emits the loop over the steps and loads `b`. This file has the one for floats; quantised codes have theirs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from spillover.kernels.cpu.runtime.machine import CPU_NAME
from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import jit, primitive
from spillover.kernels.cpu.source.simd import (
    I32,
    VECTOR,
    emit_load,
    emit_load_halves,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)

Rows: TypeAlias = tuple[Any, int]  # pointer, row stride; a row is contiguous
Panels: TypeAlias = tuple[Any, int, int]  # pointer, row stride, and the stride between a row's vectors
# What the caller reads next: NUM_STREAMS pointers, and how far each moves for a step of depth. A core reads memory
# 1.5 times as fast from several places as from one.
Ahead: TypeAlias = tuple[tuple[Any, Any, Any, Any], int]
# A reader yields once for each step of a loop's body: the step's index, and what loads a vector of that row of `b`.
Steps: TypeAlias = Iterator[tuple[Any, Callable[[int], Any]]]
NUM_STREAMS = 4
ROUND_STEPS = 4  # between prefetches
# Weights pass through the caches once in a step, and would push out all else. AMD's prefetch can keep them out of L3,
# but soon evicts them, so it suits only a product of one row, which prefetches little. Intel's skips L2 as well.
DROPS_WEIGHTS = CPU_NAME.startswith("znver")

# A tile of few rows is several vectors wide, since each of its few sums waits for its own last addition.
WIDE_VECTORS = 4
WIDE_ROWS = TILE_ROWS // 2  # the most rows that leave registers for a second vector


@jit
def _max_vectors(rows: int) -> int:
    return WIDE_VECTORS if rows == 1 else 2 if rows <= WIDE_ROWS else 1


_SHAPES = [(rows, n + 1) for rows in range(1, TILE_ROWS + 1) for n in range(_max_vectors(rows))]


def _emit_opaque(builder: Any, value: Any) -> Any:
    """The same value in a register of its own, which the compiler can neither see through nor merge with a copy."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def _emit_load_bfloats(builder: Any, pointer: Any, top_half: Any) -> Any:
    """A bfloat16 is the top half of a float32, so one shift and one mask widen a row exactly."""
    words = ir.VectorType(I32, WIDTH // 2)
    pairs = emit_load(builder, pointer, words)
    halves = builder.shl(pairs, words(16)), builder.and_(pairs, emit_splat(builder, top_half, WIDTH // 2))
    return builder.bitcast(builder.shuffle_vector(*halves, ir.VectorType(I32, WIDTH)(list(range(WIDTH)))), VECTOR)


def _emit_address(builder: Any, matrix: Any, row: Any, vector: int = 0) -> Any:
    pointer, row_stride, *vector_stride = cgutils.unpack_tuple(builder, matrix)
    column = builder.mul(row.type(vector), vector_stride[0] if vector_stride else row.type(WIDTH))
    return builder.gep(pointer, [builder.add(builder.mul(row, row_stride), column)])


def _read_floats(dtype: Any, builder: Any, b: Any, ahead: Any, depth: Any, shape: tuple[int, int]) -> Steps:
    (num_rows, num_vectors), index, add, mul = shape, depth.type, builder.add, builder.mul
    top_half, is_narrow = _emit_opaque(builder, I32(-1 << 16)), dtype.bitwidth == 16

    def load(step: Any, vector: int) -> Any:
        pointer = _emit_address(builder, b, step, vector)
        if dtype == types.uint16:
            return _emit_load_bfloats(builder, pointer, top_half)
        return emit_load_halves(builder, pointer) if is_narrow else emit_load(builder, pointer)

    streams, fetched, pace, is_only_row = cgutils.unpack_tuple(builder, ahead)
    num_rounds = builder.udiv(depth, index(ROUND_STEPS))
    round_bytes = ROUND_STEPS * num_vectors * WIDTH * (2 if is_narrow else 4) // NUM_STREAMS
    may_drop = is_only_row if DROPS_WEIGHTS and is_narrow and num_rows == 1 else cgutils.false_bit
    with cgutils.for_range(builder, num_rounds) as loop:
        offset = add(fetched, mul(loop.index, pace))
        with builder.if_else(may_drop) as branches:
            for branch, is_kept in zip(branches, (False, True), strict=True):
                with branch:
                    for stream in cgutils.unpack_tuple(builder, streams):
                        emit_prefetch(builder, builder.gep(stream, [offset]), round_bytes, is_kept)
        for place in range(ROUND_STEPS):
            step = add(mul(loop.index, index(ROUND_STEPS)), index(place))
            yield step, partial(load, step)
    with cgutils.for_range(builder, depth, start=mul(num_rounds, index(ROUND_STEPS))) as loop:
        yield loop.index, partial(load, loop.index)


def _emit_tile(builder: Any, args: Any, num_rows: int, num_vectors: int, read: Callable[..., Steps]) -> None:
    out, start, a, b, ahead, depth, _ = args
    index, address = depth.type, partial(_emit_address, builder)
    sums = {
        (row, vector): cgutils.alloca_once_value(builder, emit_load(builder, address(start, index(row), vector)))
        for row in range(num_rows)
        for vector in range(num_vectors)
    }
    # Left to itself, LLVM derives each row's address from the last at every step, and masks with a slower blend.
    a_rows: dict[tuple[int, int], Any] = {}
    for row, vector in sums:
        # TILE_ROWS sums leave no register for elements of `a`, so each vector loads them anew, through its own pointer.
        is_shared = vector > 0 and len(sums) < TILE_ROWS
        a_rows[row, vector] = a_rows[row, 0] if is_shared else _emit_opaque(builder, address(a, index(row)))
    for step, load in read(builder, b, ahead, depth, (num_rows, num_vectors)):
        for vector in range(num_vectors):
            b_row = load(vector)
            for row in range(num_rows):
                factor = emit_splat(builder, builder.load(builder.gep(a_rows[row, vector], [step])))
                total = sums[row, vector]
                builder.store(emit_multiply_add(builder, factor, b_row, builder.load(total)), total)
    for (row, vector), total in sums.items():
        emit_store(builder, address(out, index(row), vector), builder.load(total))


@primitive
def _tile(typing: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any, depth: Any, shape: Any) -> Any:
    """`shape` is the tile's rows and vectors. Registers cannot be indexed, so each shape has a loop of its own."""
    read = getattr(b[0], "read", partial(_read_floats, b[0].dtype))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, vectors = cgutils.unpack_tuple(builder, args[-1])
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(rows, rows.type(WIDE_VECTORS)), vectors), end)
        for num_rows, num_vectors in _SHAPES:
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(num_rows * WIDE_VECTORS + num_vectors, builder.block)
            _emit_tile(builder, args, num_rows, num_vectors, read)
            builder.branch(end)
        builder.position_at_end(end)

    return types.none(out, start, a, b, ahead, types.int64, types.UniTuple(types.int64, 2)), emit


@jit
def product(
    out: Rows, start: Rows, a: Rows, b: Panels, ahead: Ahead, num_rows: int, num_vectors: int, depth: int
) -> None:
    """out [rows, vectors * WIDTH] = start + a [rows, depth] @ b [depth, vectors * WIDTH]. `start` may be `out`.

    Each tile prefetches its share of `ahead`, so that memory is read at an even pace under all of the arithmetic.
    """
    row, fetched, share = 0, 0, (ahead[1] * ROUND_STEPS << 8) // max(num_rows * num_vectors, 1)  # in 256ths
    while row < num_rows:
        rows = min(TILE_ROWS, num_rows - row)
        vector = 0
        while vector < num_vectors:
            vectors = min(_max_vectors(rows), num_vectors - vector)
            pace = (share * rows * vectors + 255) >> 8
            _tile(
                (out[0] + (row * out[1] + vector * WIDTH), out[1]),
                (start[0] + (row * start[1] + vector * WIDTH), start[1]),
                (a[0] + row * a[1], a[1]),
                (b[0] + vector * b[2], b[1], b[2]),
                (ahead[0], fetched, pace, num_rows == 1),
                depth,
                (rows, vectors),
            )
            vector, fetched = vector + vectors, fetched + pace * (depth // ROUND_STEPS)
        row += rows


@jit
def spaced(pointer: Any, spacing: int, pace: int) -> Ahead:
    return (pointer, pointer + spacing, pointer + 2 * spacing, pointer + 3 * spacing), pace
