"""What prefill and decode share: one tile of query rows attending to a range of one sequence's paged keys.

A row is one query head of one token. A tile's rows all belong to one KV head, so its K and V are read once for the
whole group. The caller picks the rows and the range of keys; `attend` alone scores and masks them.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

MIN_DOT_SIZE = 16  # what `tl.dot` accepts on every side, in every dtype and supported version
LOG2_E = math.log2(math.e)  # folded into the scale, because the hardware's exponential is base 2


class Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def launch_options(q: Tensor, kv: Tensor, tilings: dict[tuple[int, int], Tiling]) -> dict[str, int]:
    """The compile-time arguments of an attention kernel. `tilings` is keyed by (bytes per element, padded head dim)."""
    _, _, num_kv_heads, page_size, dim = kv.shape
    block_dim = max(MIN_DOT_SIZE, triton.next_power_of_2(dim))
    tiling = tilings.get((q.element_size(), max(64, block_dim)))
    if tiling is None:
        raise ValueError(f"Triton attention has no tiling for {q.dtype} with a head dim of {dim}")
    return {
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": q.shape[1] // num_kv_heads,
        "PAGE_SIZE": page_size,
        "DIM": dim,
        "BLOCK_ROWS": tiling.rows,
        "BLOCK_KEYS": tiling.keys,
        "BLOCK_DIM": block_dim,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
    }


@triton.jit  # type: ignore[untyped-decorator]
def attend(
    query: tl.tensor,  # [rows, padded dim]
    positions: tl.tensor,  # [rows] the last key that each row may see
    kv: tl.tensor,
    kv_head: tl.tensor,
    page_ids: tl.tensor,  # the sequence's row of the page table
    start: tl.tensor,  # a multiple of BLOCK_KEYS
    end: tl.tensor,  # a multiple of BLOCK_KEYS, or past the position of every row that is kept
    scale_log2: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax over keys [start, end): the float32 result, and the log2 of each row's sum of weights.

    A row that sees no key gives zeros and a hugely negative logarithm, never NaN.
    """
    HEAD_SIZE: tl.constexpr = PAGE_SIZE * DIM
    V_OFFSET: tl.constexpr = NUM_KV_HEADS * HEAD_SIZE
    dims = tl.arange(0, query.shape[1])
    lanes = tl.arange(0, BLOCK_KEYS)
    head = kv + kv_head * HEAD_SIZE
    in_block = (lanes % PAGE_SIZE)[:, None] * DIM + dims[None, :]

    peak = tl.full([query.shape[0]], -1e30, tl.float32)
    total = tl.full([query.shape[0]], 0, tl.float32)
    result = tl.full(query.shape, 0, tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        keys = first + lanes
        if PAGE_SIZE >= BLOCK_KEYS:
            page = tl.load(page_ids + first // PAGE_SIZE).to(tl.int64)
            block = head + (page * (2 * V_OFFSET) + first % PAGE_SIZE * DIM) + in_block
        else:
            pages = tl.load(page_ids + keys // PAGE_SIZE, mask=keys < end, other=0).to(tl.int64)
            block = head + pages[:, None] * (2 * V_OFFSET) + in_block
        # Masking the scores is not enough: an unused slot may hold NaN, which a weight of zero does not remove.
        written = (keys < end)[:, None] & (dims < DIM)[None, :]
        k = tl.load(block, mask=written, other=0.0)
        v = tl.load(block + V_OFFSET, mask=written, other=0.0)

        # The default precision would round float32 to TF32's 10 bits. It has no effect on 16-bit operands.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale_log2
        scores = tl.where(keys[None, :] <= positions[:, None], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], peak + tl.log2(total)
