"""The wrappers of the recurrent layers' kernels, which read the sequences from the batch's tensors as they run."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.recurrent import Decay, StateArray, StateBatch

MAX_TAPS = 64  # bounds the convolution's scratch space on a thread's stack


def short_conv(
    helpers: Helpers | None, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch
) -> Tensor:
    (tokens, channels), taps = x.shape, state.width + 1
    if not 1 < taps <= MAX_TAPS:
        raise ValueError(f"expected a convolution of 2 to {MAX_TAPS} taps; got {taps}")
    out = x.new_empty(tokens, channels)
    kernel("recurrent.short_conv")(
        helpers,
        *(out.data_ptr(), *_rows(x, tokens, channels), address(weight, (channels, taps))),
        *(0 if bias is None else address(bias, (channels,)), bias is not None, tokens, channels),
        *_state_arguments(channels, state, batch),
    )
    return out


def scan(
    helpers: Helpers | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    gate: Tensor,
    decay: Decay,
    state: StateArray,
    batch: StateBatch,
    *,
    is_delta_rule: bool,
) -> Tensor:
    """`gate` is the delta rule's beta [tokens, heads], or else Mamba's skip [heads]."""
    (tokens, heads, value_dim), groups = v.shape, k.shape[1]
    heads_per_group, key_shape = heads // groups, (tokens, groups, state.width)
    out = v.new_empty(tokens, heads, value_dim)
    kernel("recurrent.scan")(
        helpers,
        *(out.data_ptr(), *address_and_stride(q, key_shape), *address_and_stride(k, key_shape)),
        *(*address_and_stride(v, (tokens, groups * heads_per_group, value_dim)), *_rows(dt, tokens, heads)),
        *(_rows(gate, tokens, heads) if is_delta_rule else (address(gate, (heads,)), 0)),
        *(is_delta_rule, address(decay.rate, (heads,)), address(decay.dt_bias, (heads,))),
        *(tokens, heads, heads_per_group, value_dim),
        *_state_arguments(heads * value_dim, state, batch),
    )
    return out


def _rows(x: Tensor, tokens: int, width: int) -> tuple[int, int]:
    return address_and_stride(x.unsqueeze(1), (tokens, 1, width))


def _state_arguments(num_rows: int, state: StateArray, batch: StateBatch) -> tuple[int, ...]:
    """Each kernel's last arguments."""
    pool_size, (num_seqs, num_parts) = state.pool.numel(), batch.sources.shape
    return (
        *(address(state.pool, (pool_size,)), pool_size),
        *(address(state.parts, (num_rows,), torch.int32), address(state.offsets, (num_rows,), torch.int64)),
        *(state.width, state.page_stride, address(batch.query_starts, (num_seqs + 1,), torch.int32)),
        *(address(pages, (num_seqs, num_parts), torch.int32) for pages in (batch.sources, batch.targets)),
        *(num_seqs, num_parts),
    )
