"""Logits to tokens and log-probabilities, on the device and with no state. `kernels/sampling.py` defines both."""

from collections.abc import Sequence

from torch import Tensor

from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.workers.logprobs import keep_top
from spillover.workers.messages import Sampling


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


def read_logprobs(scores: Tensor, params: Sequence[Sampling]) -> list[bytes | None]:
    """Cuts each row of `score`'s result to what its request asked for."""
    rows = zip(params, scores.numpy(), strict=True)
    return [None if p.logprobs is None else keep_top(row.tobytes(), p.logprobs) for p, row in rows]
