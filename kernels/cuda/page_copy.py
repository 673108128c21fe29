"""Copies whole pages between pools, changing the layout on the way, with no staging buffer.

Both layouts keep a *run*, the [token, dim] of one head's K or V in one layer, contiguous, so one kernel serves every
direction. It addresses the host pool directly: Triton's launcher asks the driver for each pointer's device address,
which memory has once it is registered with `cudaHostRegister`, and raises ValueError for any other CPU tensor.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.fp8 import as_bits

TILE_BYTES = 16 * 1024
NUM_WARPS = 8
# PCIe, not the SMs, limits a host copy. This many tiles in flight cover 50 GB/s at 5 microseconds a round trip, and
# leave the rest of the GPU to the forward pass.
NUM_HOST_PROGRAMS = 16
CLONE_PROGRAMS_PER_SM = 4


def in_host_order(device_kv: Tensor) -> Tensor:
    return device_kv.permute(3, 1, 0, 2, 4, 5)


def copy_pages(source: Tensor, target: Tensor, source_pages: Tensor, target_pages: Tensor, max_programs: int) -> None:
    """Both pools are indexed [head, page, layer, K/V, token, dim]."""
    num_heads, _, num_layers, num_planes, page_size, dim = source.shape
    num_runs = len(source_pages) * num_heads * num_layers * num_planes
    if num_runs == 0:
        return
    run_size = page_size * dim
    tile_size = TILE_BYTES // source.element_size()
    block = min(tile_size, triton.next_power_of_2(run_size))
    block_runs = tile_size // block
    # Triton vectorises only if it knows that strides divide by 16 elements, and the host pool's trailer can break that.
    # Passing strides in multiples of a compile-time unit tells it what does divide them.
    strides = source.stride()[:4] + target.stride()[:4]
    unit = math.gcd(16, *strides)
    _copy_runs[(min(max_programs, triton.cdiv(num_runs, block_runs)),)](
        as_bits(source),
        as_bits(target),
        source_pages,
        target_pages,
        num_runs,
        num_layers,
        *(stride // unit for stride in strides),
        STRIDE_UNIT=unit,
        NUM_HEADS=num_heads,
        NUM_PLANES=num_planes,
        RUN_SIZE=run_size,
        BLOCK_RUNS=block_runs,
        BLOCK=block,
        num_warps=NUM_WARPS,
    )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_runs", "num_layers"], do_not_specialize_on_alignment=["source_pages", "target_pages"]
)
def _copy_runs(
    source: tl.tensor,
    target: tl.tensor,
    source_pages: tl.tensor,
    target_pages: tl.tensor,
    num_runs: tl.tensor,
    num_layers: tl.tensor,
    source_head_stride: tl.tensor,
    source_page_stride: tl.tensor,
    source_layer_stride: tl.tensor,
    source_plane_stride: tl.tensor,
    target_head_stride: tl.tensor,
    target_page_stride: tl.tensor,
    target_layer_stride: tl.tensor,
    target_plane_stride: tl.tensor,
    STRIDE_UNIT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_PLANES: tl.constexpr,
    RUN_SIZE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for first_run in range(tl.program_id(0) * BLOCK_RUNS, num_runs, tl.num_programs(0) * BLOCK_RUNS):
        # Runs are numbered as the host lays out a page, so that neighbouring programs touch neighbouring host memory.
        runs = first_run + tl.arange(0, BLOCK_RUNS)
        real = runs < num_runs
        plane = (runs % NUM_PLANES).to(tl.int64)
        layer = (runs // NUM_PLANES % num_layers).to(tl.int64)
        head = (runs // (NUM_PLANES * num_layers) % NUM_HEADS).to(tl.int64)
        pair = runs // (NUM_PLANES * num_layers * NUM_HEADS)

        source_page = tl.load(source_pages + pair, mask=real, other=0).to(tl.int64)
        target_page = tl.load(target_pages + pair, mask=real, other=0).to(tl.int64)
        in_source = head * source_head_stride + layer * source_layer_stride + plane * source_plane_stride
        in_target = head * target_head_stride + layer * target_layer_stride + plane * target_plane_stride
        source_runs = source + (source_page * source_page_stride + in_source) * STRIDE_UNIT
        target_runs = target + (target_page * target_page_stride + in_target) * STRIDE_UNIT

        for first_column in range(0, RUN_SIZE, BLOCK):
            columns = (first_column + tl.arange(0, BLOCK))[None, :]
            mask = real[:, None] & (columns < RUN_SIZE)
            tl.store(target_runs[:, None] + columns, tl.load(source_runs[:, None] + columns, mask=mask), mask=mask)
