"""Logits to tokens, on the device and with no state.

Sampling is Gumbel-max, with noise that is a hash of (seed, position, token). A request therefore draws the same
tokens in any batch, after preemption and on any replica, and a rounding error changes a draw only at a near-tie.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.workers.logprobs import keep_top
from spillover.workers.messages import Sampling

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.

Noise = Callable[[Tensor], Tensor]


class Sampler:
    def __init__(self, kernels: TorchKernels) -> None:
        self._kernels = kernels

    def sample(self, logits: Tensor, params: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        """int32 [rows] from `logits` [rows, vocabulary]. `positions` are those of the tokens to be drawn."""
        rows = [
            RowSampling(p.seed, position, p.temperature, p.top_k, p.top_p, p.min_p)
            for p, position in zip(params, positions, strict=True)
        ]
        return self._kernels.sample(logits, rows)

    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        """The log-probabilities of `tokens` [rows] and of the likeliest tokens, packed as in `logprobs.py`.

        The result is int32 [rows, 1 + 2 * num_top] on the host. On CUDA it is valid only once the stream has got here.
        """
        return self._kernels.logprobs(logits, tokens, min(num_top, logits.shape[1])).to("cpu", non_blocking=True)


def gumbel_noise(keys: Tensor) -> Tensor:
    """A float32 draw for each int64 key."""
    bits = _mix(keys) & (2**52 - 1)
    # Large noise comes from a uniform draw near 0, where float32 is dense. Near 1, rounding would lose the rare large
    # values that let an unlikely token win.
    uniform = ((bits.float() + 0.5) * 2.0**-52).clamp_(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def sample(logits: Tensor, params: Sequence[Sampling], positions: Sequence[int], noise: Noise = gumbel_noise) -> Tensor:
    """`logits` is float32 [rows, vocabulary], and `positions` are those of the tokens to be drawn."""
    tokens = logits.argmax(-1)
    if rows := [row for row, p in enumerate(params) if p.temperature > 0]:
        index = upload(rows, torch.int64, logits)
        tokens[index] = _draw(logits[index], [params[row] for row in rows], [positions[row] for row in rows], noise)
    return tokens


def score(logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    """The log-probabilities of `tokens` [rows] and of the likeliest tokens, packed as in `logprobs.py`.

    The result is int32 [rows, 1 + 2 * num_top] on the host. On CUDA it is valid only once the stream has got here.
    """
    logprobs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=_LOWEST_LOGPROB)
    chosen, top = logprobs.gather(1, tokens.unsqueeze(1)), logprobs.topk(min(num_top, logits.shape[1]))
    pairs = torch.stack([top.indices.int(), top.values.view(torch.int32)], dim=2).flatten(1)
    return torch.cat([chosen.view(torch.int32), pairs], dim=1).to("cpu", non_blocking=True)


def read_logprobs(scores: Tensor, params: Sequence[Sampling]) -> list[bytes | None]:
    """Cuts each row of `score`'s result to what its request asked for."""
    rows = zip(params, scores.numpy(), strict=True)
    return [None if p.logprobs is None else keep_top(row.tobytes(), p.logprobs) for p, row in rows]


def _draw(logits: Tensor, params: Sequence[Sampling], positions: Sequence[int], noise: Noise) -> Tensor:
    vocab_size = logits.shape[1]
    temperatures = upload([p.temperature for p in params], torch.float32, logits).unsqueeze(1)
    scores = (logits - logits.amax(-1, keepdim=True)) / temperatures.clamp(min=1e-30)
    top_ks = [min(p.top_k or vocab_size, vocab_size) for p in params]
    if min(top_ks) < vocab_size or any(p.top_p < 1 for p in params):
        scores, candidates = scores.topk(max(top_ks))
        scores = _truncate(scores, top_ks, [p.top_p for p in params])
    else:
        candidates = torch.arange(vocab_size, device=logits.device).expand_as(scores)
    if any(p.min_p for p in params):  # The likeliest token's score is 0.
        floors = upload([p.min_p for p in params], torch.float32, logits).log().unsqueeze(1)
        scores = scores.masked_fill(scores < floors, -torch.inf)
    seeds = upload([p.seed - 2**64 * (p.seed >> 63) for p in params], torch.int64, logits)
    streams = _mix(_mix(seeds) + upload(positions, torch.int64, logits))
    winners = (scores + noise(streams.unsqueeze(1) + candidates)).argmax(-1, keepdim=True)
    return candidates.gather(1, winners).squeeze(1)


def _truncate(scores: Tensor, top_ks: Sequence[int], top_ps: Sequence[float]) -> Tensor:
    """Applies top-k, then top-p, to scores in descending order. The likeliest token is always kept."""
    ranks = torch.arange(scores.shape[1], device=scores.device)
    scores = scores.masked_fill(ranks >= upload(top_ks, torch.int64, scores).unsqueeze(1), -torch.inf)
    probabilities = scores.softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    limits = upload([top_p if top_p < 1 else torch.inf for top_p in top_ps], torch.float32, scores)
    return scores.masked_fill((mass_before >= limits.unsqueeze(1)) & (ranks > 0), -torch.inf)


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's step and finaliser, in signed arithmetic."""
    x = x * (0x9E3779B97F4A7C15 - 2**64) + 1
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))


def upload(values: Sequence[float], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """Copies values to the device of `beside`, from pinned memory, since any other copy would wait for the stream."""
    return torch.tensor(values, dtype=dtype, pin_memory=beside.is_cuda).to(beside.device, non_blocking=True)
