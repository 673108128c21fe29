"""The indexer's scores, its choice of the best, and the gathering of the chosen rows for attention.

A head's product is one chain of multiply-adds, and the heads are added by a fixed tree. So a score's bits depend on its
query and its key alone.
"""

import math
from typing import Any

from numba import types
from numpy import float32

from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, ceil_div, jit, kernel, primitive
from spillover.kernels.cpu.source.simd import (
    emit_prefetch,
    fill,
    fma,
    lane_sum,
    load,
    scratch,
    scratch_longs,
    splat,
    where_less,
)
from spillover.kernels.cpu.source.team import Team, reject, tasks
from spillover.kernels.cpu.source.tile import product, spaced

SCORE_TASK_KEYS = 2048  # Each task transposes its query, which costs as much as a few dozen keys.
GATHER_TASK_ROWS = 128
LINE_FLOATS = CACHE_LINE_BYTES // 4
DIGIT_BITS = 8
NUM_DIGITS = 1 << DIGIT_BITS
EXPONENT = 0x7F800000


@primitive
def _prefetch_line(typing: Any, pointer: Any) -> Any:
    return types.none(pointer), lambda context, builder, _, args: emit_prefetch(builder, args[0], CACHE_LINE_BYTES)


@jit
def _prefetch(pointer: Floats, count: int) -> None:
    for i in range(0, count, LINE_FLOATS):
        _prefetch_line(pointer + i)


