"""Readies a product's inputs, so that the matmuls read plain contiguous rows whatever the weight's kind."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels import fp8_inputs
from spillover.kernels.cuda.fp8 import store_rounded
from spillover.kernels.quantized import QuantizedWeight

GATHER_BLOCK, MAX_ROW_BLOCK = 1024, 8192
MIN_LARGEST = tl.constexpr(fp8_inputs.MIN_LARGEST)


def in_order(x: Tensor, weight: QuantizedWeight, chosen: Tensor | None = None) -> Tensor:
    """Contiguous [rows, depth]. Each member of a stack has its own order, so there a row is a pair of `chosen`."""
    if weight.order is None:
        return x.contiguous()
    num_rows = len(x) if chosen is None else chosen.numel()
    out = x.new_empty(num_rows, weight.depth)
    _gather[num_rows, triton.cdiv(weight.depth, GATHER_BLOCK)](
        x.contiguous(),
        weight.order,
        chosen,
        out,
        ROWS_PER_INPUT=max(1, num_rows // max(1, len(x))),
        NUM_INPUTS=weight.num_inputs,
        DEPTH=weight.depth,
        BLOCK=GATHER_BLOCK,
    )
    return out


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous `x` [rows, depth] as `fp8_inputs.py` rounds it, and its float32 scales [rows, 1]."""
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
    block = min(MAX_ROW_BLOCK, triton.next_power_of_2(x.shape[1]))
    _round_to_fp8[(len(x),)](x, codes, scales, DEPTH=x.shape[1], BLOCK=block, num_warps=max(1, block // 512))
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit(do_not_specialize_on_alignment=["chosen"])  # type: ignore[untyped-decorator]
def _gather(
    x: tl.tensor,
    order: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    ROWS_PER_INPUT: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    depths = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if chosen is not None:
        order += tl.load(chosen + row).to(tl.int64) * DEPTH
    inputs = tl.load(order + depths, mask=depths < DEPTH, other=-1)
    values = tl.load(x + row // ROWS_PER_INPUT * NUM_INPUTS + inputs, mask=inputs >= 0, other=0.0)
    tl.store(out + row * DEPTH + depths, values, mask=depths < DEPTH)


@triton.jit  # type: ignore[untyped-decorator]
def _round_to_fp8(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    # A float's exponent bits alone are the power of two below it, or infinity if it is not finite.
    powers = tl.full([BLOCK], MIN_LARGEST, tl.float32).to(tl.int32, bitcast=True)
    for done in range(0, DEPTH, BLOCK):
        values = tl.load(x + row * DEPTH + done + lanes, mask=done + lanes < DEPTH, other=0.0).to(tl.float32)
        powers = tl.maximum(powers, values.to(tl.int32, bitcast=True) & 0x7F800000)
    scale = tl.max(powers).to(tl.float32, bitcast=True) * 2.0**-7
    tl.store(scales + row, scale)

    inverse = (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # It negates the exponent.
    for done in range(0, DEPTH, BLOCK):
        values = tl.load(x + row * DEPTH + done + lanes, mask=done + lanes < DEPTH, other=0.0).to(tl.float32)
        store_rounded(codes + row * DEPTH + done + lanes, values * inverse, done + lanes < DEPTH)
