"""The cases of the sampler and of log-probabilities. The least that either can do is to read the logits once."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spillover.bench.kernels.case import Inputs, KernelCase, Run, Work, method
from spillover.bench.samplings import SAMPLINGS, Filters
from spillover.errors import ConfigError
from spillover.kernels.sampling import RowSampling

_LOGIT_SPREAD = 3  # about a trained model's; flatter logits leave top-p more tokens to keep
_NUM_TOP = 20


def sample(inputs: Inputs) -> Iterator[KernelCase]:
    for logits in _logits(inputs):
        for name, filters in SAMPLINGS.items():
            bind = method("sample", logits, [RowSampling(seed, 7, *filters) for seed in range(len(logits))])
            libraries = {"flashinfer": partial(bind_flashinfer, logits, filters)} if filters.temperature else {}
            yield KernelCase(f"{len(logits)} rows, {name}", Work(logits.nbytes), bind, (), libraries, False)


def logprobs(inputs: Inputs) -> Iterator[KernelCase]:
    for logits in _logits(inputs):
        bind = method("logprobs", logits, torch.zeros(len(logits), dtype=torch.int32, device=inputs.device), _NUM_TOP)
        yield KernelCase(f"{len(logits)} rows, top {_NUM_TOP}", Work(logits.nbytes), bind)


def bind_flashinfer(logits: Tensor, filters: Filters) -> Run:
    """FlashInfer samples from float32, which it is given outside the time. Its first call compiles."""
    logits = logits.float() / filters.temperature
    try:
        from flashinfer import sampling as theirs

        def run() -> object:
            if filters.top_k:
                return theirs.top_k_top_p_sampling_from_logits(logits, top_k=filters.top_k, top_p=filters.top_p)
            if filters.top_p < 1:
                return theirs.top_p_sampling_from_probs(theirs.softmax(logits), top_p=filters.top_p)
            return theirs.sampling_from_logits(logits)

        run()
    except Exception as error:  # A missing library or compiler comes as any of half a dozen types.
        raise ConfigError(f"its sampler cannot run ({type(error).__name__}: {error})") from error
    return run


def _logits(inputs: Inputs) -> Iterator[Tensor]:
    return (inputs.random(count, inputs.shape.vocab_size) * _LOGIT_SPREAD for count in inputs.shape.sample_counts)
