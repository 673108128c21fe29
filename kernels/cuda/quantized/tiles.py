"""The product of one tile with a quantised weight, which the dense layers and the experts share.

A weight's values are computed in float32 and rounded once to the activations' dtype, so they are exactly the
reference's. No scale has to fit float16, and no code bfloat16.

As in `matmul.py`, a *row* is a token and a *column* is an output feature, which is a row of the weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.matmul import Tiling
from spillover.kernels.cuda.quantized.inputs import in_order, to_fp8
from spillover.kernels.fp8_inputs import takes_fp8_inputs
from spillover.kernels.quantized import QuantizedWeight

# These are chosen from the compiler's output, not from timings: no register spills, and 99 KiB of shared memory.
TILINGS = (Tiling(16, 64, 128, 4, 4, 255), Tiling(64, 64, 64, 4, 4, 255), Tiling(128, 128, 64, 8, 3, 255))
FP8_TILINGS = (Tiling(16, 64, 128, 4, 4, 255), Tiling(64, 64, 128, 4, 4, 255), Tiling(128, 128, 128, 8, 3, 255))
NARROW_FP8_TILINGS = (*FP8_TILINGS[:2], Tiling(128, 64, 128, 8, 3, 255))  # for any card but Hopper
FLOAT32_TILINGS = (Tiling(16, 32, 32, 4, 2, 255), Tiling(64, 32, 16, 8, 2, 255))
NARROW_COLUMNS = 64
# What `Packed.arguments_for` adds to the arguments of a kernel that also takes plain weights.
NOT_PACKED = dict.fromkeys(
    ("scales", "zeros", "row_scales", "ELEMENT", "span", "GROUP_SIZE", "IS_WHOLE", "IS_WEIGHT_LEFT")
)


@dataclass(frozen=True, slots=True)
class Packed:
    """A quantised weight on a card, with how that card multiplies it by activations of one dtype."""

    weight: QuantizedWeight
    card: Card
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def is_multiplied_in_fp8(self) -> bool:
        return self.card.multiplies_fp8(self.dtype) and takes_fp8_inputs(self.weight)

    @property
    def arguments(self) -> dict[str, Any]:
        """The weight, as every kernel that reads one names its parts."""
        weight, codes = self.weight, self.weight.codes
        if weight.element == "fp8":
            codes = codes.view(torch.float8_e4m3fn if self.card.converts_fp8 else torch.int8)
        tensors = {"matrices": codes, "scales": weight.scales, "zeros": weight.zeros, "row_scales": weight.row_scales}
        return tensors | {"ELEMENT": weight.element, "GROUP_SIZE": weight.group_size, "DEPTH": weight.depth}

    def tiling(self, num_rows: int) -> Tiling:
        """The smallest that holds so many rows, or else the largest."""
        weight, is_fp8 = self.weight, self.is_multiplied_in_fp8
        tilings: Sequence[Tiling] = TILINGS if self.dtype.itemsize == 2 else FLOAT32_TILINGS
        if is_fp8:
            tilings = FP8_TILINGS if self.card.arch == 90 else NARROW_FP8_TILINGS
        tiling = next((each for each in tilings if num_rows <= each.rows), tilings[-1])
        if is_fp8 and weight.group_size < weight.depth:  # A step must lie within one group.
            tiling = tiling._replace(depth=math.gcd(tiling.depth, weight.group_size))
        if weight.shape[-2] % 8:  # Storing unaligned rows takes more registers.
            tiling = tiling._replace(columns=min(tiling.columns, NARROW_COLUMNS))
        return tiling

    def arguments_for(self, tiling: Tiling, num_parts: int = 1) -> dict[str, Any]:
        """Of a product. Hopper takes only its left operand from registers, and only its right one may be narrow.

        Earlier cards share a right operand among fewer warps, each of which widens it. A left one needs fewer scales.
        """
        is_weight_left = self.card.arch >= 90 or self.is_multiplied_in_fp8
        span = triton.cdiv(self.weight.depth, num_parts * tiling.depth) * tiling.depth
        loop = {"span": span, "IS_WHOLE": self.weight.depth % span == 0, "IS_WEIGHT_LEFT": is_weight_left}
        return self.arguments | tiling.arguments | loop

    def inputs(self, x: Tensor, chosen: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`x` as `in_order` gives it, and None. Or for an FP8 matmul, its codes and their scales."""
        x = in_order(x, self.weight, chosen)
        return to_fp8(x) if self.is_multiplied_in_fp8 else (x, None)


