"""Attention for a batch's leading decodes, where sequence `i` has one query token, the step's token `i`.

A few sequences cannot occupy a GPU, so each one's keys are split among programs and a second kernel merges the parts.
Grids and scratch depend on the number of sequences alone, and each sequence divides its own length on the device: a
captured CUDA graph stays right as they grow. A sequence of length zero gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention import LOG2_E, Tiling, attend, launch_options
from spillover.kernels.reference import AttentionBatch

MAX_SPLITS = 32
PROGRAMS_PER_SM = 4

# Under the same limits as the prefill's. A tile holds one token's group of heads, so it has as few rows as can be.
TILINGS = {
    (2, 64): Tiling(rows=16, keys=64, num_warps=4, num_stages=3),
    (2, 128): Tiling(rows=16, keys=64, num_warps=4, num_stages=3),
    (2, 256): Tiling(rows=16, keys=32, num_warps=4, num_stages=3),
    (4, 64): Tiling(rows=16, keys=32, num_warps=4, num_stages=2),
    (4, 128): Tiling(rows=16, keys=32, num_warps=8, num_stages=2),
    (4, 256): Tiling(rows=16, keys=16, num_warps=8, num_stages=2),
}


def attend_decodes(q: Tensor, kv: Tensor, out: Tensor, batch: AttentionBatch, scale: float, num_sms: int) -> None:
    """Fills the first `batch.num_decodes` tokens of `out` [tokens, heads, dim]."""
    options = launch_options(q, kv, TILINGS)
    _, num_heads, dim = q.shape
    tiles_per_seq = options["NUM_KV_HEADS"] * triton.cdiv(options["GROUP"], options["BLOCK_ROWS"])
    num_splits = min(MAX_SPLITS, triton.cdiv(PROGRAMS_PER_SM * num_sms, batch.num_decodes * tiles_per_seq))
    parts = q.new_empty((batch.num_decodes, num_heads, num_splits, dim), dtype=torch.float32)
    log_totals = parts.new_empty(parts.shape[:-1])
    _decode[batch.num_decodes, tiles_per_seq, num_splits](
        q,
        kv,
        out,
        parts,
        log_totals,
        batch.seq_lens,
        batch.rows,
        batch.page_table,
        q.stride(0),
        batch.page_table.stride(0),
        scale * LOG2_E,
        **options,
    )
    if num_splits > 1:
        _merge[(batch.num_decodes * num_heads,)](
            parts, log_totals, out, num_splits, DIM=dim, BLOCK_SPLITS=MAX_SPLITS, BLOCK_DIM=options["BLOCK_DIM"]
        )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["seq_lens", "table_rows", "page_table"]
)
def _decode(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [decodes, heads, splits, dim]
    log_totals: tl.tensor,  # [decodes, heads, splits]
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale_log2: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    seq = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1) % NUM_KV_HEADS
    rows = tl.program_id(1) // NUM_KV_HEADS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)

    dims = tl.arange(0, BLOCK_DIM)
    heads = kv_head * GROUP + rows
    real = (rows < GROUP)[:, None] & (dims < DIM)[None, :]
    query = tl.load(q + seq * q_stride + heads[:, None] * DIM + dims[None, :], mask=real, other=0.0)

    seq_len = tl.load(seq_lens + seq)
    split_len = tl.cdiv(seq_len, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    start = split * split_len
    end = tl.minimum(start + split_len, seq_len)
    positions = tl.full([BLOCK_ROWS], seq_len - 1, tl.int32)
    page_ids = page_table + tl.load(table_rows + seq).to(tl.int64) * table_stride
    result, log_total = attend(
        query, positions, kv, kv_head, page_ids, start, end, scale_log2, NUM_KV_HEADS, PAGE_SIZE, DIM, BLOCK_KEYS
    )

    # With one split, `parts` has the layout of `out`. Choosing at run time spares a compilation when the batch grows.
    index = (seq * (NUM_KV_HEADS * GROUP) + heads) * num_splits + split
    offsets = index[:, None] * DIM + dims[None, :]
    if num_splits == 1:
        tl.store(out + offsets, result.to(query.dtype), mask=real)
    else:
        tl.store(parts + offsets, result, mask=real)
        tl.store(log_totals + index, log_total, mask=rows < GROUP)


@triton.jit(do_not_specialize=["num_splits"])  # type: ignore[untyped-decorator]
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Averages the parts of one head of one sequence, each weighted by its share of the softmax's denominator."""
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    index = row * num_splits + splits
    log_total = tl.load(log_totals + index, mask=splits < num_splits, other=float("-inf"))
    real = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + index[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    weights = tl.exp2(log_total - tl.max(log_total, axis=0))
    merged = tl.sum(part * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(out + row * DIM + dims, merged.to(out.dtype.element_ty), mask=dims < DIM)
