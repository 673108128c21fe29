"""Scores the keys that each token sees, and has `top_k.py` choose among them.

The scores of 8,192 tokens on a context of 160k would take 5 GiB. So a step's tokens go in slices through a scratch of a
fixed size. The first call takes it whole, and the memory that the rehearsal measures then counts the longest context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention.paged import Scratch
from spillover.kernels.cuda.attention.tiles import MIN_DOT_SIZE, columns
from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.fp8 import load_widened
from spillover.kernels.cuda.sparse.top_k import as_ranks, choose_best
from spillover.kernels.sparse import rows_and_ends, slices
from spillover.kernels.types import AttentionBatch

SCRATCH_BYTES = 256 << 20  # holds the scores and the candidates of 204 tokens on a context of 160k
_PREFILL_COLUMNS = 128  # of a tile's product: each head of each of its tokens
_WAVES = 8  # how many times over the programs should fill the card
_MIN_SPLITS = 16  # so that one long context among many short ones is still shared
_MIN_SPLIT_KEYS = tl.constexpr(256)


class Indexer:
    def __init__(self, card: Card, scratch: Scratch, is_batch_invariant: bool) -> None:
        self._card = card
        self._scratch = scratch
        self._is_batch_invariant = is_batch_invariant
        self._step: tuple[AttentionBatch, Tensor, Tensor] | None = None  # All layers share its `rows_and_ends`.

    def choose_tokens(self, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
        (num_tokens, num_heads, dim), (*_, page_size, row_size), table = q.shape, kv.shape, batch.page_table
        if self._step is None or self._step[0] is not batch:
            self._step = batch, *rows_and_ends(batch, num_tokens)
        _, rows, ends = self._step
        is_wide, block_heads = q.dtype == torch.float32, max(MIN_DOT_SIZE.value, triton.next_power_of_2(num_heads))
        # The tiles of a prefill may add up the heads in another order than those of a decode.
        is_alone = is_wide or self._is_batch_invariant or batch.max_query_len == 1
        tile_tokens = 1 if is_alone else max(1, _PREFILL_COLUMNS // block_heads)
        num_warps = 8 if is_wide or kv.dtype == torch.int8 else 4  # Widening FP8 by its bits takes more registers.
        width = triton.cdiv(batch.max_seq_len, 16) * 16  # Triton then knows that every row is aligned.
        scratch = self._scratch.take(max(SCRATCH_BYTES // 4, 2 * width)).view(torch.int32)
        choice = rows.new_empty(num_tokens, top_k)
        for part in slices(num_tokens, len(scratch) // (2 * width)):
            count = part.stop - part.start
            ranks, candidates = scratch[: 2 * count * width].view(2, count, width)
            num_tiles = triton.cdiv(count, tile_tokens)
            num_splits = max(_MIN_SPLITS, _WAVES * self._card.num_sms // num_tiles)
            _score[num_tiles, min(num_splits, triton.cdiv(width, _MIN_SPLIT_KEYS.value))](
                q[part], weights[part], kv, ranks, rows[part], ends[part], table,
                q.stride(0), weights.stride(0), table.stride(0), width, count,
                top_k, num_heads, dim, row_size, page_size, tile_tokens, block_heads,
                BLOCK_KEYS=32 if is_wide else 64, num_warps=num_warps, num_stages=2 if is_wide else 5,
            )  # fmt: skip
            choose_best(ranks, candidates, rows[part], ends[part], table, page_size, choice[part])
        return choice


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride", "num_tokens"],
    do_not_specialize_on_alignment=["weights", "rows", "ends", "page_table"],
)
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    kv: tl.tensor,
    ranks: tl.tensor,  # [tokens, width]
    rows: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    weights_stride: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Scores one split of the keys for a tile of adjacent tokens. Those on one row read its keys once between them."""
    first_token = tl.program_id(0) * TILE_TOKENS
    tokens = first_token + tl.arange(0, TILE_TOKENS)
    our_rows = tl.load(rows + tokens, mask=tokens < num_tokens, other=-1)
    our_ends = tl.load(ends + tokens, mask=tokens < num_tokens, other=0)
    our_ends = tl.where(our_ends > TOP_K, our_ends, 0)  # The others choose all that they see.
    longest = tl.max(our_ends)
    span = tl.maximum(tl.cdiv(longest, tl.num_programs(1) * BLOCK_KEYS) * BLOCK_KEYS, _MIN_SPLIT_KEYS)
    start = tl.program_id(1) * span
    if start >= longest:
        return

    pairs, dims, lanes = tl.arange(0, TILE_TOKENS * BLOCK_HEADS), columns(DIM), tl.arange(0, BLOCK_KEYS)
    owners, heads = (first_token + pairs // BLOCK_HEADS).to(tl.int64), pairs % BLOCK_HEADS
    real = (owners < num_tokens) & (heads < NUM_HEADS)
    query = tl.load((q + owners * q_stride + heads * DIM)[:, None] + dims, mask=real[:, None] & (dims < DIM), other=0.0)
    gains = tl.load(weights + owners * weights_stride + heads, mask=real, other=0.0).to(tl.float32)
    for token in range(first_token, first_token + TILE_TOKENS):
        row = tl.max(tl.where(tokens == token, our_rows, -1))
        seen = tl.where(our_rows == row, our_ends, 0)
        is_rows_first = tl.min(tl.where(our_rows == row, tokens, token)) == token
        end = tl.where(is_rows_first, tl.minimum(start + span, tl.max(seen)), 0)
        page_ids = page_table + row.to(tl.int64) * table_stride
        for first in range(start, end, BLOCK_KEYS):
            keys = first + lanes
            pages = tl.load(page_ids + keys // PAGE_SIZE, mask=keys < end, other=0).to(tl.int64)
            block = kv + (pages * PAGE_SIZE + keys % PAGE_SIZE)[:, None] * ROW_SIZE
            k = load_widened(block + dims, (keys < end)[:, None] & (dims < DIM), query.dtype)
            products = tl.dot(k, tl.trans(query), input_precision="ieee")
            terms = tl.where(products < 0, 0.0, products) * gains[None, :]  # Unlike a maximum, this keeps a NaN.
            scores = tl.sum(tl.reshape(terms, [BLOCK_KEYS, TILE_TOKENS, BLOCK_HEADS]), axis=2)
            target = ranks + tokens[None, :] * width + keys[:, None]
            tl.store(target, as_ranks(scores), mask=keys[:, None] < seen[None, :])
