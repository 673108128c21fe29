"""The wrappers of the sampler and of log-probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.sampling import LOWEST_LOGPROB, LOWEST_TEMPERATURE, RowSampling


def sample(helpers: Helpers | None, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
    logits, num_rows, size = logits.contiguous(), len(rows), logits.shape[1]
    source = address(logits, (num_rows, max(1, size)))
    out = logits.new_empty(num_rows, dtype=torch.int32)
    kernel("sampling.take_first")(helpers if num_rows > 1 else None, out.data_ptr(), source, num_rows, size)
    for index, row in enumerate(rows):
        if row.temperature > 0:
            keys, weights = out.new_empty(size), out.new_empty(size)
            kernel("sampling.draw")(
                None,
                *(out.data_ptr() + 4 * index, source + 4 * index * size, size, keys.data_ptr(), weights.data_ptr()),
                *(row.seed - 2**64 * (row.seed >> 63), row.position, max(row.temperature, LOWEST_TEMPERATURE)),
                *(row.top_k if row.top_k < size else 0, row.top_p, math.log(row.min_p) if row.min_p else -math.inf),
            )
    return out


def logprobs(helpers: Helpers | None, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    logits, tokens, (num_rows, size) = logits.contiguous(), tokens.long().contiguous(), logits.shape
    num_top = min(num_top, size)
    out = logits.new_empty(num_rows, 1 + 2 * num_top, dtype=torch.int32)
    inputs = address(logits, (num_rows, size)), address(tokens, (num_rows,), torch.int64)
    kernel("sampling.logprobs")(helpers, out.data_ptr(), *inputs, num_rows, size, num_top, LOWEST_LOGPROB)
    return out
