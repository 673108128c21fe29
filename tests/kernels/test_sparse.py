"""Sparse attention's reference against its definition, and the CPU's and Triton's kernels against the reference."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.kernels import sparse_cases as cases
from tests.kernels.cuda.interpreter import patch_once_a_launch

SLICE_SIZES = {
    "spillover.kernels.cpu.sparse.SLICE_FLOATS": 600,
    "spillover.kernels.cuda.sparse.indexer.SCRATCH_BYTES": 7 * 2 * 80 * 4,
    "spillover.kernels.sparse._SLICE_VALUES": 1000,
}


@pytest.fixture(scope="module")
def interpret():
    """Runs a check in a child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            child.submit(patch_once_a_launch).result()  # the first call starts the process
        yield lambda check, *args: child.submit(check, "triton", "cpu", *args).result()


@pytest.fixture(params=["cpu", "triton"])
def run(request):
    """Triton runs in 16 bits, in which a prefill's tile has several tokens."""
    if request.param == "cpu":
        return lambda check, *args: check("cpu", "cpu", torch.float32, *args)
    return lambda check, *args: request.getfixturevalue("interpret")(check, torch.float16, *args)


def test_the_reference_attends_to_the_best_tokens_and_the_earlier_wins_a_tie():
    step = cases.MIXED
    inputs, num_ties = cases.Inputs(step), 0
    choice, out = inputs.run(cases.REFERENCE)
    seen = [inputs.slots[row][: length - new + 1 + i] for row, length, new in inputs.seqs for i in range(new)]
    for token, slots in enumerate(seen):
        index_keys, keys = inputs.kv.flatten(0, 3)[slots].tensor_split([step.index_dim], dim=1)
        scores = [float(inputs.weights[token] @ (inputs.index_q[token] @ key).relu()) for key in index_keys]
        order = sorted(range(len(slots)), key=lambda position: (-scores[position], position))
        best = sorted(order[: step.top_k])
        num_ties += len(slots) > step.top_k and scores[order[step.top_k - 1]] == scores[order[step.top_k]]
        assert choice[token].tolist() == slots[best].tolist() + [-1] * (step.top_k - len(best))
        weights = (inputs.q[token] @ keys[best].T * step.spec.scale).softmax(-1)
        torch.testing.assert_close(out[token], weights @ keys[best, : step.rank])
    assert num_ties


@pytest.mark.parametrize("name", cases.STEPS)
def test_the_choice_and_attention_match_the_reference(run, name):
    run(cases.check_step, cases.STEPS[name])


def test_the_cpu_matches_the_reference_at_deepseeks_sizes():
    cases.check_step("cpu", "cpu", torch.float32, replace(cases.DEEPSEEK, decodes=(4500,), prefills=((2047, 3),)))


def test_triton_reads_a_scaled_fp8_pool(interpret):
    interpret(cases.check_step, torch.float16, cases.FP8)


def check_in_slices(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        for name, size in SLICE_SIZES.items():
            patch.setattr(name, size)
        cases.check_step(*arguments, cases.MIXED)


def test_a_step_that_does_not_fit_the_scratch_goes_in_slices(run):
    run(check_in_slices)


def test_the_index_key_is_normalised_and_rotated(run):
    run(cases.check_index_key, cases.MIXED)


def test_a_key_that_is_not_finite_spoils_only_the_tokens_that_score_it(run):
    run(cases.check_spoilt_key)


def test_a_tokens_bits_do_not_depend_on_its_batch(run):
    run(cases.check_invariance, cases.Step(decodes=(200,), prefills=((160, 4),), top_k=130))


@pytest.mark.parametrize("page", [-1, 99])
def test_the_cpu_rejects_a_page_outside_the_pool(page):
    inputs = cases.Inputs(cases.MIXED)
    inputs.table[0, 1] = page
    with pytest.raises(IndexError, match="score"):
        inputs.run(cases.backend("cpu", "cpu", torch.float32))
