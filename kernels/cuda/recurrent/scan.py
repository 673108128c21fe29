"""The gated delta rule and Mamba 2, a token at a time. A program keeps a few rows of one head's state in registers.

Every sequence runs the same code, and the state is float32 after each token. So a result is the same bits in any batch
and any chunk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.recurrent.shared import (
    BATCH_TENSORS,
    inverse_norm,
    row_starts,
    softplus,
    state_arguments,
    sum_squares,
)
from spillover.kernels.recurrent import Decay, StateArray, StateBatch

BLOCK_FLOATS = 1024  # of the state. One warp holds them, so its sums need no barrier.


class ScanInputs(NamedTuple):
    """In both rules a token decays each row, adds a multiple of its key, and reads the row with its query."""

    q: Tensor  # Mamba's C
    k: Tensor  # Mamba's B
    v: Tensor  # Mamba's x
    dt: Tensor
    beta: Tensor | None  # only the delta rule's
    skip: Tensor | None  # only Mamba's
    decay: Decay

    @property
    def gates(self) -> dict[str, Any]:
        strides = {"dt_stride": self.dt.stride(0), "beta_stride": 0 if self.beta is None else self.beta.stride(0)}
        by_head = {"skip": self.skip, "rate": self.decay.rate, "dt_bias": self.decay.dt_bias}
        return {"dt": self.dt, "beta": self.beta} | strides | by_head

    @property
    def queries_and_keys(self) -> dict[str, Any]:
        tensors = {"q": self.q, "k": self.k, "q_stride": self.q.stride(0), "k_stride": self.k.stride(0)}
        return tensors | {"NUM_HEADS": self.v.shape[1], "HEADS_PER_GROUP": self.v.shape[1] // self.k.shape[1]}


def scan_tokens(inputs: ScanInputs, out: Tensor, state: StateArray, batch: StateBatch, num_seqs: int) -> None:
    """Writes the results of the batch's first `num_seqs` sequences to `out`."""
    _, num_heads, value_dim = out.shape
    block_width = triton.next_power_of_2(state.width)
    block_rows = min(triton.cdiv(BLOCK_FLOATS, block_width), triton.next_power_of_2(value_dim))
    _scan_tokens[triton.cdiv(value_dim, block_rows), num_heads, num_seqs](
        *(out, inputs.v, inputs.v.stride(0)),
        **inputs.queries_and_keys | inputs.gates | state_arguments(state, batch),
        VALUE_DIM=value_dim,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_warps=1,
    )


# A lone token's views may have other strides. With no variant for them, it cannot get another order of sums.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["v_stride", "q_stride", "k_stride", "dt_stride", "beta_stride"],
    do_not_specialize_on_alignment=[*BATCH_TENSORS, "q", "k", "v", "dt", "beta"],
)
def _scan_tokens(
    out: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    skip: tl.tensor,
    rate: tl.tensor,
    dt_bias: tl.tensor,
    pool: tl.tensor,
    parts: tl.tensor,
    offsets: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    NUM_PARTS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    head, seq = tl.program_id(1), tl.program_id(2)
    in_head, dims = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    rows, real = head * VALUE_DIM + in_head, in_head < VALUE_DIM
    inside, in_group = real[:, None] & (dims < WIDTH)[None, :], head // HEADS_PER_GROUP * WIDTH + dims
    source = row_starts(parts, offsets, sources + seq * NUM_PARTS, rows, real, PAGE_STRIDE, ALIGNMENT)
    target = row_starts(parts, offsets, targets + seq * NUM_PARTS, rows, real, PAGE_STRIDE, ALIGNMENT)
    memory = tl.load(pool + source[:, None] + dims[None, :], mask=inside, other=0.0)
    head_rate, head_bias = tl.load(rate + head), tl.load(dt_bias + head)
    for token in range(tl.load(query_starts + seq).to(tl.int64), tl.load(query_starts + seq + 1).to(tl.int64)):
        query = tl.load(q + token * q_stride + in_group, mask=dims < WIDTH, other=0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + in_group, mask=dims < WIDTH, other=0.0).to(tl.float32)
        values = tl.load(v + token * v_stride + rows, mask=real, other=0.0).to(tl.float32)
        step = softplus(tl.load(dt + token * dt_stride + head).to(tl.float32) + head_bias)
        memory *= tl.exp(-head_rate * step)
        if beta is not None:
            query *= inverse_norm(sum_squares(query)) * WIDTH**-0.5
            key *= inverse_norm(sum_squares(key))
            strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
            amounts = (values - tl.sum(memory * key[None, :], 1)) * strength
        else:
            amounts = values * step
        memory += amounts[:, None] * key[None, :]
        results = tl.sum(memory * query[None, :], 1)
        if skip is not None:
            results += tl.load(skip + head) * values
        tl.store(out + token * (NUM_HEADS * VALUE_DIM) + rows, results.to(out.dtype.element_ty), mask=real)
    tl.store(pool + target[:, None] + dims[None, :], memory, mask=inside)
