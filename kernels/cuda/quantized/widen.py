"""Writes a quantised weight's values out in the activations' dtype: for a large batch, or for an embedding's lookup.

A large batch is bound by arithmetic, and would widen each tile many times. So its matrix is widened once, into scratch
memory that lives for one product. The largest steps take that path, so a rank's rehearsal counts that memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.quantized.tiles import Packed, widen_tile

MAX_SMALL_BATCH = 512  # rows for one matrix; at about so many, the product takes as long as the trip through scratch
BLOCK_COLUMNS, BLOCK_DEPTH = 16, 256


def widen(packed: Packed) -> Tensor:
    """The matrix [out, depth] or the stack, for inputs that are already in its order."""
    *leading, _ = packed.weight.shape
    out = packed.weight.codes.new_empty(*leading, packed.weight.depth, dtype=packed.dtype)
    return _launch(packed, None, None, out)


def look_up(table: Packed, tokens: Tensor) -> Tensor:
    out = tokens.new_empty(len(tokens), table.weight.num_inputs, dtype=table.dtype)
    return _launch(table, tokens.contiguous(), table.weight.order, out)


def _launch(packed: Packed, listed: Tensor | None, order: Tensor | None, out: Tensor) -> Tensor:
    count = out.shape[:-1].numel()
    _widen[triton.cdiv(count, BLOCK_COLUMNS), triton.cdiv(packed.weight.depth, BLOCK_DEPTH)](
        listed,
        order,
        out,
        count,
        SIZE=out.shape[-1],
        BLOCK_COLUMNS=BLOCK_COLUMNS,
        BLOCK_DEPTH=BLOCK_DEPTH,
        **packed.arguments,
    )
    return out


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count"], do_not_specialize_on_alignment=["listed"]
)
def _widen(
    listed: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    targets = (tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    read = tl.minimum(targets, count - 1)
    if listed is not None:
        read = tl.load(listed + read).to(tl.int64)
    start = tl.program_id(1) * BLOCK_DEPTH
    IS_WHOLE: tl.constexpr = DEPTH % BLOCK_DEPTH == 0
    values = widen_tile(
        matrices, scales, zeros, row_scales, read, start, ELEMENT, GROUP_SIZE, DEPTH, BLOCK_DEPTH, IS_WHOLE
    )
    inputs = start + tl.arange(0, BLOCK_DEPTH)[None, :]
    is_real = inputs < DEPTH
    if order is not None:
        inputs = tl.load(order + inputs, mask=is_real, other=-1)
        is_real = inputs >= 0
    target = out + targets[:, None] * SIZE + inputs
    tl.store(target, values.to(out.dtype.element_ty), mask=(targets < count)[:, None] & is_real)
