"""Defines sparse attention: an *indexer* chooses some of the tokens that a query sees, and MLA attends to those alone.

A token's row of the pool is its index key, then its latent, and then the RoPE part. The indexer scores a key by

    the sum over its heads of  weight * relu(query . key)

and chooses the `top_k` best. The earlier token wins a tie, so the choice follows from the scores alone. A query that
sees no more than `top_k` tokens takes them all. A query with a score that is not finite chooses nothing, and attention
over nothing is NaN, so that its request fails rather than answer from the wrong tokens.

A *choice* is int32 [tokens, top_k]: the chosen tokens' slots in order of position, and then -1s. All layers have a
token in the same slot, so a layer may use an earlier one's choice.
"""

import torch
from torch import Tensor

from spillover.kernels.types import AttentionBatch, AttentionSpec

BiasedNorm = tuple[Tensor, Tensor, float]  # a LayerNorm's weight, bias and epsilon

_SLICE_VALUES = 1 << 24  # Tokens are taken in slices, so that no intermediate is much larger than this.


def rows_and_ends(batch: AttentionBatch, num_tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's row of the page table, and how many tokens it sees. For decodes it computes nothing."""
    if batch.max_query_len == 1:
        return batch.rows, batch.seq_lens
    counts = torch.arange(1, num_tokens + 1, dtype=torch.int32, device=batch.rows.device)
    stops = batch.query_starts[1:]
    seqs = torch.searchsorted(stops, counts)
    return batch.rows[seqs], (batch.seq_lens - stops)[seqs] + counts


def slices(count: int, size: int) -> list[slice]:
    """Cuts `range(count)` into parts of `size`, or of one if that is 0."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def choose_tokens(q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
    (num_tokens, num_heads, dim), page_size = q.shape, kv.shape[3]
    choice = torch.full((num_tokens, top_k), -1, dtype=torch.int32, device=q.device)
    starts, ends = batch.query_starts.tolist(), rows_and_ends(batch, num_tokens)[1]
    for i, (row, seq_len) in enumerate(zip(batch.rows.tolist(), batch.seq_lens.tolist(), strict=True)):
        positions = torch.arange(seq_len, dtype=torch.int32, device=q.device)
        slots = batch.page_table[row, positions // page_size] * page_size + positions % page_size
        keys = _gather(kv, slots, slice(dim))
        for part in slices(starts[i + 1] - starts[i], _SLICE_VALUES // (num_heads * seq_len)):
            tokens = slice(starts[i] + part.start, starts[i] + part.stop)
            scores = torch.einsum("th,ths->ts", weights[tokens].float(), (q[tokens].float() @ keys.T).relu())
            is_seen = positions < ends[tokens, None]
            scores = scores.where(ends[tokens, None] > top_k, 0)
            best = scores.where(is_seen, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :top_k]
            best = best.sort().values
            is_sound = (scores.isfinite() | ~is_seen).all(1, keepdim=True)
            choice[tokens, : best.shape[1]] = slots[best].where(is_seen.gather(1, best) & is_sound, -1)
    return choice


def sparse_attention(q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
    num_tokens, num_heads, dim = q.shape
    out = q.new_empty(num_tokens, num_heads, spec.value_dim)
    k_scale, v_scale = spec.kv_scales or (1.0, 1.0)
    for tokens in slices(num_tokens, _SLICE_VALUES // (choice.shape[1] * max(dim, num_heads))):
        is_chosen = choice[tokens, :, None] >= 0
        keys = _gather(kv, choice[tokens], slice(-dim, None)).where(is_chosen, 0)  # [tokens, top_k, dim]
        scores = (q[tokens].float() @ keys.mT * (spec.scale * k_scale)).where(is_chosen.mT, -torch.inf)
        out[tokens] = scores.softmax(-1) @ keys[..., : spec.value_dim] * v_scale
    return out


def _gather(kv: Tensor, slots: Tensor, columns: slice) -> Tensor:
    """Some columns of the slots' rows, in float32. Not all of torch's indexing supports float8."""
    rows = (kv.view(torch.uint8) if kv.element_size() == 1 else kv).flatten(0, 3)
    return rows[:, columns][slots].view(kv.dtype).float()
