"""The gated delta rule and Mamba 2 for prefills: `TILE` tokens at a time, as products on tensor cores.

For one head and one tile, with the state S [key dim, value dim] as it was before the tile, and a row for each token:

    U = V                                for Mamba
    U = solver @ (V - erase * K @ S)     for the delta rule, where each token's update depends on those before it
    O = read * Q @ S + scores @ U
    S = kept * S + K.T @ (write * U)

`_prepare_tiles` makes the two matrices and the four factors, none of which depends on S, for all tiles at once.
`_scan_tiles` then takes a sequence's tiles in order, with S in registers. So no state but the last is ever stored.
Sums and the state are float32, and a product's inputs are rounded to 16 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.recurrent.scan import ScanInputs
from spillover.kernels.cuda.recurrent.shared import (
    BATCH_TENSORS,
    inverse_norm,
    row_starts,
    softplus,
    state_arguments,
    sum_squares,
)
from spillover.kernels.recurrent import StateArray, StateBatch

LOG_TILE = tl.constexpr(6)
TILE = tl.constexpr(1 << LOG_TILE.value)
READ, WRITE, KEPT, ERASE = map(tl.constexpr, range(4))
NUM_FACTORS = tl.constexpr(4)
# A token that keeps less than exp(-30) has forgotten all. A lower logarithm would only cost later tokens their digits.
MIN_LOG_KEPT = tl.constexpr(-30.0)
MAX_WIDTH = 256  # A wider state does not fit a program's registers.


def scan_prefills(inputs: ScanInputs, out: Tensor, state: StateArray, batch: StateBatch, card: Card) -> None:
    """Writes the results of the sequences after the decodes to `out`."""
    (num_tokens, num_heads, value_dim), num_decodes = out.shape, batch.num_decodes
    num_seqs, block_width = len(batch.sources) - num_decodes, max(16, triton.next_power_of_2(state.width))
    block_rows, num_warps, num_stages = _pick_tiling(card, block_width)
    scores = out.new_empty(num_heads, num_tokens, TILE.value)
    solvers = None if inputs.beta is None else torch.empty_like(scores)
    factors = out.new_empty(num_heads, num_tokens, NUM_FACTORS.value, dtype=torch.float32)
    _prepare_tiles[(num_tokens - num_decodes) // TILE.value + num_seqs, num_heads](
        *(scores, solvers, factors, num_tokens, batch.query_starts[num_decodes:], num_seqs),
        **inputs.queries_and_keys | inputs.gates,
        WIDTH=state.width,
        BLOCK_WIDTH=min(block_width, 32),
        num_warps=min(num_warps, 4),
        maxnreg=255,
    )
    _scan_tiles[triton.cdiv(value_dim, block_rows), num_heads, num_seqs](
        *(scores, solvers, factors, num_tokens, out, inputs.v, inputs.v.stride(0)),
        **inputs.queries_and_keys | state_arguments(state, batch, num_decodes),
        VALUE_DIM=value_dim,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_stages=num_stages,
        num_warps=num_warps,
        maxnreg=255,
    )


def _pick_tiling(card: Card, block_width: int) -> tuple[int, int, int]:
    """A program's rows of the state, warps and stages. They are chosen from the compiler's output, not from timings."""
    if 100 <= card.arch < 120 and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8):
        return 16, 2, 1  # With more warps, these versions compile a loop of chained products with a race on a B200.
    if card.arch == 90:  # It multiplies straight from shared memory, where other cards' registers fill with the keys.
        return 32, 4, 2
    return (16, 4, 2) if block_width < MAX_WIDTH else (16, 8, 1)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_tokens", "num_seqs", "dt_stride", "beta_stride"],
    do_not_specialize_on_alignment=["query_starts", "dt", "beta"],
)
def _prepare_tiles(
    scores: tl.tensor,
    solvers: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    query_starts: tl.tensor,
    num_seqs: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    skip: tl.tensor,
    rate: tl.tensor,
    dt_bias: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    seq, first = _find_tile(query_starts, num_seqs)
    head, end = tl.program_id(1), tl.load(query_starts + seq + 1)
    if first >= end:
        return
    places = tl.arange(0, TILE)
    tokens, later, earlier = (first + places).to(tl.int64), places[:, None], places[None, :]
    real, slots, in_group = tokens < end, head * num_tokens + tokens, head // HEADS_PER_GROUP * WIDTH

    # The queries and keys are multiplied as they are, which is exact. Their scales go into the matrices and factors.
    matrix, overlaps = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    query_squares, key_squares = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for done in range(0, WIDTH, BLOCK_WIDTH):
        dims = done + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = real[:, None] & (dims < WIDTH)
        queries = tl.load(q + tokens[:, None] * q_stride + (in_group + dims), mask=inside, other=0.0)
        keys = tl.load(k + tokens[:, None] * k_stride + (in_group + dims), mask=inside, other=0.0)
        matrix = tl.dot(queries, tl.trans(keys), matrix)
        if beta is not None:
            overlaps = tl.dot(keys, tl.trans(keys), overlaps)
            query_squares += sum_squares(queries)
            key_squares += sum_squares(keys)

    steps = softplus(
        tl.load(dt + tokens * dt_stride + head, mask=real, other=0.0).to(tl.float32) + tl.load(dt_bias + head)
    )
    logs = tl.where(real, -tl.load(rate + head) * steps, 0.0)
    logs = tl.where(logs < MIN_LOG_KEPT, MIN_LOG_KEPT, logs)
    so_far, total = tl.cumsum(logs, 0), tl.sum(logs, 0)
    decays = tl.exp(tl.where(later >= earlier, so_far[:, None] - so_far[None, :], -float("inf")))

    if beta is not None:
        query_scales, key_scales = inverse_norm(query_squares) * WIDTH**-0.5, inverse_norm(key_squares)
    else:
        query_scales, key_scales = tl.full([TILE], 1.0, tl.float32), steps
    decays *= key_scales[None, :]
    matrix *= query_scales[:, None] * decays
    if skip is not None:
        matrix += tl.where(later == earlier, tl.load(skip + head), 0.0)
    in_matrix, own_factors = slots[:, None] * TILE + earlier, factors + slots * NUM_FACTORS
    tl.store(scores + in_matrix, matrix, mask=real[:, None])
    tl.store(own_factors + READ, tl.exp(so_far) * query_scales, mask=real)
    tl.store(own_factors + WRITE, tl.exp(total - so_far) * key_scales, mask=real)
    tl.store(own_factors + KEPT, tl.exp(total), mask=real)

    if beta is not None:
        tl.store(own_factors + ERASE, tl.exp(so_far) * key_scales, mask=real)
        strengths = tl.sigmoid(tl.load(beta + tokens * beta_stride + head, mask=real, other=0.0).to(tl.float32))
        overlaps *= (strengths * key_scales)[:, None] * decays
        solver = _invert(overlaps.to(tl.float16)) * strengths[None, :]
        tl.store(solvers + in_matrix, solver, mask=real[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def _find_tile(query_starts: tl.tensor, num_seqs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and the first of its tokens. A sequence's last program may begin past its end.

    Sequence `s` has the programs from `s + start // TILE` on. So a search finds it, and the host need plan nothing.
    """
    program, base = tl.program_id(0), tl.load(query_starts)
    seq, past = program * 0, num_seqs
    while past - seq > 1:
        middle = (seq + past) // 2
        has_begun = middle + (tl.load(query_starts + middle) - base) // TILE <= program
        seq, past = tl.where(has_begun, middle, seq), tl.where(has_begun, past, middle)
    start = tl.load(query_starts + seq)
    return seq, start + (program - seq - (start - base) // TILE) * TILE


@triton.jit  # type: ignore[untyped-decorator]
def _invert(overlaps: tl.tensor) -> tl.tensor:
    """The inverse of the matrix with ones on its diagonal and `overlaps` below that.

    Each round doubles the inverted blocks on the diagonal, as [[A, 0], [C, B]] has -B⁻¹ C A⁻¹ in its inverse's corner.
    No entry of either matrix exceeds 1, so the products use float16, which has more digits than bfloat16.
    """
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    levels = tl.where(rows > columns, rows ^ columns, 0)  # Its highest bit is the round whose corner has the entry.
    inverse = tl.where(rows == columns, 1.0, tl.where(levels == 1, -overlaps, 0.0)).to(tl.float16)
    for level in range(1, LOG_TILE):
        corners = tl.where(levels >> level == 1, overlaps, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
    return inverse


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=BATCH_TENSORS
)
def _scan_tiles(
    scores: tl.tensor,
    solvers: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    out: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    pool: tl.tensor,
    parts: tl.tensor,
    offsets: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    NUM_PARTS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """A program has a block of the state's rows, which are the columns of `memory`."""
    OUT_STRIDE: tl.constexpr = NUM_HEADS * VALUE_DIM
    dtype: tl.constexpr = out.dtype.element_ty
    head, seq = tl.program_id(1), tl.program_id(2)
    in_head, dims = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    rows, is_row, is_dim = head * VALUE_DIM + in_head, in_head < VALUE_DIM, dims < WIDTH
    source = row_starts(parts, offsets, sources + seq * NUM_PARTS, rows, is_row, PAGE_STRIDE, ALIGNMENT)
    memory = tl.load(pool + source[None, :] + dims[:, None], mask=is_dim[:, None] & is_row[None, :], other=0.0)
    places, in_group = tl.arange(0, TILE)[:, None], head // HEADS_PER_GROUP * WIDTH + dims[None, :]
    in_matrix = places * TILE + tl.arange(0, TILE)[None, :]
    end = tl.load(query_starts + seq + 1)
    for first in range(tl.load(query_starts + seq), end, TILE):
        # Only the tile's own address has 64 bits. Those of all its values would not fit in the registers.
        token, real = tl.cast(first, tl.int64), places < end - first
        slot, has_dim, has_row = head * num_tokens + token, real & is_dim[None, :], real & is_row[None, :]
        own_factors = factors + slot * NUM_FACTORS + places * NUM_FACTORS
        keys = tl.load(k + token * k_stride + (places * k_stride + in_group), mask=has_dim, other=0.0)
        updates = tl.load(v + token * v_stride + (places * v_stride + rows[None, :]), mask=has_row, other=0.0)
        rounded = memory.to(dtype)
        if solvers is not None:
            errors = updates - tl.load(own_factors + ERASE, mask=real, other=0.0) * tl.dot(keys, rounded)
            updates = tl.dot(tl.load(solvers + slot * TILE + in_matrix, mask=real, other=0.0), errors.to(dtype))
        queries = tl.load(q + token * q_stride + (places * q_stride + in_group), mask=has_dim, other=0.0)
        results = tl.load(own_factors + READ, mask=real, other=0.0) * tl.dot(queries, rounded)
        results = tl.dot(tl.load(scores + slot * TILE + in_matrix, mask=real, other=0.0), updates.to(dtype), results)
        tl.store(out + token * OUT_STRIDE + (places * OUT_STRIDE + rows[None, :]), results, mask=has_row)
        written = tl.load(own_factors + WRITE, mask=real, other=0.0) * updates
        memory = tl.dot(tl.trans(keys), written.to(dtype), memory * tl.load(factors + slot * NUM_FACTORS + KEPT))
    target = row_starts(parts, offsets, targets + seq * NUM_PARTS, rows, is_row, PAGE_STRIDE, ALIGNMENT)
    tl.store(pool + target[None, :] + dims[:, None], memory, mask=is_dim[:, None] & is_row[None, :])
