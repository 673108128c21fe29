"""A dense layer with a quantised weight.

A small batch is bound by reading the weight, so it is widened in registers. Its few tiles would leave most SMs idle, so
the depth is split among programs, whose float32 parts are then added in order. A large batch goes to torch: cuBLAS
gets the widened matrix, and `_scaled_mm` an FP8 one that has a scale for each row.

A batch-invariant layer does neither. It has one tiling, and one program sums each output over the whole depth.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.matmul import MIN_WIDE_COLUMNS, TILES_PER_GROUP, Tiling
from spillover.kernels.cuda.quantized.tiles import Packed, multiply_packed_tile
from spillover.kernels.cuda.quantized.widen import MAX_SMALL_BATCH, widen

WARPS_PER_SM = 16  # enough to widen one tile while others wait for memory
MIN_SPAN = 512  # A shallower part would spend its time filling the pipeline.
SUM_BLOCK = 512


class PackedLinear:
    def __init__(self, packed: Packed, bias: Tensor | None, is_batch_invariant: bool) -> None:
        self._packed, self._bias, self._is_batch_invariant = packed, bias, is_batch_invariant
        scales = packed.weight.scales
        self._scales_by_row = scales.view(1, -1).to(torch.float32, copy=True) if _suits_torch(packed) else None

    def __call__(self, x: Tensor) -> Tensor:
        packed, bias, num_rows = self._packed, self._bias, len(x)
        x, input_scales = packed.inputs(x)
        if self._is_batch_invariant:
            tiling = packed.tiling(128 if len(packed.weight) >= MIN_WIDE_COLUMNS else 64)
            return self._multiply(x, input_scales, tiling, 1)
        if num_rows > MAX_SMALL_BATCH and input_scales is None:
            return F.linear(x, widen(packed), bias)
        if num_rows > MAX_SMALL_BATCH and input_scales is not None and self._scales_by_row is not None:
            codes = packed.weight.codes.view(x.dtype).T
            return torch._scaled_mm(x, codes, input_scales, self._scales_by_row, bias, out_dtype=packed.dtype)
        tiling = packed.tiling(num_rows)
        return self._multiply(x, input_scales, tiling, 1 if num_rows > MAX_SMALL_BATCH else count_parts(packed, tiling))

    def _multiply(self, x: Tensor, input_scales: Tensor | None, tiling: Tiling, num_parts: int) -> Tensor:
        num_rows, num_columns, depth = len(x), len(self._packed.weight), self._packed.weight.depth
        arguments = self._packed.arguments_for(tiling, num_parts)
        num_parts, num_tiles = triton.cdiv(depth, arguments["span"]), triton.cdiv(num_rows, tiling.rows)
        out = x.new_empty(num_rows, num_columns, dtype=self._packed.dtype)
        parts = out if num_parts == 1 else x.new_empty(num_rows, num_parts, num_columns, dtype=torch.float32)
        column_blocks, num_groups = triton.cdiv(num_columns, tiling.columns), triton.cdiv(num_tiles, TILES_PER_GROUP)
        _packed_matmul[min(num_tiles, TILES_PER_GROUP), column_blocks, num_groups * num_parts](
            x,
            input_scales,
            self._bias if num_parts == 1 else None,
            parts,
            num_rows,
            NUM_COLUMNS=num_columns,
            NUM_PARTS=num_parts,
            **arguments,
        )
        if num_parts > 1:
            grid = num_rows, triton.cdiv(num_columns, SUM_BLOCK)
            _sum_parts[grid](parts, self._bias, out, num_parts, num_columns, SUM_BLOCK)
        return out


def count_parts(packed: Packed, tiling: Tiling) -> int:
    """How many ways to split the depth. The batch counts only through its tiling, so a new size compiles nothing."""
    num_warps = triton.cdiv(len(packed.weight), tiling.columns) * tiling.num_warps
    wanted = WARPS_PER_SM * packed.card.num_sms // num_warps
    # Writing and reading the parts must cost less than reading the weight, and they grow with the rows.
    return max(1, min(int(wanted), packed.weight.depth // max(MIN_SPAN, 16 * tiling.rows)))


def _suits_torch(packed: Packed) -> bool:
    """Whether `torch._scaled_mm` has a kernel for it, in every version of torch that runs here."""
    weight = packed.weight
    is_by_row = weight.group_size >= weight.depth and len(weight) % 16 == 0
    return packed.is_multiplied_in_fp8 and is_by_row and packed.dtype == torch.bfloat16 and packed.card.arch in (89, 90)


@triton.jit(do_not_specialize=["num_rows"])  # type: ignore[untyped-decorator]
def _packed_matmul(
    x: tl.tensor,
    input_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    span: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    IS_WEIGHT_LEFT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Writes `out` [rows, parts, columns], where a part is the sum over `span` depths."""
    part = tl.program_id(2) % NUM_PARTS
    first_row = (tl.program_id(2) // NUM_PARTS * tl.num_programs(0) + tl.program_id(0)) * BLOCK_ROWS
    if first_row >= num_rows:
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    read = tl.minimum(columns, NUM_COLUMNS - 1).to(tl.int64)
    product = multiply_packed_tile(
        x, input_scales, matrices, scales, zeros, row_scales, rows, read, rows < num_rows, part * span, span,
        ELEMENT, GROUP_SIZE, DEPTH, BLOCK_DEPTH, IS_WHOLE, IS_WEIGHT_LEFT,
    )  # fmt: skip
    if bias is not None:
        product += tl.load(bias + read)[None, :]
    target = out + (rows[:, None] * NUM_PARTS + part) * NUM_COLUMNS + columns[None, :]
    tl.store(target, product.to(out.dtype.element_ty), (rows < num_rows)[:, None] & (columns < NUM_COLUMNS)[None, :])


@triton.jit  # type: ignore[untyped-decorator]
def _sum_parts(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, NUM_PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(NUM_PARTS):
        total += tl.load(parts + (row * NUM_PARTS + part) * SIZE + columns, mask=columns < SIZE, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < SIZE, other=0.0)
    tl.store(out + row * SIZE + columns, total.to(out.dtype.element_ty), mask=columns < SIZE)
