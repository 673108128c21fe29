"""The sampler and log-probabilities of `kernels/sampling.py`, with no sort.

A token's *key* is an integer that orders as its logit does, and its *weight* is its share of the probability in fixed
point. Sums and maxima of integers are exact in any order, so LLVM vectorises these plain loops.
"""

import math
from typing import Any

from numba import types
from numpy import float32, int32, uint64

from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, jit, kernel, primitive
from spillover.kernels.cpu.source.simd import exp, scratch
from spillover.kernels.cpu.source.team import Team, reject, tasks

FULL_WEIGHT = 2**30  # of the likeliest token
DROPPED = -(2**31)  # below any logit's key
INFINITY_BITS = 0x7F800000
NUM_SUMS = 64


@primitive
def _bits(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.int32))

    return types.int32(types.float32), emit


@jit
def _key(logit: Any) -> Any:
    """Both zeros have one key, and any NaN is above infinity."""
    bits = _bits(logit)
    magnitude = int32(bits & 0x7FFFFFFF)
    return int32(-magnitude) if (bits < 0) & (magnitude <= INFINITY_BITS) else magnitude


@jit
def _first_ranked(logits: Floats, size: int) -> int:
    highest, first = int32(DROPPED), int32(size)
    for token in range(size):
        highest = max(highest, _key(logits[token]))
    for token in range(size):
        first = min(first, int32(token) if _key(logits[token]) == highest else int32(size))
    return int(first)


@jit
def _weight_from(keys: Ints, weights: Ints, size: int, lowest_key: int) -> int:
    total, lowest = 0, int32(lowest_key)
    for token in range(size):
        weight = weights[token]
        total += weight if keys[token] >= lowest else int32(0)
    return total


@jit
def _keep_prefix(keys: Ints, weights: Ints, size: int, limit: int) -> None:
    """Drops each token if those that rank before it weigh `limit` or more. It bisects for the last key to keep."""
    last, above, before = DROPPED + 1, 2**31, 0  # `before` is the weight of the keys from `above` on
    while above - last > 1 and before < limit:
        middle = (last + above) // 2
        weight = _weight_from(keys, weights, size, middle)
        if weight > limit:
            last = middle
        else:
            above, before = middle, weight
    for token in range(size):
        if keys[token] == last and before < limit:
            before += weights[token]
        elif keys[token] < above:
            keys[token] = DROPPED


@jit
def _mix(x: Any) -> Any:
    x = x * uint64(0x9E3779B97F4A7C15) + uint64(1)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@jit
def _uniform(stream: Any, token: int) -> Any:
    bits = types.int64(_mix(stream + uint64(token)) & uint64(2**52 - 1))
    return min((float32(bits) + float32(0.5)) * float32(2.0**-52), float32(1 - 2.0**-24))


@jit
def _gumbel(uniform: Any) -> float:
    return -math.log(-math.log1p(-uniform))


@kernel
def take_first(team: Team, out: Ints, logits: Floats, num_rows: int, size: int) -> None:
    for row in tasks(team, num_rows):
        out[row] = _first_ranked(logits + row * size, size)


@kernel
def draw(
    team: Team,
    out: Ints,  # holds the first-ranked token, and gets the drawn one
    logits: Floats,
    size: int,
    keys: Ints,  # scratch, as is `weights`
    weights: Ints,
    seed: int,
    position: int,
    temperature: float,
    top_k: int,
    top_p: float,
    lowest_score: float,
) -> None:
    peak, divisor = logits[out[0]], float32(temperature)
    if not math.isfinite(peak):
        return
    for token in range(size):
        keys[token], weights[token] = _key(logits[token]), 1
    if top_k:
        _keep_prefix(keys, weights, size, top_k)
    for token in range(size):
        weights[token] = int32(exp((logits[token] - peak) / divisor) * float32(FULL_WEIGHT) + float32(0.5))
    if top_p < 1:
        _keep_prefix(keys, weights, size, max(1, math.ceil(top_p * _weight_from(keys, weights, size, DROPPED + 1))))

    # The noise is at most -log(uniform), which rules out nearly every token before any logarithm is taken.
    stream = _mix(_mix(uint64(seed)) + uint64(position))
    best = _gumbel(_uniform(stream, out[0]))
    bar = math.exp(best) * FULL_WEIGHT * 0.999
    for token in range(size):
        uniform = _uniform(stream, token) if keys[token] != DROPPED else math.inf
        if uniform * bar < weights[token] + 1:
            score = (logits[token] - peak) / divisor
            value = score + _gumbel(uniform)
            if score >= float32(lowest_score) and value > best:
                out[0], best, bar = token, value, math.exp(value) * FULL_WEIGHT * 0.999


@jit
def _log_total(logits: Floats, size: int, peak: Any) -> Any:
    sums, total = scratch(NUM_SUMS), 0.0
    for lane in range(NUM_SUMS):
        sums[lane] = 0
    for start in range(0, size, NUM_SUMS):
        for lane in range(min(NUM_SUMS, size - start)):
            sums[lane] += exp(logits[start + lane] - peak)
    for lane in range(NUM_SUMS):
        total += sums[lane]
    return float32(math.log(total))


@jit
def _rank_top(pairs: Ints, logits: Floats, size: int, num_top: int) -> None:
    """Fills `pairs` with the first tokens and their keys, by insertion. Few tokens get past the last pair."""
    for place in range(num_top):
        pairs[2 * place + 1] = DROPPED
    for token in range(size if num_top else 0):
        key, place = _key(logits[token]), num_top - 1
        if key > pairs[2 * place + 1]:
            while place and key > pairs[2 * place - 1]:
                pairs[2 * place], pairs[2 * place + 1] = pairs[2 * place - 2], pairs[2 * place - 1]
                place -= 1
            pairs[2 * place], pairs[2 * place + 1] = token, key


@kernel
def logprobs(
    team: Team, out: Ints, all_logits: Floats, tokens: Longs, num_rows: int, size: int, num_top: int, lowest: float
) -> None:
    for row in tasks(team, num_rows):
        if not 0 <= tokens[row] < size:
            reject(team)
            return
        logits, packed = all_logits + row * size, out + row * (1 + 2 * num_top)
        peak = logits[_first_ranked(logits, size)]
        log_total = _log_total(logits, size, peak)
        _rank_top(packed + 1, logits, size, num_top)
        for place in range(0, 1 + 2 * num_top, 2):
            value = logits[packed[place - 1] if place else tokens[row]] - peak - log_total
            packed[place] = _bits(float32(lowest) if value < lowest else value)
