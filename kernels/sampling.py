"""The sampler and log-probabilities in plain torch: the definition that the tuned backends are tested against.

Sampling is Gumbel-max, with noise that is a hash of (seed, position, token). A request therefore draws the same
tokens in any batch, after preemption and on any replica, and a rounding error changes a draw only at a near-tie.

Tokens are *ranked* by logit, and equal logits by id, the lower first. Greedy sampling takes the first, top-k and top-p
keep a prefix of that order, and log-probabilities list one. A row with NaN or +inf, or with no finite logit, gives
tokens that are in the vocabulary but otherwise unspecified, and log-probabilities that are NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
LOWEST_TEMPERATURE = 1e-30  # A lower one, unless it is 0, is raised to this.


class RowSampling(NamedTuple):
    """How to draw one token. Top-k applies first, and top-p to what it leaves. The first token is always kept."""

    seed: int  # 0 <= seed < 2**64
    position: int  # of the token to be drawn
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0


_PACKED_ROW = np.dtype(list(zip(RowSampling._fields, ("u8", "u8", "f8", "u8", "f8", "f8"), strict=True)))


def pack_rows(rows: Sequence[RowSampling], vocab_size: int) -> np.ndarray:
    """int64 [rows, fields] for a kernel, with floats as their float64 bits, and a top-k from 1 to `vocab_size`."""
    packed = np.fromiter(rows, _PACKED_ROW, len(rows))
    packed["top_k"] = np.minimum(packed["top_k"] - 1, vocab_size - 1) + 1  # No limit, which is 0, wraps around.
    return packed.view(np.int64).reshape(len(rows), len(RowSampling._fields))


def sample(logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
    tokens = logits.argmax(-1).int()
    for index, row in enumerate(rows):
        if row.temperature > 0:
            tokens[index] = _draw(logits[index].float(), row)
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    values = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=LOWEST_LOGPROB)
    top = logits.argsort(descending=True, stable=True)[:, :num_top] if num_top else tokens.new_empty(len(tokens), 0)
    pairs = torch.stack([top.int(), values.gather(1, top.long()).view(torch.int32)], dim=2).flatten(1)
    return torch.cat([values.gather(1, tokens.long().unsqueeze(1)).view(torch.int32), pairs], dim=1)


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    """A float32 draw for each of the int64 `tokens`."""
    stream = _mix(_mix(torch.tensor(seed - 2**64 * (seed >> 63))) + position)
    bits = _mix(stream + tokens) & (2**52 - 1)
    # Large noise comes from a uniform draw near 0, where float32 is dense. Near 1, rounding would lose the rare large
    # values that let an unlikely token win.
    uniform = ((bits.float() + 0.5) * 2.0**-52).clamp_(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _draw(logits: Tensor, row: RowSampling) -> Tensor:
    scores = (logits - logits.max()) / max(row.temperature, LOWEST_TEMPERATURE)  # The first token's is 0.
    tokens = torch.arange(len(logits), device=logits.device)
    if row.top_k or row.top_p < 1:
        tokens = logits.argsort(descending=True, stable=True)[: row.top_k or None]
        scores = scores[tokens]
    if row.top_p < 1:
        mass = scores.double().softmax(0).cumsum(0)
        scores[1:].masked_fill_(mass[:-1] >= row.top_p, -torch.inf)
    if row.min_p:
        scores.masked_fill_(scores < np.log(row.min_p), -torch.inf)
    return tokens.take((scores + gumbel_noise(row.seed, row.position, tokens)).argmax())


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's step and finaliser, in signed arithmetic."""
    x = x * (0x9E3779B97F4A7C15 - 2**64) + 1
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))
