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
    MAX_LOGIT,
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
    blocks, maxes = tl.arange(0, WIDTH), read_field(summaries, MAX_LOGIT, VOCAB, WIDTH)
    top = tl.max(maxes)
    lse = tl.log(tl.sum(read_field(summaries, MASS, VOCAB, WIDTH) * tl.exp(maxes - top)))
    lse = tl.where(tl.abs(top) < LARGEST, lse, float("nan"))  # The logits were clamped, but NaN must show.
    out += tl.program_id(0) * (1 + 2 * num_top)
    _store(out, read_logits(logits, tl.load(chosen + tl.program_id(0)), VOCAB) - top - lse)

    value, token = tl.full([], INFINITY, tl.float32), tl.full([], 0, tl.int32)
    for place in range(num_top):  # A block's max is that of its tokens that have yet to be listed.
        _, block = first_largest(maxes, blocks)
        tokens = block * BLOCK + tl.arange(0, BLOCK)
        values = read_logits(logits, tokens, VOCAB)
        values = tl.where(is_before(values, tokens, value, token + 1), -INFINITY, values)
        value, token = first_largest(values, tokens)
        maxes = tl.where(blocks == block, tl.max(tl.where(tokens == token, -INFINITY, values)), maxes)
        tl.store(out + 1 + 2 * place, token)
        _store(out + 2 + 2 * place, value - top - lse)


@triton.jit  # type: ignore[untyped-decorator]
def _store(target: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(target, tl.where(logprob < _LOWEST_LOGPROB, _LOWEST_LOGPROB, logprob).to(tl.int32, bitcast=True))
