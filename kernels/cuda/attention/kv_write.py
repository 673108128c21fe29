"""RoPE and the KV write in one launch: rotates a step's queries in place, and its keys on their way into the pool."""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.fp8 import as_bits, store_rounded
from spillover.kernels.types import KVScales, pool_strides

MAX_BLOCK_HEADS = 8
NUM_WARPS = 2  # gives each thread 16 bytes of a block of 8 half-heads, at a head dim of 128 in 16 bits


def rope_and_write_kv(
    q: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    positions: Tensor | None,
    cos_sin: Tensor | None,
    kv: Tensor,
    slots: Tensor,
    scales: KVScales | None = None,
) -> None:
    """With None for `q`, `positions` and `cos_sin`, it only writes. `k` is left as it is."""
    if cos_sin is not None and cos_sin.shape[1] == 0:  # The model has no RoPE.
        q = positions = cos_sin = None
    _, _, num_kv_heads, page_size, dim = kv.shape
    plane_stride, head_stride = pool_strides(kv)
    num_heads = 0 if q is None else q.shape[1]
    block_heads = min(MAX_BLOCK_HEADS, triton.next_power_of_2(num_kv_heads))
    _rope_and_write_kv[len(slots), triton.cdiv(num_kv_heads, block_heads) + triton.cdiv(num_heads, MAX_BLOCK_HEADS)](
        q,
        k,
        v,
        positions,
        cos_sin,
        as_bits(kv),
        slots,
        *(0 if x is None else x.stride(0) for x in (q, k, v)),
        *(scales or (None, None)),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        PAGE_SIZE=page_size,
        PLANE_STRIDE=plane_stride,
        HEAD_STRIDE=head_stride,
        DIM=dim,
        Q_DIM=0 if q is None else q.shape[2],
        ROPE_DIM=0 if cos_sin is None else cos_sin.shape[1],
        BLOCK_HEADS=MAX_BLOCK_HEADS,
        BLOCK_KV_HEADS=block_heads,
        num_warps=NUM_WARPS,
    )


def rope(x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    """Only rotates, for a layer that writes no KV."""
    num_tokens, num_heads, dim = x.shape
    sizes = num_heads, dim, cos_sin.shape[1], MAX_BLOCK_HEADS
    grid = num_tokens, triton.cdiv(num_heads, MAX_BLOCK_HEADS)
    _rope[grid](x, positions, cos_sin, x.stride(0), *sizes, num_warps=NUM_WARPS)


@triton.jit(do_not_specialize_on_alignment=["positions"])  # type: ignore[untyped-decorator]
def _rope(
    x: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROPE_DIM
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    values = x + token * stride + heads * DIM + (DIM - ROPE_DIM)
    _rotate(values, values, heads < NUM_HEADS, None, angles, ROPE_DIM // 2)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])  # type: ignore[untyped-decorator]
def _rope_and_write_kv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLANE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    Q_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
) -> None:
    """A token's first programs take a block of KV heads each, and the others a block of query heads."""
    NUM_PLANES: tl.constexpr = 1 if v is None else 2
    PLAIN_DIM: tl.constexpr = DIM - ROPE_DIM
    KV_BLOCKS: tl.constexpr = (NUM_KV_HEADS + BLOCK_KV_HEADS - 1) // BLOCK_KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    if ROPE_DIM > 0:
        angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROPE_DIM

    if block < KV_BLOCKS:
        kv_heads = (block * BLOCK_KV_HEADS + tl.arange(0, BLOCK_KV_HEADS))[:, None]
        real = kv_heads < NUM_KV_HEADS
        slot = tl.load(slots + token).to(tl.int64)
        page = kv + slot // PAGE_SIZE * (NUM_PLANES * PLANE_STRIDE)
        target = page + (kv_heads * HEAD_STRIDE + slot % PAGE_SIZE * DIM)
        keys = k + token * k_stride + kv_heads * DIM
        if PLAIN_DIM > 0:
            _move(keys, target, real, k_scale, PLAIN_DIM)
        if ROPE_DIM > 0:
            _rotate(keys + PLAIN_DIM, target + PLAIN_DIM, real, k_scale, angles, ROPE_DIM // 2)
        if v is not None:
            _move(v + token * v_stride + kv_heads * DIM, target + PLANE_STRIDE, real, v_scale, DIM)
    elif NUM_HEADS > 0:
        heads = ((block - KV_BLOCKS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        queries = q + token * q_stride + heads * Q_DIM + (Q_DIM - ROPE_DIM)
        _rotate(queries, queries, heads < NUM_HEADS, None, angles, ROPE_DIM // 2)


@triton.jit  # type: ignore[untyped-decorator]
def _move(source: tl.tensor, target: tl.tensor, real: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr) -> None:
    """`source`, `target` and `real` are [heads, 1]."""
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask = real & (dims < SIZE)
    store_rounded(target + dims, _divided(tl.load(source + dims, mask=mask), scale), mask)


@triton.jit  # type: ignore[untyped-decorator]
def _rotate(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, scale: tl.tensor, angles: tl.tensor, HALF: tl.constexpr
) -> None:
    """As `_move`, with RoPE. It rounds to the source's dtype first, so an FP8 pool gets what unfused kernels write."""
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    mask = real & (dims < HALF)
    cos = tl.load(angles + dims, mask=dims < HALF)
    sin = tl.load(angles + HALF + dims, mask=dims < HALF)
    first = tl.load(source + dims, mask=mask)
    second = tl.load(source + HALF + dims, mask=mask)
    store_rounded(target + dims, _divided((first * cos - second * sin).to(first.dtype), scale), mask)
    store_rounded(target + HALF + dims, _divided((second * cos + first * sin).to(first.dtype), scale), mask)


@triton.jit  # type: ignore[untyped-decorator]
def _divided(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """With None for `scale` it compiles to nothing. Triton's own `/` is approximate, and would misplace FP8's ties."""
    if scale is not None:
        values = tl.math.div_rn(values.to(tl.float32), scale)
    return values
