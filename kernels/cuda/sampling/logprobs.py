"""Log-probabilities from the blocks' summaries. Each of the likeliest tokens costs one read of one block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.sampling.blocks import (
    BLOCK,
    INFINITY,
    LARGEST,
    MASS,
    PEAK,
    first_largest,
    is_before,
    read_field,
    read_logits,
    summarise,
)
from spillover.kernels.sampling import LOWEST_LOGPROB

_LOWEST_LOGPROB = tl.constexpr(LOWEST_LOGPROB)


def logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    logits, out = logits.contiguous(), logits.new_empty(len(logits), 1 + 2 * num_top, dtype=torch.int32)
    summaries = summarise(logits, None)
    _logprobs[(len(logits),)](
        logits, summaries, tokens.int().contiguous(), out, num_top, VOCAB=logits.shape[1], WIDTH=summaries.shape[2]
    )
    return out


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_top"], do_not_specialize_on_alignment=["chosen"]
)
def _logprobs(
    logits: tl.tensor,
    summaries: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    num_top: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks, peaks = tl.arange(0, WIDTH), read_field(summaries, PEAK, VOCAB, WIDTH)
    top = tl.max(peaks)
    log_total = tl.log(tl.sum(read_field(summaries, MASS, VOCAB, WIDTH) * tl.exp(peaks - top)))
    log_total = tl.where(tl.abs(top) < LARGEST, log_total, float("nan"))  # The logits were clamped, but NaN must show.
    out += tl.program_id(0) * (1 + 2 * num_top)
    _store(out, read_logits(logits, tl.load(chosen + tl.program_id(0)), VOCAB) - top - log_total)

    value, token = tl.full([], INFINITY, tl.float32), tl.full([], 0, tl.int32)
    for place in range(num_top):  # A block's peak is that of its tokens that have yet to be listed.
        _, block = first_largest(peaks, blocks)
        tokens = block * BLOCK + tl.arange(0, BLOCK)
        values = read_logits(logits, tokens, VOCAB)
        values = tl.where(is_before(values, tokens, value, token + 1), -INFINITY, values)
        value, token = first_largest(values, tokens)
        peaks = tl.where(blocks == block, tl.max(tl.where(tokens == token, -INFINITY, values)), peaks)
        tl.store(out + 1 + 2 * place, token)
        _store(out + 2 + 2 * place, value - top - log_total)


@triton.jit  # type: ignore[untyped-decorator]
def _store(target: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(target, tl.where(logprob < _LOWEST_LOGPROB, _LOWEST_LOGPROB, logprob).to(tl.int32, bitcast=True))
