"""Reads a row of logits by blocks, and summarises them. A token's *score* is its logit, less the largest, over the
temperature. Its *mass* is the exponential of that, and its *Gumbel score* is its score plus its noise. The token drawn
is the argmax of the Gumbel scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.sampling import LOWEST_TEMPERATURE, RowSampling

BLOCK = tl.constexpr(128)
BLOCKS_PER_PROGRAM = 8  # gives each thread of four warps 16 bytes, in a 16-bit dtype
LARGEST = tl.constexpr(2.0**127)  # Logits are clamped to this size, so that no difference of two is NaN.
INFINITY = tl.constexpr(float("inf"))
# A block's summary: its largest logit, its mass and its highest Gumbel score, both as if the row had no larger logit,
# and the logit of the token that has that score.
MAX_LOGIT, MASS, MAX_GUMBEL, ARGMAX_LOGIT, _NUM_FIELDS = map(tl.constexpr, range(5))
_ROW_SIZE, _LOWEST_TEMPERATURE = map(tl.constexpr, (len(RowSampling._fields), LOWEST_TEMPERATURE))


def summarise(logits: Tensor, rows: Tensor | None) -> Tensor:
    """Returns [rows, fields, blocks]. With no `rows`, from `pack_rows`, the temperature is 1 and there is no noise."""
    num_blocks = triton.cdiv(logits.shape[1], BLOCK.value)
    width = max(triton.next_power_of_2(num_blocks), BLOCKS_PER_PROGRAM)
    summaries = logits.new_empty(len(logits), _NUM_FIELDS.value, width, dtype=torch.float32)
    _summarise[len(logits), triton.cdiv(num_blocks, BLOCKS_PER_PROGRAM)](
        logits, rows, summaries, VOCAB=logits.shape[1], WIDTH=width, BLOCKS=BLOCKS_PER_PROGRAM
    )
    return summaries


@triton.jit  # type: ignore[untyped-decorator]
def _summarise(
    logits: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = read_logits(logits, tokens, VOCAB)
    maxes = tl.maximum(tl.max(values, 1), -LARGEST)
    out = summaries + tl.program_id(0) * _NUM_FIELDS * WIDTH + blocks
    tl.store(out + MAX_LOGIT * WIDTH, maxes)
    if rows is None:
        tl.store(out + MASS * WIDTH, tl.sum(tl.exp(values - maxes[:, None]), 1))
    else:
        stream, temperature, _, _, _ = read_row(rows)
        if temperature > 0:
            scores = (values - maxes[:, None]) * (1 / temperature)
            gumbel_scores = scores + gumbel_noise(stream, tokens)
            best = tl.max(gumbel_scores, 1)
            tl.store(out + MASS * WIDTH, add_masses(tl.exp(scores), 1))
            tl.store(out + MAX_GUMBEL * WIDTH, best)
            tl.store(out + ARGMAX_LOGIT * WIDTH, tl.max(tl.where(gumbel_scores == best[:, None], values, -INFINITY), 1))


@triton.jit  # type: ignore[untyped-decorator]
def read_logits(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """This program's row, in float32. NaN reads as the largest number, and only tokens past the end read as -inf."""
    values = tl.load(logits + tl.program_id(0).to(tl.int64) * VOCAB + tokens, mask=tokens < VOCAB).to(tl.float32)
    return tl.where(tokens < VOCAB, tl.where(values < LARGEST, tl.maximum(values, -LARGEST), LARGEST), -INFINITY)


@triton.jit  # type: ignore[untyped-decorator]
def read_field(summaries: tl.tensor, FIELD: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """One field for all the blocks of this program's row. Blocks past the end have no mass, and are otherwise -inf."""
    blocks = tl.arange(0, WIDTH)
    source = summaries + (tl.program_id(0) * _NUM_FIELDS + FIELD) * WIDTH + blocks
    return tl.load(source, mask=blocks * BLOCK < VOCAB, other=0.0 if FIELD == MASS else -INFINITY)


@triton.jit  # type: ignore[untyped-decorator]
def read_row(rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's stream of noise, temperature, top-k, top-p and min-p."""
    row = rows + tl.program_id(0) * _ROW_SIZE
    stream = _mix(_mix(tl.load(row).to(tl.uint64)) + tl.load(row + 1).to(tl.uint64))
    temperature = tl.load(row + 2).to(tl.float64, bitcast=True)
    temperature = tl.where(temperature > 0, tl.maximum(temperature.to(tl.float32), _LOWEST_TEMPERATURE), 0.0)
    top_p = tl.load(row + 4).to(tl.float64, bitcast=True).to(tl.float32)
    min_p = tl.load(row + 5).to(tl.float64, bitcast=True).to(tl.float32)
    return stream, temperature, tl.load(row + 3).to(tl.int32), top_p, min_p


@triton.jit  # type: ignore[untyped-decorator]
def add_masses(masses: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Sums in fixed point, where the order is of no account.

    The order follows the logits' dtype, and they are float32 whenever any row of the batch has been processed.
    """
    return tl.sum((masses * 2.0**40).to(tl.int64), AXIS).to(tl.float32) * 2.0**-40


@triton.jit  # type: ignore[untyped-decorator]
def is_before(values: tl.tensor, tokens: tl.tensor, value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whether each of `tokens` ranks before `token`, given their logits."""
    return (values > value) | ((values == value) & (tokens < token))


@triton.jit  # type: ignore[untyped-decorator]
def first_largest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest id that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, 2**30))


@triton.jit  # type: ignore[untyped-decorator]
def gumbel_noise(stream: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = (_mix(stream + tokens.to(tl.uint64)) << 12) >> 12
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    # This is -log1p(-u), which Triton's interpreter lacks. The series keeps what 1 - u would round away.
    return -tl.log(tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(1 - u)))


@triton.jit  # type: ignore[untyped-decorator]
def _mix(x: tl.tensor) -> tl.tensor:
    x = x * 0x9E3779B97F4A7C15 + 1
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
