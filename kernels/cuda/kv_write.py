"""Scatters a step's keys and values into their slots of one layer of the device pool."""

import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK = 1024  # 16 bytes a thread in a 16-bit dtype


def write_kv(k: Tensor, v: Tensor, kv: Tensor, slots: Tensor) -> None:
    _, _, num_heads, page_size, dim = kv.shape
    block = min(MAX_BLOCK, triton.next_power_of_2(num_heads * dim))
    _write_kv[len(slots), triton.cdiv(num_heads * dim, block)](
        k, v, kv, slots, k.stride(0), v.stride(0), NUM_HEADS=num_heads, PAGE_SIZE=page_size, DIM=dim, BLOCK=block
    )


@triton.jit(do_not_specialize_on_alignment=["slots"])  # type: ignore[untyped-decorator]
def _write_kv(
    k: tl.tensor,
    v: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    HEAD_SIZE: tl.constexpr = PAGE_SIZE * DIM
    V_OFFSET: tl.constexpr = NUM_HEADS * HEAD_SIZE
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)  # into the token's [heads, dim], flattened
    real = columns < NUM_HEADS * DIM
    slot = tl.load(slots + token).to(tl.int64)
    in_page = columns // DIM * HEAD_SIZE + slot % PAGE_SIZE * DIM + columns % DIM
    target = kv + slot // PAGE_SIZE * (2 * V_OFFSET) + in_page
    tl.store(target, tl.load(k + token * k_stride + columns, mask=real), mask=real)
    tl.store(target + V_OFFSET, tl.load(v + token * v_stride + columns, mask=real), mask=real)
