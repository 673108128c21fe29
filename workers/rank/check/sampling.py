"""Checks a backend's sampler and log-probabilities, on logits that are rounded so that many are equal."""

import torch

from spillover.kernels import sampling
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.workers.rank.check.compare import OTHER_BACKEND, check_failed, compare

_MAX_CPU_VOCAB_SIZE = 2500  # The reference sorts, which is slow there. A GPU compiles for the model's own size.
_NUM_TOP = 5
_ROWS = (
    RowSampling(0, 1, temperature=0),
    RowSampling(2**64 - 1, 2, temperature=2),
    RowSampling(2, 3, temperature=9, top_k=3),
    RowSampling(3, 4, temperature=2, top_p=0.1),
    RowSampling(4, 5, temperature=9, min_p=0.7),
    RowSampling(5, 6, temperature=9, top_k=40, top_p=0.2),
)


def check_sampler(backend: TorchKernels, vocab_size: int) -> None:
    """Logits come in the backend's dtype, and in float32 once they have been processed."""
    name = type(backend).__name__.removesuffix("Kernels").lower()
    if backend.device.type == "cpu":
        vocab_size = min(vocab_size, _MAX_CPU_VOCAB_SIZE)
    noise = torch.randn(len(_ROWS), vocab_size, generator=torch.Generator().manual_seed(0))
    rounded = (noise.to(backend.device) * 8).round() / 4
    expected = sampling.sample(rounded, _ROWS)
    scores = sampling.logprobs(rounded, expected, _NUM_TOP)
    for dtype in dict.fromkeys((backend.dtype, torch.float32)):
        if not torch.equal(tokens := backend.sample(rounded.to(dtype), _ROWS), expected):
            finding = f"the {name} backend's sampler draws {tokens.tolist()}, not {expected.tolist()}"
            raise check_failed(finding, OTHER_BACKEND)
        found = backend.logprobs(rounded.to(dtype), expected, _NUM_TOP)
        if not torch.equal(found[:, 1::2], scores[:, 1::2]):
            raise check_failed(f"the {name} backend's log-probabilities name the wrong tokens", OTHER_BACKEND)
        actual, wanted = (each[:, ::2].view(torch.float32) for each in (found, scores))
        compare(f"the {name} backend's row of log-probabilities", actual, wanted)
