"""Attention for a batch's leading decodes, where sequence `i` has one query token, the step's token `i`.

A few sequences cannot fill a GPU, so each one's keys are split among programs (split-KV), and a second kernel merges
the parts. Grids and scratch depend only on the number of sequences, and the splits' lengths are computed on the device,
so a captured CUDA graph stays valid as the sequences grow. A sequence of length zero gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention.tile import AttentionTiling, attend, columns, first_key, launch_options
from spillover.kernels.reference import AttentionBatch, AttentionSpec

MAX_SPLITS = 32
PROGRAMS_PER_SM = 4
MERGE_BLOCK_DIM = 128

# Chosen as in prefill.py. A tile holds only one token's group of heads, so it has the fewest rows that `tl.dot` takes.
TILINGS = {
    (2, 64): AttentionTiling(rows=16, keys=64, num_warps=4, num_stages=3),
    (2, 128): AttentionTiling(rows=16, keys=64, num_warps=4, num_stages=3),
    (2, 256): AttentionTiling(rows=16, keys=32, num_warps=4, num_stages=3),
    (2, 512): AttentionTiling(rows=16, keys=32, num_warps=8, num_stages=5),
    (4, 64): AttentionTiling(rows=16, keys=32, num_warps=4, num_stages=2),
    (4, 128): AttentionTiling(rows=16, keys=32, num_warps=8, num_stages=2),
    (4, 256): AttentionTiling(rows=16, keys=16, num_warps=8, num_stages=2),
    (4, 512): AttentionTiling(rows=16, keys=16, num_warps=8, num_stages=1),
}
# Under MLA every tile reads the whole latent, so with over 16 heads the tiles are as tall as shared memory allows.
MANY_HEADS_TILINGS = TILINGS | {(2, 512): AttentionTiling(rows=32, keys=32, num_warps=8, num_stages=3)}


def attend_decodes(
    q: Tensor, kv: Tensor, out: Tensor, batch: AttentionBatch, spec: AttentionSpec, num_sms: int
) -> None:
    """Fills the first `batch.num_decodes` tokens of `out` [tokens, heads, value dim]."""
    _, num_heads, dim = out.shape
    options = launch_options(q, kv, spec, MANY_HEADS_TILINGS if num_heads > 16 else TILINGS)
    tiles_per_seq = options["NUM_KV_HEADS"] * triton.cdiv(options["GROUP"], options["BLOCK_ROWS"])
    num_splits = min(MAX_SPLITS, triton.cdiv(PROGRAMS_PER_SM * num_sms, batch.num_decodes * tiles_per_seq))
    parts = q.new_empty((batch.num_decodes, num_heads, num_splits, dim), dtype=torch.float32)
    log_totals = parts.new_empty(parts.shape[:-1])
    _decode[tiles_per_seq, batch.num_decodes, num_splits](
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
        spec.scale,
        **options,
    )
    if num_splits > 1:
        block_dim = min(MERGE_BLOCK_DIM, triton.next_power_of_2(dim))
        _merge[batch.num_decodes * num_heads, triton.cdiv(dim, block_dim)](
            parts, log_totals, out, num_splits, DIM=dim, BLOCK_SPLITS=MAX_SPLITS, BLOCK_DIM=block_dim
        )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["seq_lens", "table_rows", "page_table"]
)
def _decode(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [decodes, heads, splits, value dim]
    log_totals: tl.tensor,  # [decodes, heads, splits]
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    NUM_PLANES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # A sequence's tiles start together, so that those which share a KV head find its keys in L2.
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    rows = tl.program_id(0) // NUM_KV_HEADS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    seq = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    heads = kv_head * GROUP + rows
    real = (rows < GROUP)[:, None]

    seq_len = tl.load(seq_lens + seq)
    num_skipped = first_key(seq_len - 1, WINDOW, BLOCK_KEYS)
    split_len = tl.cdiv(seq_len - num_skipped, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    start = num_skipped + split * split_len
    end = tl.minimum(start + split_len, seq_len)
    positions = tl.full([BLOCK_ROWS], seq_len - 1, tl.int32)
    page_ids = page_table + tl.load(table_rows + seq).to(tl.int64) * table_stride
    result, log_total = attend(
        q + seq * q_stride + heads[:, None] * DIM, real, positions, kv, kv_head, page_ids, start, end, scale,
        NUM_PLANES, NUM_KV_HEADS, PAGE_SIZE, DIM, VALUE_DIM, WINDOW, SOFT_CAP, BLOCK_KEYS,
    )  # fmt: skip

    # With one split, `parts` has the layout of `out`. Choosing at run time spares a compilation when the batch grows.
    index = (seq * (NUM_KV_HEADS * GROUP) + heads) * num_splits + split
    dims = columns(VALUE_DIM)
    offsets = index[:, None] * VALUE_DIM + dims
    if num_splits == 1:
        tl.store(out + offsets, result.to(out.dtype.element_ty), mask=real & (dims < VALUE_DIM))
    else:
        tl.store(parts + offsets, result, mask=real & (dims < VALUE_DIM))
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
    dims = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    index = row * num_splits + splits
    log_total = tl.load(log_totals + index, mask=splits < num_splits, other=float("-inf"))
    real = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + index[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    weights = tl.exp2(log_total - tl.max(log_total, axis=0))
    merged = tl.sum(part * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(out + row * DIM + dims, merged.to(out.dtype.element_ty), mask=dims < DIM)
