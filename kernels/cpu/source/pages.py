"""The KV write and the page copies. They only move bytes."""

from typing import Any

from numba import types
from numba.core import cgutils

from spillover.kernels.cpu.source.jit import Bytes, Floats, Ints, kernel, primitive
from spillover.kernels.cpu.source.team import Team, reject, tasks


@primitive
def _copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memmove(builder, *args, itemsize=target.dtype.bitwidth // 8)

    return types.none(target, target, types.int64), emit


@kernel
def write_kv(
    team: Team,
    k: Floats,
    k_stride: int,
    v: Floats,
    v_stride: int,
    slots: Ints,
    tokens: int,
    kv: Floats,
    plane_stride: int,
    head_stride: int,
    num_pages: int,
    planes: int,  # 1 under MLA, which has no `v`
    heads: int,
    page_size: int,
    dim: int,
) -> None:
    for token in range(tokens):
        page, offset = slots[token] // page_size, slots[token] % page_size
        if not 0 <= page < num_pages:
            reject(team)
            return
        for head in range(heads):
            key = kv + (page * planes * plane_stride + head * head_stride + offset * dim)
            _copy(key, k + (token * k_stride + head * dim), dim)
            if planes == 2:
                _copy(key + plane_stride, v + (token * v_stride + head * dim), dim)


@kernel
def copy_pages(
    team: Team,
    count: int,
    layers: int,
    planes: int,
    heads: int,
    run_bytes: int,
    source: Bytes,
    source_pages: Ints,
    source_capacity: int,
    source_layer_stride: int,
    source_page_stride: int,
    source_kv_stride: int,
    source_head_stride: int,
    target: Bytes,
    target_pages: Ints,
    target_capacity: int,
    target_layer_stride: int,
    target_page_stride: int,
    target_kv_stride: int,
    target_head_stride: int,
) -> None:
    """Copies between pools [layer, page, K/V, head] of contiguous runs. Copies nothing if a page id is out of range."""
    for i in range(count):
        if not (0 <= source_pages[i] < source_capacity and 0 <= target_pages[i] < target_capacity):
            reject(team)
            return
    for task in tasks(team, count * heads):
        i, head = task // heads, task % heads
        read = source + (source_pages[i] * source_page_stride + head * source_head_stride)
        write = target + (target_pages[i] * target_page_stride + head * target_head_stride)
        for _ in range(layers):
            for plane in range(planes):
                _copy(write + plane * target_kv_stride, read + plane * source_kv_stride, run_bytes)
            read, write = read + source_layer_stride, write + target_layer_stride