@triton.jit  # type: ignore[untyped-decorator]
def multiply_packed_tile(
    x: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    real_rows: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    IS_WEIGHT_LEFT: tl.constexpr,
) -> tl.tensor:
    """The float32 products [rows, columns], summed over `span` depths from `first`.

    `rows` and `columns` are vectors of int64 indexes into `x` and the weight. Every one of `columns` must exist. If
    `span` were a constant, ptxas would unroll a short loop whole, and spill. `IS_WHOLE` means no step passes `DEPTH`.
    """
    NUM_GROUPS: tl.constexpr = (DEPTH + GROUP_SIZE - 1) // GROUP_SIZE
    product = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    if IS_WEIGHT_LEFT:
        product = tl.trans(product)
    for done in range(0, span, BLOCK_DEPTH):
        start = tl.multiple_of(first + done, BLOCK_DEPTH)
        depths = start + tl.arange(0, BLOCK_DEPTH)[None, :]
        inside = (depths < DEPTH) | IS_WHOLE
        inputs = tl.load(x + rows[:, None] * DEPTH + depths, mask=real_rows[:, None] & inside, other=0.0)
        if input_scales is not None:
            weights = tl.load(codes + columns[:, None] * DEPTH + depths, mask=inside, other=0.0)
            # Tensor cores sum FP8 products in about 14 bits, so each step's sum is added to the rest in float32.
            scale = tl.load(scales + columns * NUM_GROUPS + tl.minimum(start // GROUP_SIZE, NUM_GROUPS - 1))
            product += tl.dot(weights, tl.trans(inputs)) * scale.to(tl.float32)[:, None]
        else:
            weights = widen_tile(
                codes, scales, zeros, row_scales, columns, start, ELEMENT, GROUP_SIZE, DEPTH, BLOCK_DEPTH, IS_WHOLE
            ).to(inputs.dtype)
            left, right = (weights, inputs) if IS_WEIGHT_LEFT else (inputs, weights)
            product = tl.dot(left, tl.trans(right), product, input_precision="ieee")
    if input_scales is not None:
        product *= tl.load(input_scales + rows, mask=real_rows, other=0.0)[None, :]
    return tl.trans(product) if IS_WEIGHT_LEFT else product


@triton.jit  # type: ignore[untyped-decorator]
def widen_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    IS_WHOLE: tl.constexpr,
) -> tl.tensor:
    """The float32 values [columns, BLOCK_DEPTH] from depth `start` on. Those past the end are finite."""
    NUM_GROUPS: tl.constexpr = (DEPTH + GROUP_SIZE - 1) // GROUP_SIZE
    # A *run* is as many depths as are sure to share a scale. `n & -n` is the largest power of two that divides `n`.
    RUN: tl.constexpr = BLOCK_DEPTH if NUM_GROUPS == 1 else min(BLOCK_DEPTH, GROUP_SIZE & -GROUP_SIZE)
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1

    places = start // PER_BYTE + tl.arange(0, BLOCK_DEPTH // PER_BYTE)[None, :]
    pointers = codes + columns[:, None] * (DEPTH // PER_BYTE) + places
    inside = (places < DEPTH // PER_BYTE) | IS_WHOLE
    packed = tl.load(pointers, mask=inside, other=0.0)
    if PER_BYTE == 2:
        values = tl.join(_decode(packed.to(tl.int32) & 0xF, ELEMENT), _decode(packed.to(tl.int32) >> 4, ELEMENT))
    elif packed.dtype.is_int():
        values = _decode(packed.to(tl.int32), ELEMENT)
    else:
        values = packed.to(tl.float32)
    values = tl.reshape(values, [columns.shape[0], BLOCK_DEPTH // RUN, RUN])

    runs = start + tl.arange(0, BLOCK_DEPTH // RUN)[None, :] * RUN
    groups = columns[:, None] * NUM_GROUPS + (0 if NUM_GROUPS == 1 else runs // GROUP_SIZE)
    is_real = (runs < DEPTH) | IS_WHOLE | (NUM_GROUPS == 1)
    scale = tl.load(scales + groups, mask=is_real, other=0.0).to(tl.float32)
    if row_scales is not None:
        scale *= tl.load(row_scales + columns)[:, None]
    if zeros is not None:
        values -= _decode(tl.load(zeros + groups, mask=is_real, other=0).to(tl.int32), ELEMENT)[:, :, None]
    elif ELEMENT == "int8" or ELEMENT == "int4":
        values -= 8388608.0 + (128 if ELEMENT == "int8" else 8)
    return tl.reshape(values * scale[:, :, None], [columns.shape[0], BLOCK_DEPTH])


@triton.jit  # type: ignore[untyped-decorator]
def _decode(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Int32 codes as float32, by bit operations. An integer comes out 2**23 too large.

    A float is shifted into a float32's fields, where it is right, subnormals too, but for the exponent's bias.
    """
    if ELEMENT == "fp4":
        values = (codes * 0x10400000 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126  # 0x81C00000
    elif ELEMENT == "fp8":  # These codes are signed.
        values = (codes << 20 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120  # 0x87F00000
        values = tl.where(tl.abs(values) == 480.0, float("nan"), values)
    else:
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True)
    return values
