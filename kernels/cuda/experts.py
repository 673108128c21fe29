"""The MoE experts in three or four launches: a sort, two grouped matmuls, and a weighted sum.

A *pair* is a token and one of its `k` experts, numbered by its place in the flattened `chosen`. The sort lists the
pairs expert by expert and cuts each expert's run into *tiles*; a matmul program multiplies one tile by some columns of
that expert's matrix. Activations stay in pair order, and each value has one writer, so results repeat bit for bit.

Grids depend on shapes alone. If `p` pairs belong to earlier experts, expert `e` begins at tile `min(p, p // BLOCK_ROWS
+ e)`. Either term leaves room for each earlier expert's partial last tile. The first keeps a decode from launching a
tile for every expert, and the second keeps a prefill from launching one for every pair.

A batch of a few tokens is not sorted. It has a tile for each pair, of which only each expert's first is used.

Either stack may be quantised. Its product then takes the tiling of `quantized/tiles.py` that has as many rows.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.gates import squared_relu
from spillover.kernels.cuda.matmul import PLAIN, TILES_PER_GROUP, Tiling, is_tensor_friendly, multiply_tile
from spillover.kernels.cuda.quantized.tiles import NOT_PACKED, Packed, multiply_packed_tile
from spillover.kernels.cuda.quantized.widen import widen
from spillover.kernels.cuda.rowwise import apply_gate, gated
from spillover.kernels.moe import ExpertBiases, ExpertSpec
from spillover.kernels.types import Update

# For each load on an expert, the tilings to try, of which the first that fits the card is used. A column is an output
# feature, counting gate and up separately. A light load is bound by reading weights, so narrow tiles spread that over
# all SMs. A heavy one is bound by reading shared memory, which a wider tile does less often for each product.
TILINGS = (
    (Tiling(16, 32, 128, 4, 4),),
    (Tiling(64, 128, 64, 4, 4),),
    (Tiling(128, 256, 64, 8, 4), Tiling(128, 256, 32, 8, 5), Tiling(128, 128, 64, 8, 3)),
)
PLAIN_TILINGS = (Tiling(16, 32, 32, 4, 2), PLAIN)
MAX_UNSORTED_TOKENS = 16  # No tiling has fewer rows, so an expert's pairs fit one tile.
SORT_BLOCK = 2048
SUM_BLOCK = 1024

Stack = Tensor | Packed


def pick_tiling(gate_up: Stack, down: Stack, num_pairs: int, card: Card, is_batch_invariant: bool) -> Tiling:
    tilings: Sequence[Tiling] = PLAIN_TILINGS
    if all(
        is_tensor_friendly(each) if isinstance(each, Tensor) else each.dtype.itemsize == 2 for each in (gate_up, down)
    ):
        tilings = [next(each for each in choices if each.shared_bytes <= card.shared_bytes) for choices in TILINGS]
    if is_batch_invariant:
        return tilings[1]
    return next((each for each in tilings if num_pairs <= each.rows * len(down)), tilings[-1])


def run_experts(
    x: Tensor,
    gate_up: Stack,
    down: Stack,
    spec: ExpertSpec,
    biases: ExpertBiases | None,
    chosen: Tensor,
    weights: Tensor,
    tiling: Tiling,
    updates: Sequence[Update],
    widens: bool,
) -> Tensor:
    """The weighted sum of each token's experts, [tokens, hidden] like `x`.

    `gate_up` [experts, 2 * width, hidden] and `down` [experts, hidden, width] are packed, or are contiguous and in the
    dtype of `x`. `chosen` is int32 [tokens, k] and `weights` is float32 [tokens, k]. If it `widens`, a packed stack is
    first written out, as `quantized/widen.py` explains.
    """
    (num_tokens, k), num_pairs, chosen = chosen.shape, chosen.numel(), chosen.contiguous()
    order, tiles = sort_pairs(chosen, len(down), tiling.rows) if num_tokens > MAX_UNSORTED_TOKENS else (None, None)
    num_tiles = num_pairs if tiles is None else len(tiles)
    tiles_per_group, num_groups = min(num_tiles, TILES_PER_GROUP), triton.cdiv(num_tiles, TILES_PER_GROUP)

    def multiply(inputs: Tensor, stack: Stack, bias: Tensor | None, pairs_per_input: int, activates: bool) -> Tensor:
        input_scales, is_gated = None, activates and spec.is_gated
        if isinstance(stack, Packed):
            inputs, input_scales = stack.inputs(inputs, chosen)
            pairs_per_input = pairs_per_input if stack.weight.order is None else 1
            stack = widen(stack) if widens and input_scales is None else stack
        if isinstance(stack, Packed):
            num_columns, arguments = stack.weight.shape[1], stack.arguments_for(stack.tiling(tiling.rows))
        else:
            num_columns, depth = stack.shape[1:]
            arguments = NOT_PACKED | {"matrices": stack, "DEPTH": depth} | tiling.arguments
        out = x.new_empty(num_pairs, num_columns // 2 if is_gated else num_columns)
        _grouped_matmul[tiles_per_group, triton.cdiv(num_columns, arguments["BLOCK_COLUMNS"]), num_groups](
            inputs.contiguous(),
            out=out,
            chosen=chosen,
            order=order,
            tiles=tiles,
            num_tiles=num_tiles,
            input_scales=input_scales,
            biases=bias,
            K=k,
            PAIRS_PER_INPUT=pairs_per_input,
            NUM_COLUMNS=num_columns,
            IS_GATED=is_gated,
            ACTIVATION=spec.activation if activates else None,
            LIMIT=spec.limit,
            **arguments,
        )
        return out

    gate_up_bias, down_bias = biases or (None, None)
    activations = multiply(x, gate_up, gate_up_bias, k, activates=not updates)
    if updates:  # Adapters add to the products before the activation, so it is not fused.
        updates[0](activations, x)
        activations = apply_gate(activations, spec) if spec.is_gated else squared_relu(activations)
    terms = multiply(activations, down, down_bias, 1, activates=False)
    if updates:
        updates[1](terms, activations)
    out, size = x.new_empty(x.shape), x.shape[1]
    _sum_terms[num_tokens, triton.cdiv(size, SUM_BLOCK)](terms, weights.contiguous(), out, k, size, SUM_BLOCK)
    return out


def sort_pairs(chosen: Tensor, num_experts: int, tile_rows: int, skips_some: bool = False) -> tuple[Tensor, Tensor]:
    """The pairs in order of expert, and the tiles. With `skips_some`, a pair whose expert is negative is in no tile."""
    num_pairs = chosen.numel()
    order, shape = chosen.new_empty(num_pairs), (min(num_pairs, num_pairs // tile_rows + num_experts), 3)
    tiles = chosen.new_zeros(shape) if skips_some else chosen.new_empty(shape)  # No program writes the skipped tiles.
    _sort_pairs[(num_experts,)](
        chosen.contiguous(), order, tiles, num_pairs, BLOCK_ROWS=tile_rows, BLOCK=SORT_BLOCK, num_warps=8
    )
    return order, tiles


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_pairs"], do_not_specialize_on_alignment=["chosen"]
)
def _sort_pairs(
    chosen: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    num_pairs: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs one program per expert. A row of `tiles` is (expert, start, end) in `order`, and empty in an unused tile."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        experts = tl.load(chosen + first + lanes, mask=first + lanes < num_pairs, other=expert)
        earlier += (experts < expert).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, num_pairs, BLOCK):
        pairs = first + lanes
        ours = tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1) == expert
        tl.store(order + end + tl.cumsum(ours.to(tl.int32), 0) - 1, pairs, mask=ours)
        end += tl.sum(ours.to(tl.int32))

    first_tile = tl.minimum(start, start // BLOCK_ROWS + expert)
    num_tiles = tl.minimum(end, end // BLOCK_ROWS + expert + 1) - first_tile
    for tile in range(num_tiles):
        entry = tiles + (first_tile + tile) * 3
        tl.store(entry, expert)
        tl.store(entry + 1, start + tile * BLOCK_ROWS)
        tl.store(entry + 2, end)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_tiles"], do_not_specialize_on_alignment=["chosen"]
)
def _grouped_matmul(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    input_scales: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    span: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    IS_WEIGHT_LEFT: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Writes each pair's product, after its `ACTIVATION` unless that is None."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if tile >= num_tiles:
        return
    rows = tl.arange(0, BLOCK_ROWS)
    if tiles is None:  # A row is a token, and is real if the token chose this tile's expert.
        expert = tl.load(chosen + tile)
        pairs = tl.full([BLOCK_ROWS], num_tiles, tl.int32)
        for place in tl.static_range(K):
            theirs = rows * K + place
            pairs = tl.where(tl.load(chosen + theirs, mask=theirs < num_tiles, other=-1) == expert, theirs, pairs)
        is_real, is_used = pairs < num_tiles, tl.min(pairs) == tile
    else:
        expert, start, end = tl.load(tiles + tile * 3), tl.load(tiles + tile * 3 + 1), tl.load(tiles + tile * 3 + 2)
        is_real, is_used = start + rows < end, start < end
        pairs = tl.load(order + start + rows, mask=is_real, other=0)
    if not is_used:
        return

    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    real_columns = columns < NUM_COLUMNS
    if IS_GATED:
        # Interleave the gate and up columns, so that one product computes both and each pair lands in one thread.
        columns = columns // 2 + columns % 2 * (NUM_COLUMNS // 2)
    inputs = (pairs // PAIRS_PER_INPUT).to(tl.int64)
    if scales is None:
        left = x + inputs[:, None] * DEPTH
        right = matrices + (expert.to(tl.int64) * NUM_COLUMNS + columns[None, :]) * DEPTH
        product = multiply_tile(left, right, is_real[:, None], real_columns[None, :], DEPTH, BLOCK_DEPTH)
    else:
        read = expert.to(tl.int64) * NUM_COLUMNS + tl.minimum(columns, NUM_COLUMNS - 1)
        product = multiply_packed_tile(
            x, input_scales, matrices, scales, zeros, row_scales, inputs, read, is_real, 0, span,
            ELEMENT, GROUP_SIZE, DEPTH, BLOCK_DEPTH, IS_WHOLE, IS_WEIGHT_LEFT,
        )  # fmt: skip
    if biases is not None:
        product += tl.load(biases + expert * NUM_COLUMNS + columns, mask=real_columns)[None, :]
    # It is rounded before the activation, so that a token gets the same bits beside one that has an adapter.
    product = product.to(out.dtype.element_ty)
    if IS_GATED:
        gate, up = tl.split(tl.reshape(product.to(tl.float32), [BLOCK_ROWS, BLOCK_COLUMNS // 2, 2]))
        _store_columns(out, gated(gate, up, ACTIVATION, LIMIT), pairs, is_real, NUM_COLUMNS // 2)
    elif ACTIVATION == "relu2":
        wide = product.to(tl.float32)
        _store_columns(out, tl.where(wide < 0, 0.0, wide * wide), pairs, is_real, NUM_COLUMNS)
    else:
        _store_columns(out, product, pairs, is_real, NUM_COLUMNS)


@triton.jit  # type: ignore[untyped-decorator]
def _store_columns(out: tl.tensor, values: tl.tensor, pairs: tl.tensor, is_real: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    target = out + pairs.to(tl.int64)[:, None] * SIZE + columns
    tl.store(target, values.to(out.dtype.element_ty), mask=is_real[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize_on_alignment=["weights"])  # type: ignore[untyped-decorator]
def _sum_terms(
    terms: tl.tensor, weights: tl.tensor, out: tl.tensor, K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(K):
        pair = token * K + place
        total += tl.load(terms + pair * SIZE + columns, mask=columns < SIZE, other=0.0) * tl.load(weights + pair)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), mask=columns < SIZE)
