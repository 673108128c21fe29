"""Every kernel in plain torch: the definition that the tuned backends are tested against, and their base class.

Layouts, for one rank:

    device pool   [layer, page, K/V, head, token, dim]    contiguous
    host pool     [head, page, layer, K/V, token, dim]    contiguous from `layer` on; a trailer follows each page

A slot is `page * page_size + token`. Slots past a sequence's length may hold anything, NaN included.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """Where a step's sequences lie. The tensors are contiguous int32 views of fixed device buffers."""

    query_starts: Tensor  # [seqs + 1] each sequence's span of the step's tokens
    seq_lens: Tensor  # [seqs] length including this step's tokens, which are its last
    rows: Tensor  # [seqs] each sequence's row of `page_table`
    page_table: Tensor  # [max rows, max pages]; entries past a sequence's length are stale
    slots: Tensor  # [tokens] where each token's K and V go
    num_decodes: int  # this many leading sequences have one token each; later ones may have any number
    max_query_len: int
    max_seq_len: int


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor:
        """[tokens, in] -> [tokens, out]"""


class TorchKernels:
    """Activations are in `dtype`. A kernel may overwrite an argument only where its docstring says so."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Prepares a layer from `weight` [out, in], which may be in the checkpoint's dtype and on the CPU."""
        weight = weight.to(self.device, self.dtype).contiguous()
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return lambda x: F.linear(x, weight, bias)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` [tokens, hidden] in place, and returns the normalised sum."""
        wide = residual.add_(x).float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * width] -> [tokens, width]"""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rope(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotates `x` [tokens, heads, dim] in place; its token stride is arbitrary.

        `positions` is int32 [tokens]. `cos_sin` is float32 [positions, dim]: cosines, then sines.
        """
        cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
        first, second = x.chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def write_kv(self, k: Tensor, v: Tensor, kv: Tensor, slots: Tensor) -> None:
        """Writes `k` and `v` [tokens, kv heads, dim], of any token stride, into `kv`, one layer of the device pool."""
        page_size = kv.shape[3]
        pages, offsets = slots // page_size, slots % page_size
        kv[pages, 0, :, offsets] = k
        kv[pages, 1, :, offsets] = v

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, scale: float) -> Tensor:
        """Causal attention of `q` [tokens, heads, dim], of any token stride, over one layer of the device pool.

        Returns a contiguous [tokens, heads, dim]. Consecutive query heads share a KV head.
        """
        page_size = kv.shape[3]
        out = q.new_empty(q.shape)
        starts = batch.query_starts.tolist()
        for i, (row, seq_len) in enumerate(zip(batch.rows.tolist(), batch.seq_lens.tolist(), strict=True)):
            span = slice(starts[i], starts[i + 1])
            pages = batch.page_table[row, : -(-seq_len // page_size)]
            k, v = kv[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :seq_len]  # [kv heads, seq_len, dim] each
            query = q[span].transpose(0, 1)
            positions = torch.arange(seq_len, device=q.device)
            visible = positions <= positions[-query.shape[1] :, None]
            heads = F.scaled_dot_product_attention(query[None], k[None], v[None], visible, scale=scale, enable_gqa=True)
            out[span] = heads[0].transpose(0, 1)
        return out

    # The page copies run beside the forward pass, on other threads and streams. Page ids are int32 [pages] on the
    # device. Both pools may be sliced to the same range of layers.

    def offload_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        host_kv[:, host_pages.cpu()] = device_kv[:, device_pages].permute(3, 1, 0, 2, 4, 5).cpu()

    def load_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        device_kv[:, device_pages] = host_kv[:, host_pages.cpu()].permute(2, 1, 3, 0, 4, 5).to(device_kv.device)

    def clone_pages(self, device_kv: Tensor, source_pages: Tensor, target_pages: Tensor) -> None:
        device_kv[:, target_pages] = device_kv[:, source_pages]
