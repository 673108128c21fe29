"""Per-token kernels: embedding, norms, activations and RoPE. A task is a few tokens.

Most are plain loops, which LLVM vectorises without changing any value. A sum is written out in vectors, since its
order must follow from the row's length alone.
"""

import math

from numpy import float32

from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS as TASK_TOKENS
from spillover.kernels.cpu.sizes import WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import exp, fma, lane_sum, load, splat
from spillover.kernels.cpu.source.team import Team, reject, tasks

TASK_LOGITS = 16384


@kernel
def look_up(
    team: Team,
    out: Ints,  # the bits of floats
    ids: Ints,
    panels: Ints,
    narrow_panels: Bfloats,  # the same address as `panels`, and read in its place if `is_bfloat16`
    is_bfloat16: int,
    vocab_size: int,
    tokens: int,
    hidden: int,
) -> None:
    """Reads rows of a weight back from the panels that were packed for `matmul`."""
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            if not 0 <= ids[token] < vocab_size:
                reject(team)
                return
            panel, lane, row = ids[token] // WIDTH * WIDTH * hidden, ids[token] % WIDTH, out + token * hidden
            if is_bfloat16:
                column = narrow_panels + (panel + lane % (WIDTH // 2) * 2 + lane // (WIDTH // 2))
                for i in range(hidden):
                    row[i] = column[i * WIDTH] << 16
            else:
                for i in range(hidden):
                    row[i] = panels[panel + lane + i * WIDTH]


@kernel
def rms_norm(
    team: Team, out: Floats, x: Floats, token_stride: int, weight: Floats, tokens: int, heads: int, dim: int, eps: float
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            for head in range(heads):
                row = x + (token * token_stride + head * dim)
                normalise(out + (token * heads + head) * dim, row, float32(0), weight, dim, eps)


@kernel
def add_norm(
    team: Team,
    out: Floats,
    x: Floats,
    residual: Floats,
    weight: Floats,
    tokens: int,
    hidden: int,
    eps: float,
    subtracts_mean: int,
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            row, addend = residual + token * hidden, x + token * hidden
            for i in range(hidden):
                row[i] += addend[i]
            mean = float32(_sum(row, hidden) / hidden) if subtracts_mean else float32(0)
            normalise(out + token * hidden, row, mean, weight, hidden, eps)


@jit
def _sum(x: Floats, size: int) -> float32:
    sums, whole = splat(0.0), size - size % WIDTH
    for i in range(0, whole, WIDTH):
        sums = sums + load(x + i)
    total: float32 = lane_sum(sums)
    for i in range(whole, size):
        total += x[i]
    return total


@jit
def normalise(out: Floats, x: Floats, mean: float32, weight: Floats, size: int, eps: float) -> None:
    sums, whole = splat(0.0), size - size % WIDTH
    for i in range(0, whole, WIDTH):
        centred = load(x + i) - mean
        sums = fma(centred, centred, sums)
    squares = lane_sum(sums)
    for i in range(whole, size):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = float32(1 / math.sqrt(squares / size + eps))
    for i in range(size):
        out[i] = (x[i] - mean) * scale * weight[i]


@kernel
def activate(
    team: Team, out: Floats, x: Floats, tokens: int, width: int, is_gated: int, linear: float, cubic: float
) -> None:
    """`x * sigmoid(linear * x + cubic * x ** 3)`. If `is_gated`, a row has a second half, which multiplies that."""
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            source, target = x + (1 + is_gated) * token * width, out + token * width
            for i in range(width):
                value = source[i]
                value /= float32(1) + exp(-value * (float32(linear) + float32(cubic) * value * value))
                target[i] = value * source[width + i] if is_gated else value


@kernel
def soft_cap(team: Team, out: Floats, x: Floats, count: int, cap: float) -> None:
    """tanh(y) is `1 - 2 / (1 + exp(2 * y))`."""
    limit, factor = float32(cap), float32(2 / cap)
    for task in tasks(team, ceil_div(count, TASK_LOGITS)):
        source, target = x + task * TASK_LOGITS, out + task * TASK_LOGITS
        for i in range(min(TASK_LOGITS, count - task * TASK_LOGITS)):
            target[i] = limit - (limit + limit) / (float32(1) + exp(source[i] * factor))


@kernel
def rope(
    team: Team,
    x: Floats,
    token_stride: int,
    positions: Ints,
    cos_sin: Floats,
    num_positions: int,
    tokens: int,
    heads: int,
    dim: int,
    rope_dim: int,
) -> None:
    half = rope_dim // 2
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            if not 0 <= positions[token] < num_positions:
                reject(team)
                return
            cos = cos_sin + positions[token] * rope_dim
            sin = cos + half
            for head in range(heads):
                a = x + (token * token_stride + head * dim + dim - rope_dim)
                b = a + half
                for i in range(half):
                    a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]


@kernel
def mrope(
    team: Team, out: Floats, positions: Ints, axes: Ints, cos_sin: Floats, num_positions: int, tokens: int, dim: int
) -> None:
    half = dim // 2
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            for i in range(half):
                if not (0 <= axes[i] < 3 and 0 <= positions[axes[i] * tokens + token] < num_positions):
                    reject(team)
                    return
                angles = cos_sin + positions[axes[i] * tokens + token] * dim
                out[token * dim + i], out[token * dim + half + i] = angles[i], angles[half + i]
