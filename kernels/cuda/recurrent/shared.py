"""What the recurrent kernels share: finding a program's rows of the state, and a token's step and norms."""

import math
from typing import Any

import triton
import triton.language as tl

from spillover.kernels.recurrent import StateArray, StateBatch

BATCH_TENSORS = ["query_starts", "sources", "targets"]  # Each may be a view at any offset.


def state_arguments(state: StateArray, batch: StateBatch, first_seq: int = 0) -> dict[str, Any]:
    """For a launch over the sequences from `first_seq` on."""
    return {
        "pool": state.pool,
        "parts": state.parts,
        "offsets": state.offsets,
        "query_starts": batch.query_starts[first_seq:],
        "sources": batch.sources[first_seq:],
        "targets": batch.targets[first_seq:],
        "NUM_PARTS": batch.sources.shape[1],
        "PAGE_STRIDE": state.page_stride,
        "WIDTH": state.width,
        "ALIGNMENT": 4 if math.gcd(state.width, state.page_stride) % 4 == 0 else 1,
    }


@triton.jit  # type: ignore[untyped-decorator]
def row_starts(
    parts: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """Where in the pool these rows of the state in `pages` begin."""
    page = tl.load(pages + tl.load(parts + rows, mask=real, other=0)).to(tl.int64)
    return tl.multiple_of(tl.load(offsets + rows, mask=real, other=0) + page * PAGE_STRIDE, ALIGNMENT)


@triton.jit  # type: ignore[untyped-decorator]
def softplus(x: tl.tensor) -> tl.tensor:
    """Most steps are small, and adding 1 rounds their digits away. The quotient below puts those back."""
    power = tl.exp(tl.where(x > 20, 0.0, x))
    rounded = (1 + power) - 1
    return tl.where(x > 20, x, tl.where(rounded == 0, power, tl.log(1 + power) * (power / tl.maximum(rounded, 1e-30))))


@triton.jit  # type: ignore[untyped-decorator]
def sum_squares(x: tl.tensor) -> tl.tensor:
    """Of each vector along the last dimension."""
    wide = x.to(tl.float32)
    return tl.sum(wide * wide, -1)


@triton.jit  # type: ignore[untyped-decorator]
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + 1e-6)
