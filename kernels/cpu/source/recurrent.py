"""The kernels of recurrent layers. A task is one sequence's tokens, for some channels or for some rows of one head.

A state's rows do not depend on each other, so a task's rows stay in the first cache for all its tokens. The tokens are
taken one at a time, and the state is rounded after each. So a result is the same bits however its tokens were chunked.
"""

import math

from numpy import float32

from spillover.kernels.cpu.sizes import WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import exp, fma, lane_sum, load, scratch, scratch_longs, splat, store
from spillover.kernels.cpu.source.team import Team, reject, tasks

TASK_CHANNELS = 512
TASK_FLOATS = 6144  # of a head's state


@kernel
def short_conv(
    team: Team,
    out: Floats,
    x: Floats,
    x_stride: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    tokens: int,
    channels: int,
    pool: Floats,
    pool_size: int,
    parts: Ints,
    offsets: Longs,
    width: int,
    page_stride: int,
    query_starts: Ints,
    sources: Ints,
    targets: Ints,
    num_seqs: int,
    num_parts: int,
) -> None:
    taps, num_blocks = width + 1, ceil_div(channels, TASK_CHANNELS)
    reads, writes = scratch_longs(TASK_CHANNELS), scratch_longs(TASK_CHANNELS)
    weights, earlier = scratch(taps * TASK_CHANNELS), scratch(width * TASK_CHANNELS)  # Both are [tap, channel].
    for task in tasks(team, num_seqs * num_blocks):
        seq, first = task // num_blocks, task % num_blocks * TASK_CHANNELS
        start, end, count = query_starts[seq], query_starts[seq + 1], min(TASK_CHANNELS, channels - first)
        rows = parts + first, offsets + first, count, num_parts, page_stride, pool_size - width
        has_rows = _locate(reads, sources + seq * num_parts, *rows) & _locate(writes, targets + seq * num_parts, *rows)
        if not (has_rows and 0 <= start < end <= tokens):
            reject(team)
            return
        for tap in range(taps):
            for i in range(count):
                weights[tap * TASK_CHANNELS + i] = weight[(first + i) * taps + tap]
        for tap in range(width):
            for i in range(count):
                earlier[tap * TASK_CHANNELS + i] = pool[reads[i] + tap]
        chunk = x + (start * x_stride + first)
        for token in range(end - start):
            sums = out + ((start + token) * channels + first)
            for i in range(count):
                sums[i] = bias[first + i] if has_bias else float32(0)
            for tap in range(taps):
                inputs, factors = _inputs(earlier, width, chunk, x_stride, token + tap), weights + tap * TASK_CHANNELS
                for i in range(count):
                    sums[i] = fma(inputs[i], factors[i], sums[i])
            for i in range(count):
                sums[i] /= float32(1) + exp(-sums[i])
        for tap in range(width):
            inputs = _inputs(earlier, width, chunk, x_stride, end - start + tap)
            for i in range(count):
                pool[writes[i] + tap] = inputs[i]


@jit
def _inputs(earlier: Floats, num_earlier: int, chunk: Floats, stride: int, index: int) -> Floats:
    """One token's channels, where `index` counts the earlier inputs and then the chunk's."""
    return earlier + index * TASK_CHANNELS if index < num_earlier else chunk + (index - num_earlier) * stride


