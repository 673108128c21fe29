"""MLA's absorbed attention over each token's chosen rows.

No two tokens share their keys, so a tile is the heads of one token. A small batch would leave most of the card idle, so
its keys are split, and a second kernel merges the parts. Results that must not depend on the batch are never split.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention.tiles import LOG2_E, NO_KEYS, columns
from spillover.kernels.cuda.attention.tilings import LayerKind, choose_tilings
from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.fp8 import load_widened
from spillover.kernels.types import AttentionSpec

_MAX_SPLITS = 16


def sparse_attention(
    q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec, card: Card, is_batch_invariant: bool
) -> Tensor:
    (num_tokens, num_heads, dim), top_k, value_dim = q.shape, choice.shape[1], spec.value_dim
    # Only the addresses differ from those of dense MLA, so its tilings serve.
    tilings = choose_tilings(card, q.dtype, LayerKind.of(q, kv, spec)._replace(dim=dim))
    tiling = tilings.decode if num_heads <= tilings.decode.rows else tilings.prefill
    head_blocks = triton.cdiv(num_heads, tiling.rows)
    most_splits = 1 if is_batch_invariant else min(_MAX_SPLITS, triton.cdiv(top_k, tiling.keys))
    num_splits = max(1, min(most_splits, card.num_sms // (num_tokens * head_blocks)))

    out = q.new_empty(num_tokens, num_heads, value_dim)
    num_parts = num_tokens * num_heads * num_splits if num_splits > 1 else 1
    parts, lse = q.new_empty(num_parts, value_dim, dtype=torch.float32), q.new_empty(num_parts, dtype=torch.float32)
    k_scale, v_scale = spec.kv_scales or (1.0, 1.0)
    _attend[num_tokens * head_blocks, num_splits](
        q, kv, choice, out, parts, lse, q.stride(0), spec.scale * k_scale, v_scale,
        top_k, num_heads, dim, value_dim, kv.shape[4], tiling.rows, tiling.keys,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
    if num_splits > 1:
        _merge[num_tokens * num_heads,](parts, lse, out, num_splits, value_dim, _MAX_SPLITS)
    return out


@triton.jit(do_not_specialize_on_alignment=["choice"])  # type: ignore[untyped-decorator]
def _attend(
    q: tl.tensor,
    kv: tl.tensor,
    choice: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [tokens, heads, splits, value dim]
    lse: tl.tensor,  # [tokens, heads, splits]: the log-sum-exp of each part's scores, in base 2
    q_stride: tl.tensor,
    scale: tl.tensor,  # of the scores, with the keys' own scale in it
    v_scale: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, num_splits = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.num_programs(1)
    heads = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    real, dims, tail = heads < NUM_HEADS, columns(VALUE_DIM), VALUE_DIM + columns(DIM - VALUE_DIM)
    queries = q + token * q_stride + heads * DIM
    query = tl.load(queries + dims, mask=real & (dims < VALUE_DIM), other=0.0)
    query_tail = tl.load(queries + tail, mask=real & (tail < DIM), other=0.0)

    chosen, places = choice + token * TOP_K, tl.arange(0, triton.next_power_of_2(TOP_K))
    count = tl.sum((tl.load(chosen + places, mask=places < TOP_K, other=-1) >= 0).to(tl.int32))
    span = tl.cdiv(count, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    start = tl.program_id(1) * span
    end = tl.minimum(start + span, count)

    lanes = tl.arange(0, BLOCK_KEYS)
    row_max = tl.full([BLOCK_HEADS], NO_KEYS, tl.float32)
    total = tl.full([BLOCK_HEADS], 0, tl.float32)
    result = tl.full(query.shape, 0, tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        is_key = first + lanes < end
        slots = tl.load(chosen + first + lanes, mask=is_key, other=0).to(tl.int64)
        keys = kv + slots[:, None] * ROW_SIZE + (ROW_SIZE - DIM)
        latents = load_widened(keys + dims, is_key[:, None] & (dims < VALUE_DIM), query.dtype)
        k_tail = load_widened(keys + tail, is_key[:, None] & (tail < DIM), query.dtype)
        values = latents
        if kv.dtype.element_ty != query.dtype:  # As in `attention/tiles.py`, FP8 is pipelined only if loaded twice.
            values = load_widened(keys + dims, (lanes < end - first)[:, None] & (dims < VALUE_DIM), query.dtype)
        scores = tl.dot(query, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(query_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores = tl.where(is_key[None, :], scores * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        total = total * decay + tl.sum(weights, axis=1)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        row_max = new_max

    # A split with no keys has no weight in the merge, but a token with none is NaN.
    total = tl.where(count == 0, float("nan"), tl.where(total == 0, 1.0, total))[:, None]
    result *= v_scale / total
    index = (token * NUM_HEADS + heads) * num_splits + tl.program_id(1)
    if num_splits == 1:
        tl.store(out + index * VALUE_DIM + dims, result.to(out.dtype.element_ty), mask=real & (dims < VALUE_DIM))
    else:
        tl.store(parts + index * VALUE_DIM + dims, result, mask=real & (dims < VALUE_DIM))
        tl.store(lse + index, row_max[:, None] + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["num_splits"])  # type: ignore[untyped-decorator]
def _merge(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, num_splits: tl.tensor, DIM: tl.constexpr, MAX_SPLITS: tl.constexpr
) -> None:
    """Averages the parts of one head of one token, each weighted by its share of the softmax's denominator."""
    splits, dims = tl.arange(0, MAX_SPLITS)[:, None], columns(DIM)
    index, real = tl.program_id(0) * num_splits + splits, splits < num_splits
    part_lse = tl.load(lse + index, mask=real, other=float("-inf"))
    weights = tl.exp2(part_lse - tl.max(part_lse))
    values = tl.load(parts + index * DIM + dims, mask=real & (dims < DIM), other=0.0)
    result = tl.sum(values * weights, axis=0, keep_dims=True) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * DIM + dims, result.to(out.dtype.element_ty), mask=dims < DIM)
