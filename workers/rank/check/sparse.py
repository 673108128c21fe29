"""Checks the indexer's choice where the model calls it.

Scores that differ only by rounding may fall on either side of a near-tie. So the inputs are small whole numbers, whose
scores are exact in any order of addition. The two choices must then be equal, and ties are common enough to be checked.
"""

import torch
from torch import Tensor

from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch
from spillover.workers.rank.check.compare import OTHER_BACKEND, check_failed, fill_with_noise


def checked_choice(
    q: Tensor,
    weights: Tensor,
    kv: Tensor,
    batch: AttentionBatch,
    top_k: int,
    backend: TorchKernels,
    generator: torch.Generator,
    case: str,
) -> Tensor:
    for each in (q, weights):
        each.copy_(fill_with_noise(each, generator).round())
    kv = kv.float().round().to(kv.dtype)
    expected = TorchKernels(q.device, torch.float32).choose_tokens(q, weights, kv, batch, top_k)
    choice = backend.choose_tokens(q, weights, kv, batch, top_k)
    if not torch.equal(choice, expected):
        raise check_failed(f"the indexer chose other tokens than its reference in {case}", OTHER_BACKEND)
    return choice
