"""An MoE layer's kernels but for its products: from choosing experts to adding up what they gave.

A task is a few tokens, or a few *pairs* of a token and one of its experts.
"""

import math

from numpy import float32

from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS as TASK_TOKENS
from spillover.kernels.cpu.source.jit import Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import exp, scratch
from spillover.kernels.cpu.source.team import Team, reject, tasks


@kernel
def route(
    team: Team,
    chosen: Ints,
    weights: Floats,
    logits: Floats,
    bias: Floats,
    has_bias: int,
    tokens: int,
    num_experts: int,
    num_chosen: int,
    num_groups: int,
    num_chosen_groups: int,
    normalises: int,
    scale: float,
) -> None:
    scores, preference, strengths = scratch(num_experts), scratch(num_experts), scratch(num_groups)
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            row = logits + token * num_experts
            if has_bias:
                for i in range(num_experts):
                    scores[i] = float32(1) / (float32(1) + exp(-row[i]))
                    preference[i] = _nan_first(scores[i] + bias[i])
            else:
                _softmax(scores, row, num_experts)
                for i in range(num_experts):
                    preference[i] = _nan_first(scores[i])
            if num_chosen_groups < num_groups:
                _keep_groups(preference, strengths, num_experts // num_groups, num_groups, num_chosen_groups, has_bias)
            total = float32(0)
            for pair in range(token * num_chosen, (token + 1) * num_chosen):
                chosen[pair] = _take_best(preference, num_experts)
                total += scores[chosen[pair]]
            divisor = total + float32(1e-20) if normalises else float32(1)
            for pair in range(token * num_chosen, (token + 1) * num_chosen):
                weights[pair] = scores[chosen[pair]] / divisor * float32(scale)


@kernel
def add_biases(
    team: Team, products: Floats, biases: Floats, chosen: Ints, pairs: int, num_experts: int, width: int
) -> None:
    for task in tasks(team, ceil_div(pairs, TASK_TOKENS)):
        for pair in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, pairs)):
            if not 0 <= chosen[pair] < num_experts:
                reject(team)
                return
            row, bias = products + pair * width, biases + chosen[pair] * width
            for i in range(width):
                row[i] += bias[i]


@kernel
def clamped_swiglu(team: Team, out: Floats, x: Floats, pairs: int, width: int, alpha: float, limit: float) -> None:
    """It clamps by comparisons, which keep a NaN."""
    high, low = float32(limit), float32(-limit)
    for task in tasks(team, ceil_div(pairs, TASK_TOKENS)):
        for pair in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, pairs)):
            source, target = x + 2 * pair * width, out + pair * width
            for i in range(width):
                gate, up = source[i], source[width + i]
                gate, up = high if gate > high else gate, high if up > high else low if up < low else up
                target[i] = gate / (float32(1) + exp(-gate * float32(alpha))) * (up + float32(1))


@kernel
def combine(team: Team, out: Floats, terms: Floats, weights: Floats, tokens: int, num_chosen: int, hidden: int) -> None:
    """Adds each token's terms in the order in which it chose them."""
    for task in tasks(team, ceil_div(tokens, TASK_TOKENS)):
        for token in range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens)):
            row = out + token * hidden
            for i in range(hidden):
                row[i] = 0
            for pair in range(token * num_chosen, (token + 1) * num_chosen):
                term, weight = terms + pair * hidden, weights[pair]
                for i in range(hidden):
                    row[i] += term[i] * weight


@jit
def _softmax(out: Floats, x: Floats, size: int) -> None:
    largest, total = x[0], float32(0)
    for i in range(size):
        largest = max(largest, x[i])
    for i in range(size):
        out[i] = exp(x[i] - largest)
    for i in range(size):
        total += out[i]
    for i in range(size):
        out[i] /= total


@jit
def _keep_groups(preference: Floats, strengths: Floats, size: int, count: int, num_kept: int, by_two: int) -> None:
    """Puts the experts of all but the strongest groups last."""
    for group in range(count):
        first = second = float32(-math.inf)
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, preference[i]), max(second, min(first, preference[i]))
        strengths[group] = _nan_first(first + second) if by_two else first
    for _ in range(num_kept):
        _take_best(strengths, count)
    for group in range(count):
        if not math.isnan(strengths[group]):
            for i in range(group * size, (group + 1) * size):
                preference[i] = -math.inf


@jit
def _nan_first(value: float32) -> float32:
    return float32(math.inf) if math.isnan(value) else value


@jit
def _take_best(values: Floats, count: int) -> int:
    """The first of the largest values that are left. It is marked as taken with NaN, which `values` must not hold."""
    best, largest = 0, float32(-math.inf)
    for i in range(count - 1, -1, -1):
        if values[i] >= largest:
            best, largest = i, values[i]
    values[best] = math.nan
    return best
