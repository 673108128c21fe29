"""Causal paged attention. It reads the pool in place, a block of keys at a time, with an online softmax.

A *query* is one head of one token. The queries that share a KV head are taken together, so a key is read once for
all of them. There are two ways to fill a vector, and neither transposes K or V or reads past a sequence's end:

    prefill   a lane per query: scores = K @ Q^T and out^T = V^T @ weights, so the softmax never crosses lanes
    decode    too few queries for that, so lanes run along the head's dimension, and along the keys for the softmax

Pages are scattered, which defeats the hardware prefetcher. So the loop over a block's keys prefetches its values, and
the loop over its values prefetches the next block's keys.
"""

import math
from typing import Any, NamedTuple

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import (
    exp,
    lane_max,
    lane_sum,
    load,
    prefetch,
    scratch,
    splat,
    store,
    where_less,
)
from spillover.kernels.cpu.source.team import Team, reject, tasks
from spillover.kernels.cpu.source.tile import product

BLOCK_KEYS = 64  # a multiple of WIDTH


class Head(NamedTuple):
    """One KV head of one sequence."""

    q: Floats  # [tokens, group, dim]
    q_stride: int
    out: Floats  # [tokens, group, dim]
    out_stride: int
    tokens: int
    group: int
    dim: int
    scale: float
    keys: Floats  # in page 0
    values_offset: int  # from a key to its value
    pages: Ints
    page_size: int
    page_stride: int
    seq_len: int


