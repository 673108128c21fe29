"""The cases of recurrent layers' kernels. Their work is that of the form that takes a token at a time."""

from collections.abc import Iterator

import numpy as np
import torch

from spillover.bench.kernels.case import Inputs, KernelCase, Work, method
from spillover.kernels.recurrent import Decay, StateArray, StateBatch

TAPS = 4
PAGE_FLOATS = 1 << 15


def short_conv(inputs: Inputs) -> Iterator[KernelCase]:
    groups, heads, key_dim, value_dim = inputs.shape.delta_rule
    channels = 2 * groups * key_dim + heads * value_dim
    weight = inputs.random(channels, TAPS).float()
    for seqs, tokens in inputs.shape.recurrent_steps:
        x, (state, batch) = (
            inputs.random(seqs * tokens, channels),
            paged_state(inputs, channels, TAPS - 1, seqs, tokens),
        )
        work = Work(2 * x.nbytes + 2 * seqs * channels * state.width * 4, 2 * TAPS * x.numel())
        yield KernelCase(_size(seqs, tokens), work, method("short_conv", x, weight, None, state, batch))


def scan(inputs: Inputs, is_delta_rule: bool) -> Iterator[KernelCase]:
    groups, heads, key_dim, value_dim = inputs.shape.delta_rule if is_delta_rule else inputs.shape.mamba
    by_head = torch.logspace(-2, 1, heads, device=inputs.device)
    decay = Decay(by_head, torch.full_like(by_head, -2))
    for seqs, tokens in inputs.shape.recurrent_steps:
        q, k = (inputs.random(seqs * tokens, groups, key_dim) for _ in range(2))
        v, dt = inputs.random(seqs * tokens, heads, value_dim), inputs.random(seqs * tokens, heads)
        state, batch = paged_state(inputs, heads * value_dim, key_dim, seqs, tokens)
        if is_delta_rule:
            bind = method("gated_delta_rule", q, k, v, dt, torch.randn_like(dt), decay, state, batch)
        else:
            bind = method("mamba2", v, dt, k, q, decay, by_head, state, batch)
        memory_bytes = 2 * (q.nbytes + v.nbytes) + 2 * seqs * heads * value_dim * key_dim * 4
        work = Work(memory_bytes, (6 if is_delta_rule else 4) * v.numel() * key_dim)
        yield KernelCase(_size(seqs, tokens), work, bind, ("deterministic",) if tokens > 1 else ())


def paged_state(inputs: Inputs, rows: int, width: int, seqs: int, tokens: int) -> tuple[StateArray, StateBatch]:
    """A decode updates its state in place. A prefill writes to other pages, so that every run has the same result."""
    rows_per_page, row = PAGE_FLOATS // width, torch.arange(rows, device=inputs.device)
    num_parts = -(-rows // rows_per_page)
    pages = inputs.shuffled((1 if tokens == 1 else 2) * seqs * num_parts).view(-1, seqs, num_parts)
    pool = torch.randn(pages.numel() * PAGE_FLOATS, device=inputs.device)
    state = StateArray(pool, (row // rows_per_page).int(), row % rows_per_page * width, width, PAGE_FLOATS)
    starts = np.arange(seqs + 1, dtype=np.int32) * tokens
    num_decodes = seqs if tokens == 1 else 0
    return state, StateBatch(torch.from_numpy(starts).to(inputs.device), pages[0], pages[-1], num_decodes)


def _size(seqs: int, tokens: int) -> str:
    return f"{seqs} decodes" if tokens == 1 else f"{seqs} x {tokens} tokens"
