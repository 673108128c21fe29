"""The per-token kernels that only hybrid models have, in the manner of `rowwise.py`. No other model compiles them."""

from numpy import float32

from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS as TASK_TOKENS
from spillover.kernels.cpu.source.jit import Floats, ceil_div, jit, kernel
from spillover.kernels.cpu.source.rowwise import normalise
from spillover.kernels.cpu.source.simd import exp
from spillover.kernels.cpu.source.team import Team, tasks


@kernel
def gated_rms_norm(
    team: Team,
    out: Floats,
    x: Floats,
    gate: Floats,
    gate_stride: int,
    weight: Floats,
    tokens: int,
    groups: int,
    dim: int,
    eps: float,
    gates_first: int,
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            for group in range(groups):
                source, target = x + (token * groups + group) * dim, out + (token * groups + group) * dim
                gates, weights = gate + (token * gate_stride + group * dim), weight + group * dim
                if gates_first:
                    _silu_mul(target, gates, source, dim)
                    normalise(target, target, float32(0), weights, dim, eps)
                else:
                    normalise(target, source, float32(0), weights, dim, eps)
                    _silu_mul(target, gates, target, dim)


@jit
def _silu_mul(out: Floats, gates: Floats, x: Floats, size: int) -> None:
    for i in range(size):
        out[i] = x[i] * (gates[i] / (float32(1) + exp(-gates[i])))


@kernel
def sigmoid_gate(
    team: Team, out: Floats, x: Floats, gate: Floats, gate_stride: int, tokens: int, width: int, is_scalar: int
) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            source, gates, target = x + token * width, gate + token * gate_stride, out + token * width
            if is_scalar:
                share = float32(1) / (float32(1) + exp(-gates[0]))
                for i in range(width):
                    target[i] = source[i] * share
            else:
                for i in range(width):
                    target[i] = source[i] / (float32(1) + exp(-gates[i]))


@kernel
def squared_relu(team: Team, out: Floats, x: Floats, tokens: int, width: int) -> None:
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        source, target = x + task * TASK_TOKENS * width, out + task * TASK_TOKENS * width
        for i in range(min(TASK_TOKENS, tokens - task * TASK_TOKENS) * width):
            target[i] = float32(0) if source[i] < 0 else source[i] * source[i]  # A NaN stays one.
