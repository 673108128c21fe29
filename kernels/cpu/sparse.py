"""The wrappers of the indexer and of sparse attention, which `kernels/sparse.py` defines."""

import torch
from torch import Tensor

from spillover.kernels.cpu import rowwise
from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.attention import attention
from spillover.kernels.cpu.runtime.launch import Helpers, helpers_for, kernel
from spillover.kernels.cpu.sizes import MAX_HEAD_DIM
from spillover.kernels.sparse import BiasedNorm, rows_and_ends, slices
from spillover.kernels.types import AttentionBatch, AttentionSpec

SLICE_FLOATS = 1 << 21  # A slice's scores or gathered rows are read back at once, so they should stay in the cache.


def index_key(
    helpers: Helpers | None, q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor
) -> Tensor:
    weight, bias, eps = norm
    key = rowwise.add_norm(helpers, k, k.new_zeros(k.shape), weight, eps, subtracts_mean=True) + bias
    rowwise.rope(helpers, q, positions, cos_sin)
    rowwise.rope(helpers, key.unsqueeze(1), positions, cos_sin)
    return key


def choose_tokens(
    helpers: Helpers | None, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int
) -> Tensor:
    (num_tokens, num_heads, dim), (num_pages, _, _, page_size, row_size) = q.shape, kv.shape
    if not (dim <= row_size and num_heads * dim <= 64 * MAX_HEAD_DIM):  # A thread has one query on its stack.
        raise ValueError(f"cannot score rows of {row_size} values with {num_heads} heads of {dim}")
    (max_rows, max_pages), width = batch.page_table.shape, batch.max_seq_len
    rows, ends = rows_and_ends(batch, num_tokens)
    parts = slices(num_tokens, SLICE_FLOATS // width)
    choice, scores = rows.new_empty(num_tokens, top_k), q.new_empty(parts[0].stop, width)
    for part in parts:
        count = part.stop - part.start
        shared = (
            *(scores.data_ptr(), width, count, top_k),
            *(address(each[part], (count,), torch.int32) for each in (rows, ends)),
            *(address(batch.page_table, (max_rows, max_pages), torch.int32), max_pages, page_size),
        )
        kernel("sparse.score")(
            helpers,
            *shared,
            *address_and_stride(q[part], (count, num_heads, dim)),
            *address_and_stride(weights[part].unsqueeze(1), (count, 1, num_heads)),
            address(kv, (num_pages, 1, 1, page_size, row_size)),
            *(num_heads, dim, row_size, num_pages, max_rows),
        )
        kernel("sparse.choose")(helpers, *shared, choice[part].data_ptr())
    return choice


def sparse_attention(num_threads: int, q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
    """Gathers each token's chosen rows into a page of its own, to which it then attends as a decode does."""
    (num_tokens, _, dim), (num_pages, _, _, page_size, row_size), top_k = q.shape, kv.shape, choice.shape[1]
    if dim > row_size:
        raise ValueError(f"a key of {dim} values does not fit a row of {row_size}")
    parts = slices(num_tokens, max(num_threads, SLICE_FLOATS // (top_k * dim)))
    size, results = parts[0].stop, []
    pages, lengths, numbers = q.new_empty(size, 1, 1, top_k, dim), choice.new_empty(size), choice.new_empty(size + 1)
    for part in parts:
        count = part.stop - part.start
        kernel("sparse.gather")(
            helpers_for(num_threads),
            *(pages.data_ptr(), lengths.data_ptr(), numbers.data_ptr()),
            *(address(choice[part], (count, top_k), torch.int32), count, top_k),
            *(address(kv, (num_pages, 1, 1, page_size, row_size)), num_pages * page_size, row_size, dim),
        )
        own = numbers[:count]
        batch = AttentionBatch(numbers[: count + 1], lengths[:count], own, own.unsqueeze(1), own, count, 1, top_k)
        results.append(attention(num_threads, q[part], pages, batch, spec))
    return results[0] if len(results) == 1 else torch.cat(results)
