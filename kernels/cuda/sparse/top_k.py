"""Chooses each token's best scores exactly, in two passes over them and with no sort.

The first pass keeps the maximum of each lane, with at least twice as many lanes as there are scores to choose. The
k-th best of those is a floor for the k-th best of all. The second pass lists the *candidates* that reach the floor, in
order of position. They seldom outnumber the lanes, so the search for the true threshold runs in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

_LOWEST, _NOT_FINITE = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)  # No finite score has either rank.


def choose_best(
    ranks: Tensor, candidates: Tensor, rows: Tensor, ends: Tensor, page_table: Tensor, page_size: int, choice: Tensor
) -> None:
    """Fills `choice` [tokens, top_k] from `ranks` [tokens, width]. `candidates` is scratch of the same shape."""
    (num_tokens, width), top_k = ranks.shape, choice.shape[1]
    num_lanes = max(128, 2 * triton.next_power_of_2(top_k))
    _choose[num_tokens,](
        ranks, candidates, rows, ends, page_table, choice, page_table.stride(0), width, top_k, page_size, num_lanes,
        num_warps=min(16, num_lanes // 128),
    )  # fmt: skip


@triton.jit  # type: ignore[untyped-decorator]
def as_ranks(scores: tl.tensor) -> tl.tensor:
    """Maps float32 scores to int32 that sort as they do. Both zeros have one rank."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude >= 0x7F800000, _NOT_FINITE, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["rows", "ends", "page_table", "choice"]
)
def _choose(
    ranks: tl.tensor,
    candidates: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    choice: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_LANES: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0), tl.arange(0, NUM_LANES)
    ranks, candidates, choice = ranks + token * width, candidates + token * width, choice + token.to(tl.int64) * TOP_K
    page_ids, end = page_table + tl.load(rows + token).to(tl.int64) * table_stride, tl.load(ends + token)
    best = tl.full([NUM_LANES], _LOWEST, tl.int32)
    for first in range(0, tl.where(end > TOP_K, end, 0), NUM_LANES):
        best = tl.maximum(best, tl.load(ranks + first + lanes, mask=first + lanes < end, other=_LOWEST))
    if (end <= TOP_K) | (tl.max(best) == _NOT_FINITE):
        is_seen = lanes < tl.where(end <= TOP_K, end, 0)
        tl.store(choice + lanes, tl.where(is_seen, _slots(page_ids, lanes, is_seen, PAGE_SIZE), -1), mask=lanes < TOP_K)
        return

    count = tl.full([], 0, tl.int32)
    floor = _kth_best(best, ranks, candidates, count, TOP_K)
    for first in range(0, end, NUM_LANES):
        is_high = tl.load(ranks + first + lanes, mask=first + lanes < end, other=_LOWEST) >= floor
        tl.store(candidates + count + tl.cumsum(is_high.to(tl.int32), 0) - 1, first + lanes, mask=is_high)
        count += tl.sum(is_high.to(tl.int32))
    tl.debug_barrier()  # Other threads read the candidates than wrote them.

    _, held = _read(ranks, candidates, lanes, count)
    threshold = _kth_best(held, ranks, candidates, count, TOP_K)
    ties_left = TOP_K - _count_reaching(threshold + 1, held, ranks, candidates, count)
    num_chosen = tl.full([], 0, tl.int32)
    for first in range(0, count, NUM_LANES):
        positions, values = _read(ranks, candidates, first + lanes, count)
        is_tie = (values == threshold).to(tl.int32)
        is_chosen = (values > threshold) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties_left))
        places = num_chosen + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(choice + places, _slots(page_ids, positions, is_chosen, PAGE_SIZE), mask=is_chosen)
        num_chosen += tl.sum(is_chosen.to(tl.int32))
        ties_left -= tl.sum(is_tie)


@triton.jit  # type: ignore[untyped-decorator]
def _slots(page_ids: tl.tensor, positions: tl.tensor, real: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(page_ids + positions // PAGE_SIZE, mask=real, other=0) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit  # type: ignore[untyped-decorator]
def _read(ranks: tl.tensor, candidates: tl.tensor, places: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The positions and ranks of some candidates."""
    positions = tl.load(candidates + places, mask=places < count, other=0)
    return positions, tl.load(ranks + positions, mask=places < count, other=_LOWEST)


@triton.jit  # type: ignore[untyped-decorator]
def _count_reaching(
    level: tl.tensor, held: tl.tensor, ranks: tl.tensor, candidates: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Counts among `held`, which stand for the first candidates, and among any of the `count` that come after them."""
    reaching = (held >= level).to(tl.int32)
    for first in range(held.shape[0], count, held.shape[0]):
        _, values = _read(ranks, candidates, first + tl.arange(0, held.shape[0]), count)
        reaching += (values >= level).to(tl.int32)
    return tl.sum(reaching)


@triton.jit  # type: ignore[untyped-decorator]
def _kth_best(
    held: tl.tensor, ranks: tl.tensor, candidates: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """The highest level that TOP_K ranks reach. It finds the sign, and then one bit at a time."""
    level = tl.where(_count_reaching(0, held, ranks, candidates, count) >= TOP_K, 0, _LOWEST).to(tl.int32)
    for bit in range(31):
        trial = level + (0x40000000 >> bit)
        level = tl.where(_count_reaching(trial, held, ranks, candidates, count) >= TOP_K, trial, level)
    return level
