"""The kernels of recurrent layers in plain torch, and how they find their state in the device pool.

A state is float32, whatever the pool's dtype. It is far larger than a page, so it lies in several, its *parts*. A
kernel sees it as short rows, each of which is contiguous. It reads a sequence's state from one set of pages and writes
it to another, which may be the same. So a checkpoint is never copied: it is a state that no later step writes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class StateArray:
    """One layer's [rows, width] array. Row `r` begins at `pool[offsets[r] + pages[parts[r]] * page_stride]`.

    If `width` and `page_stride` are multiples of 4, so is every offset.
    """

    pool: Tensor  # the whole device pool, viewed as flat float32
    parts: Tensor  # int32 [rows]
    offsets: Tensor  # int64 [rows]
    width: int
    page_stride: int

    def indexes(self, pages: Tensor) -> Tensor:
        """int64 [rows, width] into `pool`, for the state in `pages` [parts]."""
        starts = self.offsets + pages[self.parts].long() * self.page_stride
        return starts.unsqueeze(1) + torch.arange(self.width, device=starts.device)


@dataclass(frozen=True, slots=True)
class StateBatch:
    """A step's sequences. The tensors are contiguous int32 views of fixed device buffers.

    A sequence that begins its request reads zeros. No two sequences have the same target, except a graph's padding,
    all of whose parts are the scratch page.
    """

    query_starts: Tensor  # [seqs + 1] each sequence's span of the step's tokens
    sources: Tensor  # [seqs, parts] the pages of the state before the sequence's tokens
    targets: Tensor  # [seqs, parts] the pages for the state after them
    num_decodes: int  # this many leading sequences have one token each; later ones may have any number


@dataclass(frozen=True, slots=True)
class Decay:
    """A head forgets by `exp(-rate * step)` at each token, where `step` is `softplus(dt + dt_bias)`."""

    rate: Tensor  # float32 [heads], which is exp(A_log)
    dt_bias: Tensor  # float32 [heads]

    def steps(self, dt: Tensor) -> Tensor:
        return F.softplus(dt.float() + self.dt_bias)


def short_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch) -> Tensor:
    """SiLU of a causal convolution of each channel of `x` [tokens, channels], by float32 `weight` [channels, taps].

    The state is [channels, taps - 1]: the last inputs, oldest first.
    """
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    for tokens, earlier in _sequences(state, batch):
        inputs = torch.cat([earlier, x[tokens].T.float()], dim=1)
        sums = (inputs.unfold(1, weight.shape[1], 1) * weight.unsqueeze(1)).sum(2).T
        out[tokens] = F.silu(sums if bias is None else sums + bias)
        earlier.copy_(inputs[:, -state.width :])
    return out


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor, decay: Decay, state: StateArray, batch: StateBatch
) -> Tensor:
    """Gated DeltaNet. `q` and `k` are [tokens, groups, key dim], and `v` and the result [tokens, heads, value dim].

    Consecutive heads share a group. `dt` and `beta`, which is a logit, are [tokens, heads]. Queries and keys are
    normalised here. The state is [heads * value dim, key dim].
    """
    heads, key_dim = v.shape[1], k.shape[2]
    queries, keys = (_unit(each).repeat_interleave(heads // k.shape[1], 1).unsqueeze(2) for each in (q, k))
    kept, strengths = (-decay.rate * decay.steps(dt)).exp(), beta.float().sigmoid()
    out = torch.empty_like(v, memory_format=torch.contiguous_format)
    for tokens, rows in _sequences(state, batch):
        memory = rows.view(heads, -1, key_dim)
        for t in range(tokens.start, tokens.stop):
            memory *= kept[t, :, None, None]
            error = (v[t] - (memory * keys[t]).sum(2)) * strengths[t, :, None]
            memory += error.unsqueeze(2) * keys[t]
            out[t] = (memory * queries[t]).sum(2) * key_dim**-0.5
    return out


def mamba2(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, decay: Decay, skip: Tensor, state: StateArray, batch: StateBatch
) -> Tensor:
    """Mamba 2's scan. `x` and the result are [tokens, heads, dim], and `b` and `c` [tokens, groups, state size].

    Consecutive heads share a group. `dt` is [tokens, heads], and `skip`, the paper's D, is float32 [heads]. The state
    is [heads * dim, state size].
    """
    heads, steps = x.shape[1], decay.steps(dt)
    keys, queries = (each.float().repeat_interleave(heads // b.shape[1], 1).unsqueeze(2) for each in (b, c))
    kept = (-decay.rate * steps).exp()
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    for tokens, rows in _sequences(state, batch):
        memory = rows.view(heads, -1, state.width)
        for t in range(tokens.start, tokens.stop):
            memory *= kept[t, :, None, None]
            memory += (x[t] * steps[t, :, None]).unsqueeze(2) * keys[t]
            out[t] = (memory * queries[t]).sum(2) + skip[:, None] * x[t]
    return out


def _sequences(state: StateArray, batch: StateBatch) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's tokens and a copy of its state, and writes that copy to the target afterwards."""
    starts = batch.query_starts.tolist()
    for i, (source, target) in enumerate(zip(batch.sources, batch.targets, strict=True)):
        rows = state.pool[state.indexes(source)]
        yield slice(starts[i], starts[i + 1]), rows
        state.pool[state.indexes(target)] = rows


def _unit(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)
