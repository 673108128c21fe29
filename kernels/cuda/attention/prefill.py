"""Attention for the sequences after a batch's leading decodes, which may have any number of query tokens.

For one KV head, a sequence's rows run token by token and, within a token, through the group's query heads. Tiles cut
that run without regard to tokens, so a group of 3 or 7 wastes no rows.

The tiles of all sequences lie along one axis of the grid. Sequence `i` begins at tile `earlier rows // BLOCK_ROWS + i`.
That leaves room for each partial last tile, needs no table from the host, and wastes at most one tile a sequence.
"""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention.tile import AttentionTiling, attend, columns, first_key, launch_options
from spillover.kernels.reference import AttentionBatch, AttentionSpec

# Chosen from the compiler's output, not from timings: no register spills, and shared memory within the 99 KiB of the
# smallest supported cards. The page lookup takes half the pipeline's stages, so K and V are double-buffered only from
# five on. True float32 has no tensor cores, hence its small tiles.
TILINGS = {
    (2, 64): AttentionTiling(rows=128, keys=64, num_warps=8, num_stages=5),
    (2, 128): AttentionTiling(rows=128, keys=32, num_warps=8, num_stages=5),
    (2, 256): AttentionTiling(rows=64, keys=32, num_warps=8, num_stages=2),
    (2, 512): AttentionTiling(rows=32, keys=32, num_warps=8, num_stages=2),
    (4, 64): AttentionTiling(rows=64, keys=32, num_warps=8, num_stages=2),
    (4, 128): AttentionTiling(rows=32, keys=32, num_warps=8, num_stages=2),
    (4, 256): AttentionTiling(rows=16, keys=16, num_warps=8, num_stages=2),
    (4, 512): AttentionTiling(rows=16, keys=16, num_warps=8, num_stages=1),
}


def attend_prefills(q: Tensor, kv: Tensor, out: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> None:
    """Fills the tokens of `out` [tokens, heads, value dim] that follow the leading decodes."""
    options = launch_options(q, kv, spec, TILINGS)
    num_seqs = len(batch.seq_lens)
    num_rows = (len(q) - batch.num_decodes) * options["GROUP"]
    num_tiles = num_rows // options["BLOCK_ROWS"] + num_seqs - batch.num_decodes
    _prefill[num_tiles, options["NUM_KV_HEADS"]](
        q,
        kv,
        out,
        batch.query_starts,
        batch.seq_lens,
        batch.rows,
        batch.page_table,
        batch.num_decodes,
        num_seqs,
        q.stride(0),
        batch.page_table.stride(0),
        spec.scale,
        **options,
    )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_decodes", "num_seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "table_rows", "page_table"],
)
def _prefill(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    num_decodes: tl.tensor,
    num_seqs: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    NUM_PLANES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # A sequence's last tiles see the most keys; starting them first shortens the launch's tail.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    seq, tile_in_seq = _find_tile(tile, query_starts, num_decodes, num_seqs, GROUP, BLOCK_ROWS)
    first_token = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - first_token
    first_row = tile_in_seq * BLOCK_ROWS
    if first_row >= query_len * GROUP:
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens = rows // GROUP
    heads = (kv_head * GROUP + rows % GROUP)[:, None]
    step_tokens = (first_token + tokens).to(tl.int64)[:, None]
    real = (tokens < query_len)[:, None]

    num_cached = tl.load(seq_lens + seq) - query_len
    start = first_key(num_cached + first_row // GROUP, WINDOW, BLOCK_KEYS)
    end = num_cached + tl.minimum(query_len, (first_row + BLOCK_ROWS - 1) // GROUP + 1)
    page_ids = page_table + tl.load(table_rows + seq).to(tl.int64) * table_stride
    result, _ = attend(
        q + step_tokens * q_stride + heads * DIM, real, num_cached + tokens, kv, kv_head, page_ids, start, end, scale,
        NUM_PLANES, NUM_KV_HEADS, PAGE_SIZE, DIM, VALUE_DIM, WINDOW, SOFT_CAP, BLOCK_KEYS,
    )  # fmt: skip
    dims = columns(VALUE_DIM)
    offsets = (step_tokens * (NUM_KV_HEADS * GROUP) + heads) * VALUE_DIM + dims
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask=real & (dims < VALUE_DIM))


@triton.jit  # type: ignore[untyped-decorator]
def _find_tile(
    tile: tl.tensor,
    query_starts: tl.tensor,
    num_decodes: tl.tensor,
    num_seqs: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bisects for the last sequence that begins at or before `tile`, and gives the tile's index within it."""
    low = num_decodes
    high = num_seqs
    tile_in_seq = tile
    while high - low > 1:
        middle = (low + high) // 2
        rows_before = (tl.load(query_starts + middle) - num_decodes) * GROUP
        first_tile = rows_before // BLOCK_ROWS + middle - num_decodes
        if first_tile <= tile:
            low = middle
            tile_in_seq = tile - first_tile
        else:
            high = middle
    return low, tile_in_seq