@kernel
def scan(
    team: Team,
    out: Floats,
    q: Floats,
    q_stride: int,
    k: Floats,
    k_stride: int,
    v: Floats,
    v_stride: int,
    dt: Floats,
    dt_stride: int,
    gate: Floats,  # the delta rule's beta, or Mamba's skip
    gate_stride: int,
    is_delta_rule: int,
    rate: Floats,
    dt_bias: Floats,
    tokens: int,
    heads: int,
    heads_per_group: int,
    value_dim: int,
    pool: Floats,
    pool_size: int,
    parts: Ints,
    offsets: Longs,
    key_dim: int,
    page_stride: int,
    query_starts: Ints,
    sources: Ints,
    targets: Ints,
    num_seqs: int,
    num_parts: int,
) -> None:
    """The gated delta rule, or Mamba 2. In both, a token decays each row, adds a multiple of its key, and reads it."""
    num_blocks = ceil_div(value_dim, max(1, TASK_FLOATS // key_dim))
    block_rows = ceil_div(value_dim, num_blocks)
    reads, writes, amounts = scratch_longs(block_rows), scratch_longs(block_rows), scratch(block_rows)
    for task in tasks(team, num_seqs * heads * num_blocks):
        seq, head, block = task // (heads * num_blocks), task // num_blocks % heads, task % num_blocks
        start, end = query_starts[seq], query_starts[seq + 1]
        first, count = head * value_dim + block * block_rows, min(block_rows, value_dim - block * block_rows)
        rows = parts + first, offsets + first, count, num_parts, page_stride, pool_size - key_dim
        has_rows = _locate(reads, sources + seq * num_parts, *rows) & _locate(writes, targets + seq * num_parts, *rows)
        if not (has_rows and 0 <= start < end <= tokens):
            reject(team)
            return
        for token in range(start, end):
            latest, group = reads if token == start else writes, head // heads_per_group * key_dim
            query, key = q + (token * q_stride + group), k + (token * k_stride + group)
            values, results = v + (token * v_stride + first), out + (token * heads * value_dim + first)
            step = _softplus(dt[token * dt_stride + head] + dt_bias[head])
            kept, gated = exp(-rate[head] * step), gate[token * gate_stride + head]
            if is_delta_rule:
                # The query and the key are normalised by scaling what they are multiplied with.
                key_scale, skip = _inverse_norm(key, key_dim), float32(0)
                query_scale = _inverse_norm(query, key_dim) / float32(math.sqrt(key_dim))
                strength = key_scale / (float32(1) + exp(-gated))
                for row in range(count):
                    amounts[row] = (
                        values[row] - _dot(pool + latest[row], key, key_dim) * (kept * key_scale)
                    ) * strength
            else:
                query_scale, skip = float32(1), gated
                for row in range(count):
                    amounts[row] = values[row] * step
            for row in range(count):
                read = _update(pool + writes[row], pool + latest[row], kept, amounts[row], key, query, key_dim)
                results[row] = read * query_scale + skip * values[row]


@jit
def _locate(
    starts: Longs, pages: Ints, parts: Ints, offsets: Longs, count: int, num_parts: int, page_stride: int, last: int
) -> bool:
    """Finds where some rows of the state in `pages` begin. It returns whether all begin between 0 and `last`."""
    for row in range(count):
        if not 0 <= parts[row] < num_parts:
            return False
        starts[row] = offsets[row] + pages[parts[row]] * page_stride
        if not 0 <= starts[row] <= last:
            return False
    return True


@jit
def _softplus(x: float32) -> float32:
    return x if x > 20 else float32(math.log1p(exp(x)))


@jit
def _inverse_norm(x: Floats, size: int) -> float32:
    return float32(1) / float32(math.sqrt(_dot(x, x, size) + float32(1e-6)))


@jit
def _dot(a: Floats, b: Floats, size: int) -> float32:
    sums, whole = splat(0.0), size - size % WIDTH
    for i in range(0, whole, WIDTH):
        sums = fma(load(a + i), load(b + i), sums)
    total: float32 = lane_sum(sums)
    for i in range(whole, size):
        total += a[i] * b[i]
    return total


@jit
def _update(row: Floats, old: Floats, kept: float32, amount: float32, key: Floats, query: Floats, size: int) -> float32:
    """Sets `row` to `kept * old + amount * key`, and returns its product with the query."""
    sums, whole = splat(0.0), size - size % WIDTH
    for i in range(0, whole, WIDTH):
        new = fma(load(key + i), amount, load(old + i) * kept)
        store(row + i, new)
        sums = fma(new, load(query + i), sums)
    total: float32 = lane_sum(sums)
    for i in range(whole, size):
        row[i] = key[i] * amount + old[i] * kept
        total += row[i] * query[i]
    return total
