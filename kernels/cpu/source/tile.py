"""The one matrix product that linear layers and attention share: `out = start + a @ b`, one vector wide.

The sums of up to `TILE_ROWS` rows stay in registers. Each step loads one row of `b` and adds it to every sum, times
an element of `a`. Since `a` is read an element at a time it may have any strides and is never packed, and nothing
outside its rows and depth is touched. A sum's order of additions does not depend on how many rows there are.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import jit, primitive
from spillover.kernels.cpu.source.simd import (
    I32,
    VECTOR,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)

Vectors: TypeAlias = tuple[Any, int]  # a matrix of WIDTH adjacent columns: pointer, row stride
Matrix: TypeAlias = tuple[Any, int, int]  # pointer, row stride, column stride


def _emit_load_bfloats(builder: Any, pointer: Any) -> Any:
    """A bfloat16 is the top half of a float32, so one shift and one mask widen a row exactly."""
    words = ir.VectorType(I32, WIDTH // 2)
    pairs = emit_load(builder, pointer, words)
    halves = builder.shl(pairs, words(16)), builder.and_(pairs, words(-1 << 16))
    return builder.bitcast(builder.shuffle_vector(*halves, ir.VectorType(I32, WIDTH)(list(range(WIDTH)))), VECTOR)


def _emit_tile(builder: Any, args: Any, num_rows: int, bfloat: bool) -> None:
    out, start, a, b, _, depth, ahead = args
    index = depth.type

    def address(matrix: Any, *indices: Any) -> Any:
        pointer, *strides = cgutils.unpack_tuple(builder, matrix)
        for i, stride in zip(indices, strides, strict=True):
            pointer = builder.gep(pointer, [builder.mul(i, stride)])
        return pointer

    rows = [index(row) for row in range(num_rows)]
    sums = [cgutils.alloca_once_value(builder, emit_load(builder, address(start, row))) for row in rows]
    with cgutils.for_range(builder, depth) as step:
        emit_prefetch(builder, address(ahead, step.index), WIDTH * (2 if bfloat else 4), level=1)
        b_row = (_emit_load_bfloats if bfloat else emit_load)(builder, address(b, step.index))
        for row, total in zip(rows, sums, strict=True):
            factor = emit_splat(builder, builder.load(address(a, row, step.index)))
            builder.store(emit_multiply_add(builder, factor, b_row, builder.load(total)), total)
    for row, total in zip(rows, sums, strict=True):
        emit_store(builder, address(out, row), builder.load(total))


@primitive
def _tile(typing: Any, out: Any, start: Any, a: Any, b: Any, num_rows: Any, depth: Any, ahead: Any) -> Any:
    """Registers cannot be indexed, so each possible number of rows gets a loop of its own."""
    bfloat = b[0].dtype == types.uint16

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        num_rows = args[4]
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", num_rows, num_rows.type(count))):
                _emit_tile(builder, args, count, bfloat)

    return types.none(out, start, a, b, types.int64, types.int64, ahead), emit


@jit
def product(out: Vectors, start: Vectors, a: Matrix, b: Vectors, num_rows: int, depth: int, ahead: Matrix) -> None:
    """out [rows, WIDTH] = start [rows, WIDTH] + a [rows, depth] @ b [depth, WIDTH]. `start` may be `out`.

    Step i of the tile that begins at row r prefetches from `ahead[r, i]`, so that memory is read at an even pace
    under the arithmetic.
    """
    for row in range(0, num_rows, TILE_ROWS):
        _tile(
            (out[0] + row * out[1], out[1]),
            (start[0] + row * start[1], start[1]),
            (a[0] + row * a[1], a[1], a[2]),
            b,
            min(TILE_ROWS, num_rows - row),
            depth,
            (ahead[0] + row * ahead[1], ahead[2]),
        )
