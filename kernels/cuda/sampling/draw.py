"""Draws each row's token from its blocks' summaries.

Top-k and top-p keep a prefix of the ranking, so the Gumbel scores' argmax is the answer if it lies in that prefix.
To know, it is enough to count and weigh the tokens that rank before it. If it lies outside, so does every later token,
and the argmax of those before it is tried next. That takes 1 + ln(1 / top_p) rounds on average.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.sampling.blocks import (
    ARGMAX_LOGIT,
    BLOCK,
    INFINITY,
    LARGEST,
    MASS,
    MAX_GUMBEL,
    MAX_LOGIT,
    add_masses,
    first_largest,
    gumbel_noise,
    is_before,
    read_field,
    read_logits,
    read_row,
    summarise,
)
from spillover.kernels.sampling import RowSampling, pack_rows
from spillover.kernels.upload import upload

# The blocks that are read at once. Weighing may need all of a row's, and the argmax needs a few.
_WEIGHED, _SEARCHED = tl.constexpr(32), tl.constexpr(8)
_ROUNDING = tl.constexpr(1e-3)  # more than a Gumbel score can differ from its summary's


def sample(logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
    logits, packed = logits.contiguous(), upload(pack_rows(rows, logits.shape[1]), logits.device)
    summaries = summarise(logits, packed)
    width = summaries.shape[2]
    lists, tokens = (logits.new_empty(shape, dtype=torch.int32) for shape in ((len(rows), width), (len(rows),)))
    # Without a limit on registers, ptxas spills to fit one more program on an SM.
    _draw[(len(rows),)](logits, packed, summaries, lists, tokens, logits.shape[1], width, num_warps=8, maxnreg=255)
    return tokens


@triton.jit  # type: ignore[untyped-decorator]
def _draw(
    logits: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    stream, temperature, top_k, top_p, min_p = read_row(rows)
    maxes = read_field(summaries, MAX_LOGIT, VOCAB, WIDTH)
    top, top_block = first_largest(maxes, tl.arange(0, WIDTH))
    if temperature > 0:
        inv_temperature, listed = 1 / temperature, lists + tl.program_id(0) * WIDTH
        shifts = (maxes - top) * inv_temperature
        # The candidates are the tokens that rank before `token`, whose logit is `value`. At first `token` is a
        # sentinel id past the vocabulary, and `value` is min-p's threshold.
        value, token = tl.maximum(top + temperature * tl.log(min_p), -LARGEST), tl.full([], VOCAB, tl.int32)
        total = add_masses(read_field(summaries, MASS, VOCAB, WIDTH) * tl.exp(shifts), None)
        if top_k < VOCAB:
            cut = _find_cut(logits, maxes, listed, top, top_k, VOCAB)
            num_above, mass_above = _weigh(logits, maxes, listed, top, inv_temperature, cut, 0, VOCAB)
            total = mass_above + (top_k - num_above) * tl.exp((cut - top) * inv_temperature)
            value = tl.maximum(value, cut)

        is_outside = temperature > 0
        while is_outside:
            # A block matters only if it has a candidate, and its Gumbel score is as high as any known candidate's.
            gumbel_scores = read_field(summaries, MAX_GUMBEL, VOCAB, WIDTH) + shifts
            is_candidate = read_field(summaries, ARGMAX_LOGIT, VOCAB, WIDTH) > value
            to_beat = tl.max(tl.where(is_candidate, gumbel_scores, -INFINITY))
            matters = (maxes >= value) & (gumbel_scores >= to_beat - _ROUNDING)
            token = _gumbel_argmax(logits, matters, listed, top, inv_temperature, stream, value, token, VOCAB)
            value = read_logits(logits, token, VOCAB)
            is_outside = (top_k < VOCAB) | (top_p < 1)
            if is_outside:
                count, mass = _weigh(logits, maxes, listed, top, inv_temperature, value, token, VOCAB)
                is_outside = (count >= top_k) | ((top_p < 1) & (count > 0) & (mass >= top_p * total))
    else:
        in_block = top_block * BLOCK + tl.arange(0, BLOCK)
        value, token = first_largest(read_logits(logits, in_block, VOCAB), in_block)
    tl.store(out + tl.program_id(0), token)


@triton.jit  # type: ignore[untyped-decorator]
def _find_cut(
    logits: tl.tensor, maxes: tl.tensor, listed: tl.tensor, top: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """A value that at least `top_k` logits reach and at most `top_k` exceed, found by bisecting a float's bits."""
    FINEST: tl.constexpr = 1 << (23 - logits.dtype.element_ty.fp_mantissa_width)
    bits, step = tl.full([], -(2**31), tl.int64), tl.full([], 2**31, tl.int64)
    while step >= FINEST:
        trial = _signed_float(bits + step)
        count = tl.sum((maxes >= trial).to(tl.int32))
        if (count > 0) & (count <= top_k):  # Otherwise the maxes settle it, so at most `top_k` blocks are ever read.
            count, _ = _weigh(logits, maxes, listed, top, 1.0, trial, VOCAB, VOCAB)
        bits = tl.where(count >= top_k, bits + step, bits)
        step = tl.where(count == top_k, 0, step // 2)
    return _signed_float(bits)


@triton.jit  # type: ignore[untyped-decorator]
def _signed_float(bits: tl.tensor) -> tl.tensor:
    size = tl.abs(bits).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(bits < 0, -size, size)


@triton.jit  # type: ignore[untyped-decorator]
def _weigh(
    logits: tl.tensor,
    maxes: tl.tensor,
    listed: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    value: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the tokens that rank before `token`."""
    num_listed = _list_blocks(maxes >= value, listed)
    counts, masses = tl.zeros([_WEIGHED, BLOCK], tl.int32), tl.zeros([_WEIGHED, BLOCK], tl.float32)
    for first in range(0, num_listed, _WEIGHED):
        tokens = _listed_tokens(listed, first + tl.arange(0, _WEIGHED), num_listed, VOCAB)
        values = read_logits(logits, tokens, VOCAB)
        counts += is_before(values, tokens, value, token).to(tl.int32)
        masses += tl.where(is_before(values, tokens, value, token), tl.exp((values - top) * inv_temperature), 0.0)
    return tl.sum(counts), add_masses(masses, None)


@triton.jit  # type: ignore[untyped-decorator]
def _gumbel_argmax(
    logits: tl.tensor,
    matters: tl.tensor,
    listed: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    stream: tl.tensor,
    value: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The token with the highest Gumbel score, of those that rank before `token`, in the blocks that matter."""
    num_listed = _list_blocks(matters, listed)
    best, winner = tl.full([], -INFINITY, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, num_listed, _SEARCHED):
        tokens = _listed_tokens(listed, first + tl.arange(0, _SEARCHED), num_listed, VOCAB)
        values = read_logits(logits, tokens, VOCAB)
        gumbel_scores = (values - top) * inv_temperature + gumbel_noise(stream, tokens)
        gumbel_scores = tl.where(is_before(values, tokens, value, token), gumbel_scores, -INFINITY)
        highest, argmax = first_largest(gumbel_scores, tokens)
        best, winner = tl.maximum(best, highest), tl.where(highest > best, argmax, winner)
    return winner


@triton.jit  # type: ignore[untyped-decorator]
def _list_blocks(is_wanted: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Writes the wanted blocks' numbers to `listed`, for all the program's threads to read, and returns how many."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, is_wanted.shape[0]), mask=is_wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit  # type: ignore[untyped-decorator]
def _listed_tokens(listed: tl.tensor, places: tl.tensor, num_listed: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """[places, BLOCK]. A place past the list's end has tokens past the vocabulary's."""
    blocks = tl.load(listed + places, mask=places < num_listed, other=VOCAB // BLOCK + 1)
    return blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
