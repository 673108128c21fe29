"""Paged attention's wrapper."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride, pool_address
from spillover.kernels.cpu.runtime.launch import helpers_for, kernel
from spillover.kernels.cpu.sizes import MAX_HEAD_DIM, SEGMENT_KEYS, WIDTH
from spillover.kernels.types import AttentionBatch, AttentionSpec

WORKSPACE_FLOATS_PER_THREAD = 1 << 18  # A sequence whose segments' results do not fit is not split among threads.


def attention(num_threads: int, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
    num_pages, _, kv_heads, page_size, dim = kv.shape
    planes, value_dim = (1, spec.value_dim) if spec.value_dim else (2, dim)
    if not 0 < value_dim <= dim <= MAX_HEAD_DIM:
        raise ValueError(f"expected 0 < value dim <= head dim <= {MAX_HEAD_DIM}; got {value_dim} and {dim}")
    tokens, heads, _ = q.shape
    group = heads // kv_heads
    num_seqs = batch.seq_lens.shape[0]
    max_rows, max_pages = batch.page_table.shape
    most_floats = tokens * heads * (max_pages * page_size // SEGMENT_KEYS + 1) * (value_dim + 2 * WIDTH)
    capacity = min(most_floats, num_threads * WORKSPACE_FLOATS_PER_THREAD)
    out, workspace = q.new_empty(tokens, heads, value_dim), q.new_empty(capacity)
    kernel("attention.attention")(
        helpers_for(num_threads),
        out.data_ptr(),
        *address_and_stride(q, (tokens, group * kv_heads, dim)),
        *(tokens, group, spec.scale, max(spec.window, 0), spec.soft_cap),
        *(0 if spec.sinks is None else address(spec.sinks, (heads,)), spec.sinks is not None),
        *pool_address(kv, (num_pages, planes, kv_heads, page_size, dim)),
        *(num_pages, planes, kv_heads, page_size, dim, value_dim, num_seqs),
        address(batch.query_starts, (num_seqs + 1,), torch.int32),
        address(batch.seq_lens, (num_seqs,), torch.int32),
        address(batch.rows, (num_seqs,), torch.int32),
        address(batch.page_table, (max_rows, max_pages), torch.int32),
        *(max_rows, max_pages, workspace.data_ptr(), capacity, num_threads),
    )
    return out