@jit
def _slot(pages: Ints, page_size: int, position: int) -> int:
    slot: int = pages[position // page_size] * page_size + position % page_size
    return slot


@kernel
def score(
    team: Team,
    scores: Floats,  # [tokens, width]
    width: int,
    num_tokens: int,
    top_k: int,
    rows: Ints,
    ends: Ints,
    page_table: Ints,
    max_pages: int,
    page_size: int,
    q: Floats,
    q_stride: int,
    weights: Floats,
    weights_stride: int,
    kv: Floats,
    num_heads: int,
    dim: int,
    row_size: int,
    num_pages: int,
    max_rows: int,
) -> None:
    """Lanes run along heads, so the keys are read in place. It leaves out a token that will choose all it sees."""
    longest = 0
    for token in range(num_tokens):
        if not (0 <= rows[token] < max_rows and 0 < ends[token] <= min(width, max_pages * page_size)):
            reject(team)
            return
        longest = max(longest, ends[token] if ends[token] > top_k else 0)
    padded = ceil_div(num_heads, WIDTH) * WIDTH
    query, gains, zeros = scratch(dim * padded), scratch(padded), scratch(padded)
    products = scratch(TILE_ROWS * padded)
    fill(query, dim * padded, 0.0)
    fill(gains, padded, 0.0)
    fill(zeros, padded, 0.0)
    for task in tasks(team, num_tokens * ceil_div(longest, SCORE_TASK_KEYS)):
        span, token = divmod(task, num_tokens)  # Adjacent tasks read the same keys.
        position, end = span * SCORE_TASK_KEYS, min((span + 1) * SCORE_TASK_KEYS, ends[token])
        if ends[token] <= top_k or position >= end:
            continue
        for head in range(num_heads):
            gains[head] = weights[token * weights_stride + head]
            for i in range(dim):
                query[i * padded + head] = q[token * q_stride + head * dim + i]
        pages = page_table + rows[token] * max_pages
        while position < end:
            if not 0 <= pages[position // page_size] < num_pages:
                reject(team)
                return
            count = min(min(TILE_ROWS, end - position), page_size - position % page_size)
            for ahead in range(position + count, min(position + count + TILE_ROWS, end)):
                _prefetch(kv + _slot(pages, page_size, ahead) * row_size, dim)
            keys, panels = (kv + _slot(pages, page_size, position) * row_size, row_size), (query, padded, WIDTH)
            product((products, padded), (zeros, 0), keys, panels, spaced(query, 0, 0), count, padded // WIDTH, dim)
            for key in range(count):
                total = splat(0.0)
                for head in range(0, padded, WIDTH):
                    x = load(products + (key * padded + head))
                    total = fma(where_less(x, 0.0, 0.0, x), load(gains + head), total)
                scores[token * width + position + key] = lane_sum(total) + float32(0)  # The sum makes -0 tie with 0.
            position += count


@jit
def _rank(bits: int) -> int:
    """Maps a float's bits to an unsigned number that sorts as the float does."""
    return (bits ^ (bits >> 31 | 0x80000000)) & 0xFFFFFFFF


@jit
def _threshold(scores: Ints, end: int, top_k: int, counts: Longs) -> tuple[int, int]:
    """The rank of the last score to be chosen, and how many of that rank are. It finds one digit in each pass."""
    prefix, wanted = 0, top_k
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        for digit in range(NUM_DIGITS):
            counts[digit] = 0
        for position in range(end):
            leading = _rank(scores[position]) >> shift
            if leading >> DIGIT_BITS == prefix:
                counts[leading & (NUM_DIGITS - 1)] += 1
        digit = NUM_DIGITS - 1
        while counts[digit] < wanted:
            wanted -= counts[digit]
            digit -= 1
        prefix = prefix << DIGIT_BITS | digit
    return prefix, wanted


@jit
def _all_finite(scores: Ints, end: int) -> bool:
    is_finite = True
    for position in range(end):
        is_finite &= scores[position] & EXPONENT != EXPONENT
    return is_finite


@kernel
def choose(
    team: Team,
    scores: Ints,  # the bits of floats
    width: int,
    num_tokens: int,
    top_k: int,
    rows: Ints,  # `score` has checked these and `ends`
    ends: Ints,
    page_table: Ints,
    max_pages: int,
    page_size: int,
    choice: Ints,
) -> None:
    counts = scratch_longs(NUM_DIGITS)
    for token in tasks(team, num_tokens):
        ours, end, pages = scores + token * width, ends[token], page_table + rows[token] * max_pages
        out, count = choice + token * top_k, 0
        if end <= top_k:
            count = end
            for position in range(end):
                out[position] = _slot(pages, page_size, position)
        elif _all_finite(ours, end):
            threshold, num_ties = _threshold(ours, end, top_k, counts)
            for position in range(end):
                rank = _rank(ours[position])
                if rank > threshold or (rank == threshold and num_ties > 0):
                    num_ties -= rank == threshold
                    out[count] = _slot(pages, page_size, position)
                    count += 1
        for i in range(count, top_k):
            out[i] = -1


@kernel
def gather(
    team: Team,
    pages: Floats,  # [tokens, top_k, dim]
    lengths: Ints,  # [tokens]
    numbers: Ints,  # [tokens + 1]; it is filled with 0, 1, 2...
    choice: Ints,
    num_tokens: int,
    top_k: int,
    kv: Floats,
    num_slots: int,
    row_size: int,
    dim: int,
) -> None:
    """Copies the last `dim` values of each chosen row. A token that has chosen nothing gets one row of NaN."""
    tasks_per_token, keys = ceil_div(top_k, GATHER_TASK_ROWS), kv + (row_size - dim)
    for task in tasks(team, num_tokens * tasks_per_token):
        token, span = divmod(task, tasks_per_token)
        slots, page = choice + token * top_k, pages + token * top_k * dim
        if task == 0:
            for number in range(num_tokens + 1):
                numbers[number] = number
        if span == 0:
            length = 1
            while length < top_k and slots[length] >= 0:
                length += 1
            lengths[token] = length
            for i in range(dim if slots[0] < 0 else 0):
                page[i] = math.nan
        for row in range(span * GATHER_TASK_ROWS, min((span + 1) * GATHER_TASK_ROWS, top_k)):
            if slots[row] < 0:
                break
            if slots[row] >= num_slots:
                reject(team)
                return
            _prefetch(keys + slots[min(row + 1, top_k - 1)] * row_size, dim)
            source, target = keys + slots[row] * row_size, page + row * dim
            for i in range(dim):
                target[i] = source[i]
