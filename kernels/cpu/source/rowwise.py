"""Per-token kernels: norm, activation and RoPE. They are plain loops, which LLVM vectorises. A task is a few tokens."""

import math

from numpy import float32

from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS as TASK_TOKENS
from spillover.kernels.cpu.source.jit import Floats, Ints, ceil_div, kernel
from spillover.kernels.cpu.source.simd import exp
from spillover.kernels.cpu.source.team import Team, reject, tasks


@kernel
def add_rms_norm(
    team: Team, out: Floats, x: Floats, residual: Floats, weight: Floats, tokens: int, hidden: int, eps: float
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            row = token * hidden
            squares = float32(0)
            for i in range(row, row + hidden):
                total = residual[i] + x[i]
                residual[i] = total
                squares += total * total
            scale = float32(1 / math.sqrt(squares / hidden + eps))
            for i in range(hidden):
                out[row + i] = residual[row + i] * scale * weight[i]


@kernel
def add_layer_norm(
    team: Team, out: Floats, x: Floats, residual: Floats, weight: Floats, tokens: int, hidden: int, eps: float
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            row = token * hidden
            total = squares = float32(0)
            for i in range(row, row + hidden):
                residual[i] += x[i]
                total += residual[i]
            mean = float32(total / hidden)
            for i in range(row, row + hidden):
                squares += (residual[i] - mean) * (residual[i] - mean)
            scale = float32(1 / math.sqrt(squares / hidden + eps))
            for i in range(hidden):
                out[row + i] = (residual[row + i] - mean) * scale * weight[i]


@kernel
def silu_mul(team: Team, out: Floats, gate_up: Floats, tokens: int, width: int) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            gate = gate_up + token * 2 * width
            for i in range(width):
                out[token * width + i] = gate[i] / (float32(1) + exp(-gate[i])) * gate[width + i]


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
