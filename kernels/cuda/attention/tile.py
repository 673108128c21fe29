"""What prefill and decode share: one tile of query rows attending to a range of one sequence's paged keys.

A row is one query head of one token. A tile's rows all belong to one KV head, so its K and V are read once for the
whole group. The caller picks the rows and the range of keys; `attend` alone scores and masks them.

Under MLA a key is the latent, which is also the value, and then a short *tail*, the RoPE part. The two are scored
separately, so 512 + 64 needs no padding, and the latent is loaded once for both QK and PV.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.fp8 import load_widened
from spillover.kernels.reference import AttentionSpec

MAX_HEAD_DIM = 256  # wider tilings have room for MLA's one latent, but not for both K and V
MIN_DOT_SIZE = tl.constexpr(16)  # what `tl.dot` accepts on every side, in every dtype and supported version
LOG2_E = tl.constexpr(1.4426950408889634)  # the hardware's exponential is base 2


class AttentionTiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def launch_options(
    q: Tensor, kv: Tensor, spec: AttentionSpec, tilings: dict[tuple[int, int], AttentionTiling]
) -> dict[str, Any]:
    """The compile-time arguments of an attention kernel. `tilings` is keyed by (bytes of `q`, padded value dim)."""
    _, num_planes, num_kv_heads, page_size, dim = kv.shape
    value_dim = spec.value_dim or dim
    tiling = tilings.get((q.element_size(), max(64, triton.next_power_of_2(value_dim))))
    if tiling is None or (num_planes == 2 and dim > MAX_HEAD_DIM):
        raise ValueError(f"Triton attention has no tiling for {q.dtype} with a head dim of {dim}")
    return {
        "NUM_PLANES": num_planes,
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": q.shape[1] // num_kv_heads,
        "PAGE_SIZE": page_size,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "WINDOW": spec.window,
        "SOFT_CAP": float(spec.soft_cap),
        "BLOCK_ROWS": tiling.rows,
        "BLOCK_KEYS": tiling.keys,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
    }


@triton.jit  # type: ignore[untyped-decorator]
def columns(SIZE: tl.constexpr) -> tl.tensor:
    """Column indices [1, SIZE], padded to a size that `tl.dot` accepts."""
    BLOCK: tl.constexpr = MIN_DOT_SIZE if SIZE < MIN_DOT_SIZE else triton.next_power_of_2(SIZE)
    return tl.arange(0, BLOCK)[None, :]


@triton.jit  # type: ignore[untyped-decorator]
def first_key(position: tl.tensor, WINDOW: tl.constexpr, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """The start of the first block of keys that a token sees."""
    return tl.maximum(position + 1 - WINDOW, 0) // BLOCK_KEYS * BLOCK_KEYS if WINDOW > 0 else 0


@triton.jit  # type: ignore[untyped-decorator]
def attend(
    queries: tl.tensor,  # [rows, 1] pointers
    real: tl.tensor,  # [rows, 1] False for padding rows
    positions: tl.tensor,  # [rows] the last key that each row may see
    kv: tl.tensor,
    kv_head: tl.tensor,
    page_ids: tl.tensor,  # the sequence's row of the page table
    start: tl.tensor,  # a multiple of BLOCK_KEYS
    end: tl.tensor,  # a multiple of BLOCK_KEYS, or past the position of every row that is kept
    scale: tl.tensor,
    NUM_PLANES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax over keys [start, end): the float32 result, and the log2 of each row's sum of weights.

    A row that sees no key gives zeros and a hugely negative logarithm, never NaN.
    """
    PLANE_SIZE: tl.constexpr = NUM_KV_HEADS * PAGE_SIZE * DIM
    dims = columns(VALUE_DIM)
    query = tl.load(queries + dims, mask=real & (dims < VALUE_DIM), other=0.0)
    if DIM > VALUE_DIM:
        tail = VALUE_DIM + columns(DIM - VALUE_DIM)
        query_tail = tl.load(queries + tail, mask=real & (tail < DIM), other=0.0)
    lanes = tl.arange(0, BLOCK_KEYS)
    head = kv + kv_head * (PAGE_SIZE * DIM)
    in_block = (lanes % PAGE_SIZE)[:, None] * DIM

    peak = tl.full([query.shape[0]], -1e30, tl.float32)
    total = tl.full([query.shape[0]], 0, tl.float32)
    result = tl.full(query.shape, 0, tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        keys = first + lanes
        if PAGE_SIZE >= BLOCK_KEYS:
            page = tl.load(page_ids + first // PAGE_SIZE).to(tl.int64)
            block = head + (page * (NUM_PLANES * PLANE_SIZE) + first % PAGE_SIZE * DIM)
        else:
            pages = tl.load(page_ids + keys // PAGE_SIZE, mask=keys < end, other=0).to(tl.int64)
            block = head + pages[:, None] * (NUM_PLANES * PLANE_SIZE)
        # Masking the scores is not enough: an unused slot may hold NaN, which a weight of zero does not remove.
        written = (keys < end)[:, None]
        k = load_widened(block + (in_block + dims), written & (dims < VALUE_DIM), query.dtype)
        v = k
        if NUM_PLANES == 2:
            v = load_widened(block + (in_block + dims) + PLANE_SIZE, written & (dims < VALUE_DIM), query.dtype)

        # The default precision would round float32 to TF32's 10 bits. It has no effect on 16-bit operands.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if DIM > VALUE_DIM:
            k_tail = load_widened(block + (in_block + tail), written & (tail < DIM), query.dtype)
            scores = tl.dot(query_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores = _logits(scores, scale, keys[None, :], positions[:, None], WINDOW, SOFT_CAP)

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], peak + tl.log2(total)


@triton.jit  # type: ignore[untyped-decorator]
def _logits(
    scores: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> tl.tensor:
    """Returns the scores scaled, soft-capped and masked, and converted to base 2."""
    if SOFT_CAP > 0:
        # tanh(x) = 1 - 2 / (exp(2x) + 1). The hardware's tanh has 11 good bits, too few once multiplied by the cap.
        scores = (1 - 2 / (tl.exp2(scores * (scale * (2 * LOG2_E / SOFT_CAP))) + 1)) * (SOFT_CAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    seen = keys <= positions
    if WINDOW > 0:
        seen &= keys > positions - WINDOW
    return tl.where(seen, scores, float("-inf"))
