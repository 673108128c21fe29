"""The CPU backend's sampler and log-probabilities against the reference."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from spillover.kernels import sampling
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.sampling import RowSampling
from tests.kernels import sampling_cases as cases

pytestmark = pytest.mark.quick

SETTINGS = list(itertools.product([0, 1e-40, 0.6, 3], [0, 1, 7, 2**40], [1, 1e-50, 0.37, 0.93], [0, 0.2, 1]))
ROWS = [RowSampling(index * 0x9E3779B97F4A7C15 % 2**64, index, *each) for index, each in enumerate(SETTINGS)]


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.device("cpu"), torch.float32)


def logits_of(num_rows, size, has_ties):
    """Some are masked. With ties there are zeros of both signs, and many equal logits at each cut."""
    logits = torch.randn(num_rows, size, generator=torch.Generator().manual_seed(size)) * 2 - 3
    logits[:, 1::5] = -torch.inf
    return logits.round().clamp(max=0) if has_ties else logits


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("size", [1, 9, 3001])
def test_every_setting_draws_the_references_token(kernels, size, has_ties):
    logits, rows = logits_of(len(ROWS), size, has_ties), [row._replace(top_k=min(row.top_k, size)) for row in ROWS]
    assert kernels.sample(logits, ROWS).tolist() == sampling.sample(logits, rows).tolist()


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("size", "num_top"), [(1, 1), (9, 0), (9, 9), (3001, 20)])
def test_logprobs_match_and_are_the_same_bits_alone_as_in_a_batch(kernels, size, num_top, has_ties):
    logits, tokens = logits_of(5, size, has_ties), torch.arange(5, dtype=torch.int32) % size
    found, expected = kernels.logprobs(logits, tokens, num_top), sampling.logprobs(logits, tokens, num_top)
    assert torch.equal(found[:, 1::2], expected[:, 1::2])
    assert_close(found[:, ::2].view(torch.float32), expected[:, ::2].view(torch.float32), rtol=0, atol=1e-5)
    assert torch.equal(kernels.logprobs(logits[3:4], tokens[3:4], num_top), found[3:4])


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_draws_a_real_token_and_scores_nan(kernels, bad):
    logits = torch.full((len(ROWS), 50), -torch.inf if bad == -torch.inf else 1.0)
    logits[:, 7] = bad
    tokens = kernels.sample(logits, ROWS)
    assert 0 <= tokens.min() <= tokens.max() < 50
    assert kernels.logprobs(logits, tokens, 2)[:, 0].view(torch.float32).isnan().all()


@pytest.mark.parametrize("token", [-1, 9])
def test_scoring_a_token_outside_the_vocabulary_is_an_index_error(kernels, token):
    with pytest.raises(IndexError, match="logprobs"):
        kernels.logprobs(torch.zeros(1, 9), torch.tensor([token]), 1)


@pytest.mark.parametrize("vocab_size", [128, 9000])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_each_kind_of_logits_matches_the_reference(kind, vocab_size):
    cases.check_draws("cpu", "cpu", torch.float32, kind, vocab_size, 8)
    cases.check_logprobs("cpu", "cpu", torch.float32, kind, vocab_size)


def test_a_draw_and_its_logprobs_do_not_depend_on_the_batch():
    """A row alone runs on one thread, and a batch on all of them. An odd size leaves the batch's rows unaligned."""
    cases.check_rows_stay_apart("cpu", "cpu", torch.float32, 50257)
