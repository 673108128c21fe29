"""The sampler and log-probabilities, with no sort. A task is a row, so neither the batch nor the threads matter.

One pass finds the largest logit of each *block*, and later passes skip the blocks whose maxes are too low.
A token's *score* is its logit, less the largest, over the temperature. Its *mass* is the exponential of that, and its
*Gumbel score* is its score plus its noise. Top-k and top-p keep a prefix of the ranking, so the Gumbel scores' argmax
is the answer if it lies in that prefix. If it does not, the argmax of those that rank before it is tried next.
"""

import math

from numpy import float32, float64, int32, int64, uint64

from spillover.kernels.cpu.sizes import WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, ceil_div, jit, kernel
from spillover.kernels.cpu.source.simd import exp, fill, lane_max, lane_sum, load, scratch, splat, where_less
from spillover.kernels.cpu.source.team import Team, reject, tasks

BLOCK = 128
LOWEST, INFINITY = float32(-(2.0**127)), float32(math.inf)
LOWEST_BITS = -int(float32(2.0**127).view(int32))


@kernel
def sample(
    team: Team, out: Ints, logits: Floats, rows: Longs, row_size: int, num_rows: int, size: int, coldest: float
) -> None:
    maxes = scratch(ceil_div(size, BLOCK))
    for index in tasks(team, num_rows):
        values, row = logits + index * size, rows + index * row_size
        _find_maxes(maxes, values, size)
        token, temperature = _first_after(values, maxes, size, INFINITY, -1), int64(row[2]).view(float64)
        if temperature > 0 and LOWEST < values[token] < INFINITY:
            token = _draw(values, maxes, size, token, row, max(temperature, coldest))
        out[index] = token


