"""The short convolution, in two passes that add in the same order. So its bits depend on neither batch nor chunk.

`_convolve_all` takes the prefills' tokens as if they were one sequence, which is right but for each sequence's first
few. `_convolve_starts` then computes those from the state, and updates the state. A decode needs only the second.
"""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.recurrent.shared import BATCH_TENSORS, row_starts, state_arguments
from spillover.kernels.recurrent import StateArray, StateBatch

BLOCK_TOKENS, BLOCK_CHANNELS = 16, 128


def short_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch) -> Tensor:
    out, (num_tokens, channels), num_seqs = x.new_empty(x.shape), x.shape, len(batch.sources)
    num_blocks, sizes = triton.cdiv(channels, BLOCK_CHANNELS), {"CHANNELS": channels, "BLOCK": BLOCK_CHANNELS}
    if batch.num_decodes < num_seqs:
        _convolve_all[triton.cdiv(num_tokens - batch.num_decodes, BLOCK_TOKENS), num_blocks](
            x, weight, bias, out, x.stride(0), batch.num_decodes, num_tokens, state.width, BLOCK_TOKENS, **sizes
        )
    _convolve_starts[num_seqs, num_blocks](x, weight, bias, out, x.stride(0), **state_arguments(state, batch), **sizes)
    return out


@triton.jit(do_not_specialize=["start", "end"])  # type: ignore[untyped-decorator]
def _convolve_all(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens = (start + tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = channels < CHANNELS
    inside = (tokens >= start + WIDTH) & (tokens < end) & real
    sums = tl.zeros([BLOCK_TOKENS, BLOCK], tl.float32)
    for tap in tl.static_range(WIDTH + 1):
        inputs = tl.load(x + (tokens + (tap - WIDTH)) * x_stride + channels, mask=inside, other=0.0).to(tl.float32)
        sums = tl.fma(inputs, tl.load(weight + channels * (WIDTH + 1) + tap, mask=real, other=0.0), sums)
    tl.store(out + tokens * CHANNELS + channels, _activate(sums, bias, channels, real), mask=inside)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["x_stride"], do_not_specialize_on_alignment=BATCH_TENSORS
)
def _convolve_starts(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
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
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A thread has one channel. It shifts that row oldest first, so the target may be the source."""
    seq, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(query_starts + seq).to(tl.int64), tl.load(query_starts + seq + 1).to(tl.int64)
    real, columns = channels < CHANNELS, x + channels
    source = pool + row_starts(parts, offsets, sources + seq * NUM_PARTS, channels, real, PAGE_STRIDE, ALIGNMENT)
    target = pool + row_starts(parts, offsets, targets + seq * NUM_PARTS, channels, real, PAGE_STRIDE, ALIGNMENT)
    for token in range(start, tl.minimum(start + WIDTH, end)):
        sums = tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(WIDTH + 1):
            inputs = _inputs(columns, x_stride, source + WIDTH, token + (tap - WIDTH), start, real)
            sums = tl.fma(inputs, tl.load(weight + channels * (WIDTH + 1) + tap, mask=real, other=0.0), sums)
        tl.store(out + token * CHANNELS + channels, _activate(sums, bias, channels, real), mask=real)
    for tap in tl.static_range(WIDTH):
        tl.store(target + tap, _inputs(columns, x_stride, source + WIDTH, end + (tap - WIDTH), start, real), mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def _inputs(
    columns: tl.tensor, stride: tl.tensor, row_ends: tl.tensor, token: tl.tensor, start: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """One token's channels in float32. A token before `start` comes from the state's rows."""
    if token < start:
        inputs = tl.load(row_ends + (token - start), mask=real, other=0.0)
    else:
        inputs = tl.load(columns + token * stride, mask=real, other=0.0).to(tl.float32)
    return inputs


@triton.jit  # type: ignore[untyped-decorator]
def _activate(sums: tl.tensor, bias: tl.tensor, channels: tl.tensor, real: tl.tensor) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + channels, mask=real, other=0.0)
    return sums * tl.sigmoid(sums)
