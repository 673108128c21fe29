"""Attention's arithmetic, which has one order of operations for a decode, a draft and a prefill.

A *query* is one head of one token. A *segment* is SEGMENT_KEYS positions, counted from the start of the sequence
whatever the page size. For each segment in which a query sees a key:

    1. a score is one chain of multiply-adds along the head's dimension
    2. a weight is exp(score - the segment's max score), and the weights are totalled by a fixed tree
    3. each weighted sum of values is one chain of multiply-adds along the keys that the query sees

That makes a softmax *state*: the sums, their total and the max. A query's states are merged in order of position.
No step depends on the other queries, or on the thread that made a state, and no query touches a value that it does not
see. So a query's bits depend on nothing else, and a NaN reaches only the queries that attend to it.
"""

import math
from typing import NamedTuple

from numpy import float32

from spillover.kernels.cpu.sizes import SEGMENT_KEYS, TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, ceil_div, jit
from spillover.kernels.cpu.source.simd import (
    TRANSPOSED_COLUMNS,
    TRANSPOSED_ROWS,
    exp,
    fill,
    fma,
    lane_max,
    lane_sum,
    load,
    scratch,
    scratch_longs,
    splat,
    store,
    transpose,
    where_less,
)
from spillover.kernels.cpu.source.tile import NUM_STREAMS, Rows, product

BLOCK_QUERIES = 8 * TILE_ROWS  # the most that share one transposition of the keys
SCORES_STRIDE = SEGMENT_KEYS + WIDTH  # A power of two would put the rows in few of the cache's sets.
TOTAL, MAX = -2, -1  # from the end of a state


class Layer(NamedTuple):
    """What is the same for all of a call's sequences."""

    q_stride: int
    out_stride: int
    group: int
    dim: int
    value_dim: int
    scale: float
    window: int  # a token sees this many keys, its own included
    soft_cap: float
    has_sinks: int
    values_offset: int  # from a key to its value
    page_size: int
    page_stride: int
    state_size: int  # the sums, padded to whole vectors, and a vector that ends with TOTAL and MAX


class Block(NamedTuple):
    """Adjacent queries of one KV head. The query numbered `i` is head `i % group` of token `i // group`."""

    q: Floats  # of query 0
    out: Floats  # of query 0
    sinks: Floats  # of its KV head's query heads, if the layer has any
    context: int  # the position of query 0
    first: int
    num_queries: int
    keys: Floats  # in page 0
    pages: Ints


class _Work(NamedTuple):
    """A thread's scratch space. It has a row for each of a block's queries."""

    queries: Floats  # scaled
    starts: Longs  # the first position that the query sees
    ends: Longs  # the position after its own
    scores: Floats  # and then, in their place, the weights
    offsets: Longs  # of the keys of this segment and the next, from `Block.keys`
    panel: Floats  # WIDTH keys, transposed
    tails: Floats  # for each key, a copy of its value's last columns if they do not fill a vector
    zeros: Floats


@jit
def seen_by(layer: Layer, block: Block, row: int) -> tuple[int, int]:
    """The positions that a query sees."""
    end = block.context + (block.first + row) // layer.group + 1
    return max(0, end - layer.window), end


