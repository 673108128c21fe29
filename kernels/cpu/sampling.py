"""The wrappers of the sampler and of log-probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.sampling import LOWEST_LOGPROB, LOWEST_TEMPERATURE, RowSampling, pack_rows


def sample(helpers: Helpers | None, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
    logits, shape = logits.contiguous(), (len(rows), logits.shape[1])
    packed, out = pack_rows(rows, shape[1]), torch.empty(len(rows), dtype=torch.int32)
    inputs = address(logits, shape), packed.ctypes.data, packed.shape[1]
    kernel("sampling.sample")(helpers if len(rows) > 1 else None, out.data_ptr(), *inputs, *shape, LOWEST_TEMPERATURE)
    return out


def logprobs(helpers: Helpers | None, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    logits, tokens, shape = logits.contiguous(), tokens.int().contiguous(), (len(tokens), logits.shape[1])
    out = tokens.new_empty(len(tokens), 1 + 2 * num_top)
    inputs = address(logits, shape), address(tokens, shape[:1], torch.int32), num_top
    kernel("sampling.logprobs")(helpers if len(tokens) > 1 else None, out.data_ptr(), *inputs, *shape, LOWEST_LOGPROB)
    return out
