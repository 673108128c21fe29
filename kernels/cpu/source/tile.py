"""The one matrix product that linear layers, LoRA and attention share: `out = start + a @ b`.

Each output is one chain of fused multiply-adds, from `start` and in order of depth. So its bits do not depend on the
product's shape, and a caller may cut the depth anywhere if it starts each piece from the last one's `out`.

A *tile* is the sums that stay in registers. Each step loads a row of `b` and adds it to every row of sums, times an
element of `a`. Since `a` is read an element at a time it is never packed, and nothing outside it is touched.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import ceil_div, jit, primitive
from spillover.kernels.cpu.source.simd import (
    I32,
    VECTOR,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)

Rows: TypeAlias = tuple[Any, int]  # pointer, row stride; a row is contiguous
Panels: TypeAlias = tuple[Any, int, int]  # pointer, row stride, and the stride between a row's vectors

# A tile of one or two rows is several vectors wide, since each of its few sums waits for its own last addition.
WIDE_VECTORS = 4
_SHAPES = [(rows, n + 1) for rows in range(1, TILE_ROWS + 1) for n in range(max(WIDE_VECTORS // rows, 1))]


def _emit_opaque(builder: Any, value: Any) -> Any:
    """The same value in a register of its own, about which the compiler knows nothing."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def _emit_load_bfloats(builder: Any, pointer: Any, top_half: Any) -> Any:
    """A bfloat16 is the top half of a float32, so one shift and one mask widen a row exactly."""
    words = ir.VectorType(I32, WIDTH // 2)
    pairs = emit_load(builder, pointer, words)
    halves = builder.shl(pairs, words(16)), builder.and_(pairs, emit_splat(builder, top_half, WIDTH // 2))
    return builder.bitcast(builder.shuffle_vector(*halves, ir.VectorType(I32, WIDTH)(list(range(WIDTH)))), VECTOR)


def _emit_tile(builder: Any, args: Any, num_rows: int, num_vectors: int, is_bfloat: bool) -> None:
    out, start, a, b, ahead, _, _, depth = args
    index = depth.type

    def address(matrix: Any, row: Any, vector: int = 0) -> Any:
        pointer, row_stride, *vector_stride = cgutils.unpack_tuple(builder, matrix)
        column = builder.mul(index(vector), vector_stride[0] if vector_stride else index(WIDTH))
        return builder.gep(pointer, [builder.add(builder.mul(row, row_stride), column)])

    sums = {
        (row, vector): cgutils.alloca_once_value(builder, emit_load(builder, address(start, index(row), vector)))
        for row in range(num_rows)
        for vector in range(num_vectors)
    }
    # Left to itself, LLVM derives each row's address from the last at every step, and masks with a slower blend.
    a_rows = [_emit_opaque(builder, address(a, index(row))) for row in range(num_rows)]
    top_half = _emit_opaque(builder, I32(-1 << 16))
    with cgutils.for_range(builder, depth) as step:
        for vector in range(num_vectors):
            emit_prefetch(builder, address(ahead, step.index, vector), WIDTH * (2 if is_bfloat else 4))
            pointer = address(b, step.index, vector)
            b_row = _emit_load_bfloats(builder, pointer, top_half) if is_bfloat else emit_load(builder, pointer)
            for row in range(num_rows):
                factor = emit_splat(builder, builder.load(builder.gep(a_rows[row], [step.index])))
                total = sums[row, vector]
                builder.store(emit_multiply_add(builder, factor, b_row, builder.load(total)), total)
    for (row, vector), total in sums.items():
        emit_store(builder, address(out, index(row), vector), builder.load(total))


@primitive
def _tile(typing: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any, rows: Any, vectors: Any, depth: Any) -> Any:
    """Registers cannot be indexed, so each shape of tile gets a loop of its own."""
    is_bfloat = b[0].dtype == types.uint16

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, vectors = args[5:7]
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(rows, rows.type(WIDE_VECTORS)), vectors), end)
        for num_rows, num_vectors in _SHAPES:
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(num_rows * WIDE_VECTORS + num_vectors, builder.block)
            _emit_tile(builder, args, num_rows, num_vectors, is_bfloat)
            builder.branch(end)
        builder.position_at_end(end)

    return types.none(out, start, a, b, ahead, types.int64, types.int64, types.int64), emit


@jit
def product(
    out: Rows, start: Rows, a: Rows, b: Panels, ahead: Panels, num_rows: int, num_vectors: int, depth: int
) -> None:
    """out [rows, vectors * WIDTH] = start + a [rows, depth] @ b [depth, vectors * WIDTH]. `start` may be `out`.

    `ahead` has the shape of `b`, and is what the caller reads next. Each tile prefetches its share, so that memory is
    read at an even pace under all of the arithmetic.
    """
    row, pace = 0, ceil_div(ahead[1], max(num_rows, 1))
    while row < num_rows:
        rows = min(TILE_ROWS, num_rows - row)
        if rows == 3 and num_vectors > 1:  # Two wide tiles take less time than a narrow one.
            rows = 2
        widest = WIDE_VECTORS if rows == 1 else WIDE_VECTORS // 2 if rows == 2 else 1
        vector = 0
        while vector < num_vectors:
            vectors = min(widest, num_vectors - vector)
            _tile(
                (out[0] + (row * out[1] + vector * WIDTH), out[1]),
                (start[0] + (row * start[1] + vector * WIDTH), start[1]),
                (a[0] + row * a[1], a[1]),
                (b[0] + vector * b[2], b[1], b[2]),
                (ahead[0] + (row * pace * depth + vector * ahead[2]), rows * pace, ahead[2]),
                rows,
                vectors,
                depth,
            )
            vector += vectors
        row += rows