@kernel
def logprobs(
    team: Team, out: Ints, logits: Floats, chosen: Ints, num_top: int, num_rows: int, size: int, floor: float
) -> None:
    maxes = scratch(ceil_div(size, BLOCK))
    for index in tasks(team, num_rows):
        if not 0 <= chosen[index] < size:
            reject(team)
            return
        values, packed = logits + index * size, out + index * (1 + 2 * num_top)
        _find_maxes(maxes, values, size)
        token = _first_after(values, maxes, size, INFINITY, -1)
        top = values[token]
        lse = math.log(_weigh(values, maxes, size, top, float32(1), -INFINITY, size)[1])
        packed[0] = _logprob_bits(values[chosen[index]] - top - lse, floor)
        for place in range(num_top):
            packed[1 + 2 * place] = token
            packed[2 + 2 * place] = _logprob_bits(values[token] - top - lse, floor)
            maxes[token // BLOCK] = _largest_after(values, size, token // BLOCK, values[token], token)
            token = _first_after(values, maxes, size, values[token], token)


@jit
def _draw(values: Floats, maxes: Floats, size: int, first: int, row: Longs, temperature: float) -> int:
    top, inv_temperature = values[first], float32(1 / temperature)
    stream = _mix(_mix(uint64(row[0])) + uint64(row[1]))
    top_k, top_p, min_p = row[3], int64(row[4]).view(float64), int64(row[5]).view(float64)
    # The candidates are the tokens that rank before `token`, whose logit is `value`. At first `token` is a sentinel
    # id past the vocabulary, and `value` is min-p's threshold.
    value, token, total = max(float32(top + temperature * math.log(min_p)), LOWEST), size, 0.0
    if top_k < size:
        cut = _find_cut(values, maxes, size, top, top_k)
        num_above, mass_above = _weigh(values, maxes, size, top, inv_temperature, cut, 0)
        value, total = max(value, cut), mass_above + (top_k - num_above) * exp((cut - top) * inv_temperature)
    elif top_p < 1:
        total = _weigh(values, maxes, size, top, inv_temperature, LOWEST, size)[1]
        # Tokens with less mass than this have too little in all to reach into the prefix, so they need no noise.
        value = max(value, float32(top + temperature * math.log((1 - top_p) * total / size)))
    while True:
        token = _gumbel_argmax(values, maxes, size, first, inv_temperature, stream, value, token)
        if token == first or (top_k == size and top_p >= 1):
            return token
        value = values[token]
        count, mass = _weigh(values, maxes, size, top, inv_temperature, value, token)
        if count < top_k and not (top_p < 1 and mass >= top_p * total):
            return token


@jit
def _gumbel_argmax(
    values: Floats,
    maxes: Floats,
    size: int,
    first: int,
    inv_temperature: float32,
    stream: uint64,
    value: float32,
    token: int,
) -> int:
    """The token with the highest Gumbel score, of `first` and the tokens that rank before `token`."""
    top, winner, best = values[first], first, _gumbel_noise(_random_bits(stream, first))
    for block in range(ceil_div(size, BLOCK)):
        if maxes[block] >= value:
            # Noise is less than -log(u), so only bits up to this can win. That spares nearly all the logarithms.
            limit = int64(min(exp((maxes[block] - top) * inv_temperature - float32(best)) * 1.001, 1.0) * 2.0**52)
            for i in range(block * BLOCK, min((block + 1) * BLOCK, size)):
                if _random_bits(stream, i) <= limit and _is_before(values[i], i, value, token):
                    gumbel_score = (values[i] - top) * inv_temperature + _gumbel_noise(_random_bits(stream, i))
                    if gumbel_score > best:
                        winner, best = i, gumbel_score
    return winner


@jit
def _find_cut(values: Floats, maxes: Floats, size: int, top: float32, top_k: int) -> float32:
    """A value that at least `top_k` logits reach and at most `top_k` exceed, found by bisecting a float's bits.

    If there are not so many finite logits, it is the lowest.
    """
    low, high = LOWEST_BITS, 2**31
    while high - low > 1:
        middle, count = (low + high) // 2, 0
        trial = _signed_float(middle)
        for block in range(ceil_div(size, BLOCK)):
            count += maxes[block] >= trial
        if count <= top_k:  # Otherwise the maxes settle it, so at most `top_k` blocks are ever read.
            count = _weigh(values, maxes, size, top, float32(1), trial, size)[0]
        if count == top_k:
            return trial
        low, high = (middle, high) if count > top_k else (low, middle)
    return _signed_float(low)


@jit
def _weigh(
    values: Floats, maxes: Floats, size: int, top: float32, inv_temperature: float32, value: float32, token: int
) -> tuple[int, float]:
    """The number and the mass of the tokens that rank before `token`."""
    count, mass, masses = 0, 0.0, scratch(BLOCK)
    for block in range(ceil_div(size, BLOCK)):
        if maxes[block] >= value:
            start, its_count, sums = block * BLOCK, int32(0), splat(float32(0))
            fill(masses, BLOCK, 0.0)
            for i in range(min(BLOCK, size - start)):  # With 32-bit numbers throughout, this fills whole vectors.
                is_before = _is_before(values[start + i], int32(i), value, int32(token - start))
                its_count = int32(its_count + is_before)
                masses[i] = float32(is_before) * exp((values[start + i] - top) * inv_temperature)
            for i in range(0, BLOCK, WIDTH):
                sums = sums + load(masses + i)
            count, mass = count + int(its_count), mass + lane_sum(sums)
    return count, mass


@jit
def _find_maxes(maxes: Floats, values: Floats, size: int) -> None:
    for block in range(size // BLOCK):
        largest = splat(-INFINITY)
        for start in range(0, BLOCK, WIDTH):
            some = load(values + (block * BLOCK + start))
            largest = where_less(largest, some, some, largest)
        maxes[block] = lane_max(largest)
    if size % BLOCK:
        maxes[size // BLOCK] = _largest_after(values, size, size // BLOCK, INFINITY, -1)


@jit
def _largest_after(values: Floats, size: int, block: int, value: float32, token: int) -> float32:
    """The largest logit of the block's tokens that rank after `token`."""
    largest = -INFINITY
    for i in range(block * BLOCK, min((block + 1) * BLOCK, size)):
        if values[i] > largest and _is_before(value, token, values[i], i):
            largest = values[i]
    return largest


@jit
def _first_after(values: Floats, maxes: Floats, size: int, value: float32, token: int) -> int:
    """The token that ranks next after `token`, given the maxes of all that do. It is 0 if only NaN is left."""
    best, largest = 0, maxes[0]
    for block in range(ceil_div(size, BLOCK)):
        if maxes[block] > largest:
            best, largest = block, maxes[block]
    for i in range(best * BLOCK, size):  # It passes the block's end only if the max is -inf.
        if values[i] == largest and _is_before(value, token, largest, i):
            return i
    return 0


@jit
def _is_before(value: float32, token: int | int32, other_value: float32, other: int | int32) -> bool:
    return bool((value > other_value) | ((value == other_value) & (token < other)))


@jit
def _logprob_bits(logprob: float, floor: float) -> int32:
    return float32(floor if logprob < floor else logprob).view(int32)  # Unlike `max`, this keeps a NaN.


@jit
def _signed_float(bits: int) -> float32:
    size = int32(abs(bits)).view(float32)
    return -size if bits < 0 else size


@jit
def _gumbel_noise(bits: int) -> float:
    return -math.log(-math.log1p(-min((bits + 0.5) * 2.0**-52, 1 - 2.0**-24)))


@jit
def _random_bits(stream: uint64, token: int) -> int:
    return int(int64(_mix(stream + uint64(token)) & uint64(2**52 - 1)))


@jit
def _mix(x: uint64) -> uint64:
    x = x * uint64(0x9E3779B97F4A7C15) + uint64(1)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))