@jit
def _key_block(head: Head, position: int, end: int) -> tuple[Any, int]:
    """Returns a pointer to the key at `position`, and how many keys from there are contiguous and before `end`."""
    page, offset = head.pages[position // head.page_size], position % head.page_size
    count = min(min(BLOCK_KEYS, head.page_size - offset), end - position)
    return head.keys + (page * head.page_stride + offset * head.dim), count


@jit
def _fill(pointer: Floats, num_vectors: int, value: float) -> None:
    for i in range(num_vectors):
        store(pointer + i * WIDTH, splat(value))


@jit
def _rescale(pointer: Floats, num_vectors: int, factor: Any) -> None:
    for i in range(num_vectors):
        store(pointer + i * WIDTH, load(pointer + i * WIDTH) * factor)


@jit
def _prefill(head: Head, first: int) -> None:
    """Computes attention for up to WIDTH of the head's queries, starting at query `first`."""
    dim, group = head.dim, head.group
    lanes = min(WIDTH, head.tokens * group - first)
    queries, sums, weights = scratch(dim * WIDTH), scratch(dim * WIDTH), scratch(BLOCK_KEYS * WIDTH)
    own_tokens, totals, zeros = scratch(WIDTH), scratch(WIDTH), scratch(WIDTH)
    for lane in range(WIDTH):
        query = first + min(lane, lanes - 1)  # spare lanes repeat the last query
        own_tokens[lane] = query // group
        q = head.q + (query // group * head.q_stride + query % group * dim)
        for i in range(dim):
            queries[i * WIDTH + lane] = q[i]
    _rescale(queries, dim, splat(head.scale))
    _fill(sums, dim, 0.0)
    store(zeros, splat(0.0))

    peak, total = splat(-math.inf), splat(0.0)
    context = head.seq_len - head.tokens
    position, end = 0, context + (first + lanes - 1) // group + 1
    while position < end:
        keys, count = _key_block(head, position, end)
        values = keys + head.values_offset
        next_keys = _key_block(head, position + count, end)[0] if position + count < end else keys
        product((weights, WIDTH), (zeros, 0), (keys, dim, 1), (queries, WIDTH), count, dim, (values, dim, TILE_ROWS))
        old_peak = peak
        for key in range(count):
            score = where_less(load(own_tokens), position + key - context, -math.inf, load(weights + key * WIDTH))
            store(weights + key * WIDTH, score)
            peak = where_less(peak, score, score, peak)
        decay = exp(old_peak - peak)
        total = total * decay
        for key in range(count):
            weight = exp(load(weights + key * WIDTH) - peak)
            store(weights + key * WIDTH, weight)
            total = total + weight
        _rescale(sums, dim, decay)
        ahead = (next_keys, count, TILE_ROWS)
        product((sums, WIDTH), (sums, WIDTH), (values, 1, dim), (weights, WIDTH), dim, count, ahead)
        position += count

    store(totals, total)
    for lane in range(lanes):
        query = first + lane
        out = head.out + (query // group * head.out_stride + query % group * dim)
        for i in range(dim):
            out[i] = sums[i * WIDTH + lane] / totals[lane]


@jit
def _decode(head: Head) -> None:
    """Computes attention for the queries of a single token. `dim` must be a multiple of WIDTH."""
    dim, group, out = head.dim, head.group, head.out
    weights, peaks, totals = scratch(group * BLOCK_KEYS), scratch(group), scratch(group)
    for query in range(group):
        peaks[query], totals[query] = -math.inf, 0.0
    _fill(out, group * dim // WIDTH, 0.0)

    position = 0
    while position < head.seq_len:
        keys, count = _key_block(head, position, head.seq_len)
        position += count
        values = keys + head.values_offset
        next_keys = _key_block(head, position, head.seq_len)[0] if position < head.seq_len else keys
        _fill(weights, group * BLOCK_KEYS // WIDTH, -math.inf)
        for key in range(count):
            for i in range(0, dim, WIDTH):
                prefetch(values + (key * dim + i))
            for query in range(group):
                dot = splat(0.0)
                for i in range(0, dim, WIDTH):
                    dot = dot + load(head.q + (query * dim + i)) * load(keys + (key * dim + i))
                weights[query * BLOCK_KEYS + key] = lane_sum(dot) * head.scale
        for query in range(group):
            row, peak, total = weights + query * BLOCK_KEYS, peaks[query], splat(0.0)
            for i in range(0, count, WIDTH):
                peak = max(peak, lane_max(load(row + i)))
            for i in range(0, count, WIDTH):
                weight = exp(load(row + i) - peak)
                store(row + i, weight)
                total = total + weight
            decay = exp(peaks[query] - peak)
            peaks[query], totals[query] = peak, totals[query] * decay + lane_sum(total)
            _rescale(out + query * dim, dim // WIDTH, splat(decay))
        for i in range(0, dim, WIDTH):
            sums = (out + i, dim)
            product(sums, sums, (weights, BLOCK_KEYS, 1), (values + i, dim), group, count, (next_keys + i, 0, dim))

    for query in range(group):
        _rescale(out + query * dim, dim // WIDTH, splat(1 / totals[query]))


@jit
def _decodes(tokens: int, dim: int) -> bool:
    return tokens == 1 and dim % WIDTH == 0


@jit
def _num_parts(tokens: int, group: int, dim: int) -> int:
    return 1 if _decodes(tokens, dim) else ceil_div(tokens * group, WIDTH)


@jit
def _all_below(pages: Ints, count: int, limit: int) -> bool:
    valid = True
    for i in range(count):
        valid &= 0 <= pages[i] < limit
    return valid


@kernel
def attention(
    team: Team,
    out: Floats,
    q: Floats,
    q_stride: int,
    num_tokens: int,
    group: int,
    scale: float,
    kv: Floats,
    num_pages: int,
    kv_heads: int,
    page_size: int,
    dim: int,
    num_seqs: int,
    query_starts: Ints,
    seq_lens: Ints,
    rows: Ints,
    page_table: Ints,
    max_rows: int,
    max_pages: int,
) -> None:
    """A task is one vector of queries of one KV head; for a decode, that is all of the head's queries."""
    num_tasks = 0
    for seq in range(num_seqs):
        start, stop, seq_len, row = query_starts[seq], query_starts[seq + 1], seq_lens[seq], rows[seq]
        if not (
            0 <= start <= stop <= num_tokens
            and stop - start <= seq_len <= max_pages * page_size
            and 0 <= row < max_rows
            and _all_below(page_table + row * max_pages, ceil_div(seq_len, page_size), num_pages)
        ):
            reject(team)
            return
        num_tasks += kv_heads * _num_parts(stop - start, group, dim)

    head_size, out_stride = page_size * dim, kv_heads * group * dim
    seq, start, tokens, parts, seq_end = -1, 0, 0, 0, 0
    for task in tasks(team, num_tasks):
        while task >= seq_end:
            seq += 1
            start, tokens = query_starts[seq], query_starts[seq + 1] - query_starts[seq]
            parts = _num_parts(tokens, group, dim)
            seq_end += kv_heads * parts
        countdown = seq_end - 1 - task  # the last queries see the most keys, so they go first
        kv_head, part = countdown // parts, countdown % parts
        head = Head(
            q=q + (start * q_stride + kv_head * group * dim),
            q_stride=q_stride,
            out=out + (start * out_stride + kv_head * group * dim),
            out_stride=out_stride,
            tokens=tokens,
            group=group,
            dim=dim,
            scale=scale,
            keys=kv + kv_head * head_size,
            values_offset=kv_heads * head_size,
            pages=page_table + rows[seq] * max_pages,
            page_size=page_size,
            page_stride=2 * kv_heads * head_size,
            seq_len=seq_lens[seq],
        )
        if _decodes(tokens, dim):
            _decode(head)
        else:
            _prefill(head, part * WIDTH)