@jit
def attend(layer: Layer, block: Block, first_segment: int, end_segment: int, states: Rows, is_merged: bool) -> None:
    """Makes the block's states for some segments. A query's row of `states` has one for each, or one for them all."""
    count, size = block.num_queries, layer.state_size
    work = _Work(
        queries=scratch(count * layer.dim),
        starts=scratch_longs(count),
        ends=scratch_longs(count),
        scores=scratch(count * SCORES_STRIDE),
        offsets=scratch_longs(2 * SEGMENT_KEYS),
        panel=scratch(layer.dim * WIDTH),
        tails=scratch(SEGMENT_KEYS * WIDTH),
        zeros=scratch(WIDTH),
    )
    unmerged = scratch(TILE_ROWS * size)
    store(work.zeros, splat(0.0))
    for row in range(count):
        work.starts[row], work.ends[row] = seen_by(layer, block, row)
        token, head = divmod(block.first + row, layer.group)
        q, scaled = block.q + (token * layer.q_stride + head * layer.dim), work.queries + row * layer.dim
        for i in range(layer.dim):
            scaled[i] = q[i] * float32(layer.scale)
        if is_merged:
            fill(states[0] + row * states[1], size, 0.0)
            states[0][row * states[1] + size + MAX] = -math.inf

    top = bottom = 0  # the rows that see the segment
    for segment in range(first_segment, end_segment):
        base = segment * SEGMENT_KEYS
        while top < count and work.ends[top] <= base:
            top += 1
        while bottom < count and work.starts[bottom] < base + SEGMENT_KEYS:
            bottom += 1
        if top >= bottom:
            continue
        _locate(layer, block, work, base)
        _score(layer, block, work, base, top, bottom)
        for first in range(top, bottom, TILE_ROWS):
            end = min(first + TILE_ROWS, bottom)
            ours = states[0] + first * states[1]
            made = (unmerged, size) if is_merged else (ours + (segment - first_segment) * size, states[1])
            for row in range(first, end):
                _weigh(layer, work, base, row, made[0] + (row - first) * made[1])
            _sum_values(layer, block, work, base, first, end, made)
            if is_merged:
                for row in range(end - first):
                    merge(layer, ours + row * states[1], unmerged + row * size)


@jit
def _locate(layer: Layer, block: Block, work: _Work, base: int) -> None:
    """Fills `work.offsets` and `work.tails`. A position past the block's last gets the last's offset."""
    end = min(2 * SEGMENT_KEYS, work.ends[block.num_queries - 1] - base)
    key, (page, slot) = 0, divmod(base, layer.page_size)
    while key < end:
        count, offset = min(layer.page_size - slot, end - key), block.pages[page] * layer.page_stride + slot * layer.dim
        for i in range(count):
            work.offsets[key + i] = offset + i * layer.dim
        key, page, slot = key + count, page + 1, 0
    last = work.offsets[end - 1]
    for key in range(end, 2 * SEGMENT_KEYS):
        work.offsets[key] = last
    tail = layer.value_dim % WIDTH
    if tail:
        for key in range(min(end, SEGMENT_KEYS)):
            source = block.keys + (work.offsets[key] + layer.values_offset + layer.value_dim - tail)
            for i in range(WIDTH):
                work.tails[key * WIDTH + i] = source[i] if i < tail else float32(0)


