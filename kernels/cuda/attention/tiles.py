"""Attention's two kernels. One computes the items that `plan.py` lists, and the other merges the parts of split tiles.

A row is one query head of one token. A tile's rows all belong to one KV head, so its K and V are read once for the
whole group. A key may be longer than its value, by a short *tail*: MLA's RoPE part. The two are scored separately, so
512 + 64 needs no padding, and a 16-bit latent is loaded once for both QK and PV.

Each table begins with its length, so a captured graph follows every later plan. A row's arithmetic depends only on
the tiling and on where its splits begin: a key that it does not see, a block of them or a split of them changes no bit.
"""

import triton
import triton.language as tl

from spillover.kernels.cuda.attention.plan import ITEM_SIZE, MERGE_SIZE
from spillover.kernels.cuda.fp8 import load_widened

MIN_DOT_SIZE = tl.constexpr(16)  # what `tl.dot` accepts on every side, in every dtype and supported version
LOG2_E = tl.constexpr(1.4426950408889634)  # the hardware's exponential is base 2
NO_KEYS = tl.constexpr(-1e30)  # the max of a row that has seen no key; with minus infinity it would compute NaN
_ITEM_SIZE, _MERGE_SIZE = tl.constexpr(ITEM_SIZE), tl.constexpr(MERGE_SIZE)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride", "num_kv_heads"],
    do_not_specialize_on_alignment=["lse", "items", "page_table", "sinks"],
)
def attend_tiles(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [parts, heads, value dim]
    lse: tl.tensor,  # [parts, heads]: the log-sum-exp of each part's scores, in base 2
    items: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    num_kv_heads: tl.tensor,
    scale: tl.tensor,  # of the scores, with the keys' own scale in it
    v_scale: tl.tensor,  # or None
    sinks: tl.tensor,  # [heads], or None
    NUM_PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PLANE_GAP: tl.constexpr,  # what the heads that `kv` leaves out add to a plane
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    SHARES_TASKS: tl.constexpr,
) -> None:
    """A task is one item for one block of heads.

    A graph's grid is fixed, so with `SHARES_TASKS` a program may take several tasks, or none. Otherwise it takes one,
    and the loop compiles away, which frees the registers that a prefill's tile needs.
    """
    tasks_per_item = num_kv_heads * ((GROUP + TILE_HEADS - 1) // TILE_HEADS)
    plane_size = num_kv_heads * HEAD_STRIDE + PLANE_GAP
    first_task = tl.program_id(0)
    end_task = tl.load(items) * tasks_per_item if SHARES_TASKS else first_task + 1
    for task in range(first_task, end_task, tl.num_programs(0) if SHARES_TASKS else 1):
        item = items + 1 + task // tasks_per_item * _ITEM_SIZE
        first_token, num_tokens, position = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
        page_ids = page_table + tl.load(item + 3).to(tl.int64) * table_stride
        start, end = tl.load(item + 4), tl.load(item + 5)
        first_part, num_splits = tl.load(item + 6).to(tl.int64), tl.load(item + 7)

        kv_head = task % num_kv_heads
        rows = tl.arange(0, BLOCK_ROWS)[:, None]
        tokens = rows // TILE_HEADS
        in_group = task % tasks_per_item // num_kv_heads * TILE_HEADS + rows % TILE_HEADS
        heads = kv_head * GROUP + in_group
        real = (tokens < num_tokens) & (in_group < GROUP)
        head = kv + kv_head * HEAD_STRIDE

        # A weight of zero does not remove a NaN, so the keys end before a value that would spoil earlier tokens.
        sound_end = _first_spoilt(
            head + (NUM_PLANES - 1) * plane_size, page_ids, NUM_PLANES * plane_size, tl.maximum(start, position + 1),
            end, PAGE_SIZE, DIM, VALUE_DIM, BLOCK_ROWS // TILE_HEADS,
        )  # fmt: skip
        result, row_max, total = _softmax(
            q + first_token * q_stride + (tokens * q_stride + heads * DIM), real, position, tokens,
            head, plane_size, page_ids, start, sound_end, scale,
            NUM_PLANES, PAGE_SIZE, DIM, VALUE_DIM, WINDOW, SOFT_CAP, BLOCK_KEYS, SKIPS_MASKS,
        )  # fmt: skip
        row_max, total, factor = row_max[:, None], total[:, None], 1 if v_scale is None else v_scale
        if sinks is not None:  # A row's sink counts once: in the split that has the row's own key.
            is_own = real & (start <= position + tokens) & (position + tokens < end)
            sink = tl.load(sinks + heads, mask=is_own, other=float("-inf")) * LOG2_E
            new_max = tl.maximum(row_max, sink)
            decay = tl.exp2(row_max - new_max)
            row_max, total, factor = new_max, total * decay + tl.exp2(sink - new_max), factor * decay
        total = tl.where(total == 0, 1.0, total)
        total = tl.where((sound_end < end) & (position + tokens >= sound_end), float("nan"), total)
        result *= factor / total

        dims = columns(VALUE_DIM)
        if num_splits == 1:
            target = out + first_token * out_stride + (tokens * out_stride + heads * VALUE_DIM)
            tl.store(target + dims, result.to(out.dtype.element_ty), mask=real & (dims < VALUE_DIM))
        else:
            index = (first_part + tokens * num_splits) * (num_kv_heads * GROUP) + heads
            tl.store(parts + index * VALUE_DIM + dims, result, mask=real & (dims < VALUE_DIM))
            tl.store(lse + index, row_max + tl.log2(total), mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def columns(SIZE: tl.constexpr) -> tl.tensor:
    """Column indices [1, SIZE], padded to a size that `tl.dot` accepts."""
    BLOCK: tl.constexpr = MIN_DOT_SIZE if SIZE < MIN_DOT_SIZE else triton.next_power_of_2(SIZE)
    return tl.arange(0, BLOCK)[None, :]


@triton.jit  # type: ignore[untyped-decorator]
def _first_spoilt(
    values: tl.tensor,  # one head's, in page 0
    page_ids: tl.tensor,
    page_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """The first position in [start, end) whose value is not finite, or else `end`. They are all the tile's own."""
    found = end
    if TILE_TOKENS > 1:  # noqa: SIM102, since only this test is made at compile time
        if start < end:
            keys, dims = start + tl.arange(0, triton.next_power_of_2(TILE_TOKENS))[:, None], columns(VALUE_DIM)
            pages = tl.load(page_ids + keys // PAGE_SIZE, mask=keys < end, other=0).to(tl.int64)
            pointers = values + pages * page_stride + (keys % PAGE_SIZE * DIM + dims)
            own = load_widened(pointers, (keys < end) & (dims < VALUE_DIM), tl.float32)
            found = tl.min(tl.where(tl.abs(own) < float("inf"), end, keys))
    return found


@triton.jit  # type: ignore[untyped-decorator]
def _softmax(
    queries: tl.tensor,  # [rows, 1] pointers
    real: tl.tensor,  # [rows, 1] False for padding rows
    position: tl.tensor,  # of the tile's first token
    tokens: tl.tensor,  # [rows, 1] each row's token within the tile
    head: tl.tensor,  # the KV head's keys in page 0
    plane_size: tl.tensor,
    page_ids: tl.tensor,  # the sequence's row of the page table
    start: tl.tensor,  # a multiple of BLOCK_KEYS
    end: tl.tensor,  # a multiple of BLOCK_KEYS, or past the position of every row that is kept
    scale: tl.tensor,
    NUM_PLANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax over keys [start, end): each row's weighted sum of values, its max and its sum of weights."""
    dims = columns(VALUE_DIM)
    query = tl.load(queries + dims, mask=real & (dims < VALUE_DIM), other=0.0)
    if DIM > VALUE_DIM:
        tail = VALUE_DIM + columns(DIM - VALUE_DIM)
        query_tail = tl.load(queries + tail, mask=real & (tail < DIM), other=0.0)
    lanes = tl.arange(0, BLOCK_KEYS)
    in_block = (lanes % PAGE_SIZE)[:, None] * DIM
    to_base_2 = (SOFT_CAP if SOFT_CAP > 0 else scale) * LOG2_E
    IS_FP8: tl.constexpr = head.dtype.element_ty != query.dtype
    # FP8 widens to float16 much faster than to bfloat16. No weight exceeds 1, so float16 holds the weights too.
    V_DTYPE: tl.constexpr = tl.float16 if IS_FP8 and query.dtype == tl.bfloat16 else query.dtype

    row_max = tl.full([query.shape[0]], NO_KEYS, tl.float32)
    total = tl.full([query.shape[0]], 0, tl.float32)
    result = tl.full(query.shape, 0, tl.float32)
    # With SKIPS_MASKS, the whole blocks before the tile's first token have a loop of their own, with no causal mask.
    # A branch around the mask would hide from Triton that one product feeds the other, and spoil its layout.
    edge = start
    if SKIPS_MASKS:
        edge += tl.maximum(tl.minimum(end, position + 1) - start, 0) // BLOCK_KEYS * BLOCK_KEYS
    for IS_MASKED in tl.static_range(0 if SKIPS_MASKS else 1, 2):
        for first in tl.range(
            edge if IS_MASKED else start, end if IS_MASKED else edge, BLOCK_KEYS,
            num_stages=1 if SKIPS_MASKS and IS_MASKED else None,
        ):  # fmt: skip
            keys = first + lanes
            # Masking the scores is not enough: an unused slot may hold NaN, which a weight of zero does not remove.
            written = keys < end if IS_MASKED else tl.full([BLOCK_KEYS], True, tl.int1)
            if WINDOW > 0 and PAGE_SIZE < BLOCK_KEYS:  # So may a page behind the window, which has been freed.
                written &= keys > position - WINDOW
            if PAGE_SIZE >= BLOCK_KEYS:
                page = tl.load(page_ids + first // PAGE_SIZE).to(tl.int64)
                block = head + (page * (NUM_PLANES * plane_size) + first % PAGE_SIZE * DIM)
            else:
                pages = tl.load(page_ids + keys // PAGE_SIZE, mask=written, other=0).to(tl.int64)
                block = head + pages[:, None] * (NUM_PLANES * plane_size)
            k = load_widened(block + (in_block + dims), written[:, None] & (dims < VALUE_DIM), query.dtype)
            v = k
            if NUM_PLANES == 2:
                v = load_widened(block + plane_size + (in_block + dims), written[:, None] & (dims < VALUE_DIM), V_DTYPE)
            elif IS_FP8:
                # Triton pipelines no FP8 load that feeds two products. This mask is spelt anew, so the loads stay two.
                in_range = (lanes < end - first)[:, None]
                if WINDOW > 0:
                    in_range &= written[:, None]
                v = load_widened(block + (in_block + dims), in_range & (dims < VALUE_DIM), query.dtype)

            # The default precision would round float32 to TF32's 10 bits. It has no effect on 16-bit operands.
            scores = tl.dot(query, tl.trans(k), input_precision="ieee")
            if DIM > VALUE_DIM:
                k_tail = load_widened(block + (in_block + tail), written[:, None] & (tail < DIM), query.dtype)
                scores = tl.dot(query_tail, tl.trans(k_tail), scores, input_precision="ieee")
            if SOFT_CAP > 0:
                # tanh(x) = 1 - 2 / (exp(2x) + 1). The hardware's has 11 good bits, too few once multiplied by the cap.
                scores = 1 - 2 / (tl.exp2(scores * (scale * (2 * LOG2_E / SOFT_CAP))) + 1)
            last_seen = position - first + tokens
            if IS_MASKED:
                scores = tl.where(lanes[None, :] <= last_seen, scores, float("-inf"))
            if WINDOW > 0:
                scores = tl.where(lanes[None, :] > last_seen - WINDOW, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, axis=1) * to_base_2)
            weights = tl.exp2(scores * to_base_2 - new_max[:, None])
            decay = tl.exp2(row_max - new_max)
            total = total * decay + tl.sum(weights, axis=1)
            result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
            row_max = new_max
    return result, row_max, total


@triton.jit(do_not_specialize_on_alignment=["lse", "merges"])  # type: ignore[untyped-decorator]
def merge_parts(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Averages the parts of one head of one token, each weighted by its share of the softmax's denominator.

    A split's number decides its lane, and so its place in the order of the sum.
    """
    if tl.program_id(0) >= tl.load(merges):
        return
    merge = merges + 1 + tl.program_id(0) * _MERGE_SIZE
    token, first_part = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64)
    first_split, num_splits = tl.load(merge + 2), tl.load(merge + 3)
    head, dims = tl.program_id(1), tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)

    max_lse = tl.full([], NO_KEYS, tl.float32)
    total = tl.full([], 0, tl.float32)
    result = tl.full([BLOCK_DIM], 0, tl.float32)
    for first in range(-(first_split % BLOCK_SPLITS), num_splits, BLOCK_SPLITS):
        splits = first + tl.arange(0, BLOCK_SPLITS)
        real = (splits >= 0) & (splits < num_splits)
        index = (first_part + splits) * tl.num_programs(1) + head
        part_lse = tl.load(lse + index, mask=real, other=float("-inf"))
        part = tl.load(parts + index[:, None] * DIM + dims, mask=real[:, None] & (dims < DIM), other=0.0)
        new_max = tl.maximum(max_lse, tl.max(part_lse, axis=0))
        weights, decay = tl.exp2(part_lse - new_max), tl.exp2(max_lse - new_max)
        total = total * decay + tl.sum(weights, axis=0)
        result = result * decay + tl.sum(part * weights[:, None], axis=0)
        max_lse = new_max
    tl.store(out + token * out_stride + head * DIM + dims, (result / total).to(out.dtype.element_ty), mask=dims < DIM)
