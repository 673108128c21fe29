"""Paged attention's wrapper."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.cpu.sizes import MAX_HEAD_DIM
from spillover.kernels.reference import AttentionBatch, AttentionSpec


def covers(kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> bool:
    return not (kv.shape[-1] > MAX_HEAD_DIM or spec.value_dim or spec.soft_cap or 0 < spec.window < batch.max_seq_len)


def attention(helpers: Helpers | None, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
    num_pages, _, kv_heads, page_size, dim = kv.shape
    tokens, heads, _ = q.shape
    group = heads // kv_heads
    num_seqs = batch.seq_lens.shape[0]
    max_rows, max_pages = batch.page_table.shape
    out = q.new_empty(tokens, heads, dim)
    kernel("attention.attention")(
        helpers,
        out.data_ptr(),
        *address_and_stride(q, (tokens, group * kv_heads, dim)),
        *(tokens, group, spec.scale),
        address(kv, (num_pages, 2, kv_heads, page_size, dim)),
        *(num_pages, kv_heads, page_size, dim, num_seqs),
        address(batch.query_starts, (num_seqs + 1,), torch.int32),
        address(batch.seq_lens, (num_seqs,), torch.int32),
        address(batch.rows, (num_seqs,), torch.int32),
        address(batch.page_table, (max_rows, max_pages), torch.int32),
        *(max_rows, max_pages),
    )
    return out