@jit
def _quarters(pool: Floats, offsets: Longs, done: int, count: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Where four streams that share `count` keys or values have got to, when `done` of them are prefetched."""
    at, size = offsets + done // NUM_STREAMS, ceil_div(count, WIDTH) * WIDTH // NUM_STREAMS
    return pool + at[0], pool + at[size], pool + at[2 * size], pool + at[3 * size]


@jit
def _score(layer: Layer, block: Block, work: _Work, base: int, top: int, bottom: int) -> None:
    """Transposes the keys a panel at a time, so that lanes run along keys, and no score is a sum across lanes.

    Pages are scattered, which defeats the hardware's prefetcher, so the product prefetches the keys' values.
    """
    dim, first_key = layer.dim, max(work.starts[top] - base, 0) // WIDTH * WIDTH
    num_steps = dim // TRANSPOSED_COLUMNS
    num_keys = min(work.ends[bottom - 1] - base, SEGMENT_KEYS)
    for key in range(first_key, num_keys, WIDTH):
        for lane in range(0, WIDTH, TRANSPOSED_ROWS):
            offsets = work.offsets + (key + lane)
            transpose(work.panel + lane, block.keys, offsets, num_steps, block.keys + offsets[WIDTH])
        for i in range(num_steps * TRANSPOSED_COLUMNS, dim):
            for lane in range(WIDTH):
                work.panel[i * WIDTH + lane] = block.keys[work.offsets[key + lane] + i]
        while work.ends[top] <= base + key:
            top += 1
        scores, queries = (work.scores + (top * SCORES_STRIDE + key), SCORES_STRIDE), (work.queries + top * dim, dim)
        ahead = _quarters(block.keys + layer.values_offset, work.offsets, key, num_keys), WIDTH // NUM_STREAMS
        product(scores, (work.zeros, 0), queries, (work.panel, WIDTH, 0), ahead, bottom - top, 1, dim)


@jit
def _weigh(layer: Layer, work: _Work, base: int, row: int, state: Floats) -> None:
    """Turns a row's scores into weights, and starts its state."""
    scores = work.scores + row * SCORES_STRIDE
    start, end = max(work.starts[row] - base, 0), min(work.ends[row] - base, SEGMENT_KEYS)
    if layer.soft_cap:  # tanh(x) = (exp(2x) - 1) / (exp(2x) + 1)
        for i in range(start // WIDTH * WIDTH, end, WIDTH):
            power = exp(load(scores + i) * (2 / layer.soft_cap))
            store(scores + i, (power - 1) / (power + 1) * layer.soft_cap)
    for i in range(start):
        scores[i] = -math.inf
    for i in range(end, ceil_div(end, WIDTH) * WIDTH):
        scores[i] = -math.inf
    maxes, totals = splat(-math.inf), splat(0.0)
    for i in range(0, end, WIDTH):
        maxes = where_less(maxes, load(scores + i), load(scores + i), maxes)
    row_max = lane_max(maxes)
    for i in range(0, end, WIDTH):
        weights = exp(load(scores + i) - row_max)
        store(scores + i, weights)
        totals = totals + weights
    fill(state, layer.state_size, 0.0)
    state[layer.state_size + TOTAL], state[layer.state_size + MAX] = lane_sum(totals), row_max


@jit
def _sum_values(layer: Layer, block: Block, work: _Work, base: int, first: int, end: int, states: Rows) -> None:
    """Sums the values by ranges of keys that share a page and are seen by the same rows. It prefetches the next keys.

    A weight of zero would not do for a key that a row does not see, since its value may be NaN.
    """
    num_vectors, top, bottom = layer.value_dim // WIDTH, first, first
    position, stop = max(work.starts[first], base), min(work.ends[end - 1], base + SEGMENT_KEYS)
    page_end = position - position % layer.page_size
    while position < stop:
        while work.ends[top] <= position:
            top += 1
        while bottom < end and work.starts[bottom] <= position:
            bottom += 1
        if page_end <= position:
            page_end += layer.page_size
        until = min(min(stop, page_end), min(work.ends[top], work.starts[bottom] if bottom < end else stop))
        key, count = position - base, until - position
        sums = states[0] + (top - first) * states[1], states[1]
        weights = work.scores + (top * SCORES_STRIDE + key), SCORES_STRIDE
        values = block.keys + (work.offsets[key] + layer.values_offset), layer.dim, WIDTH
        ahead = _quarters(block.keys, work.offsets + SEGMENT_KEYS, key, SEGMENT_KEYS), layer.dim // NUM_STREAMS
        product(sums, sums, weights, values, ahead, bottom - top, num_vectors, count)
        if layer.value_dim % WIDTH:
            sums, tails = (sums[0] + num_vectors * WIDTH, sums[1]), (work.tails + key * WIDTH, WIDTH, 0)
            product(sums, sums, weights, tails, ahead, bottom - top, 1, count)
        position = until


@jit
def merge(layer: Layer, state: Floats, later: Floats) -> None:
    """Adds the next segment's state to that of all the earlier ones. The one with the lower max is scaled down."""
    size = layer.state_size
    row_max, later_max = state[size + MAX], later[size + MAX]
    decay = exp(splat(-abs(row_max - later_max)))
    lower, higher = (state, later) if row_max < later_max else (later, state)
    for i in range(0, size, WIDTH):
        store(state + i, fma(load(lower + i), decay, load(higher + i)))
    state[size + MAX] = max(row_max, later_max)


@jit
def write_out(layer: Layer, block: Block, row: int, state: Floats) -> None:
    token, head = divmod(block.first + row, layer.group)
    out = block.out + (token * layer.out_stride + head * layer.value_dim)
    total = state[layer.state_size + TOTAL]
    if layer.has_sinks:
        total += exp(block.sinks[head] - state[layer.state_size + MAX])
    for i in range(layer.value_dim):
        out[i] = state[i] / total
