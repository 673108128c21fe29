"""The recurrent Triton kernels' logic, run by Triton's interpreter on the CPU."""

import pytest
import torch

from tests.kernels.cuda import test_triton_interpreted
from tests.kernels.recurrent import triton_cases as cases
from tests.kernels.recurrent.cases import KERNELS, Shape

interpret = test_triton_interpreted.interpret
pytestmark = pytest.mark.parametrize("kernel", KERNELS)

ODD = Shape(1, 2, 6, 5, taps=3)


@pytest.mark.parametrize("shape", [ODD, Shape(2, 4, 72, 12)])
def test_float32_matches_the_reference_and_writes_only_its_targets(interpret, kernel, shape):
    interpret(cases.check_step, torch.float32, kernel, shape, [1, 1, 2, 5])


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [(ODD, [1, 1, 2, 63, 1, 64, 65, 3]), (Shape(2, 4, 24, 40), [1, 150]), (Shape(1, 1, 264, 4, taps=2), [3])],
    ids=["edges of tiles", "several blocks and tiles", "too wide for tiles"],
)
def test_float16_matches_the_reference_and_writes_only_its_targets(interpret, kernel, shape, lengths):
    interpret(cases.check_step, torch.float16, kernel, shape, lengths)


def test_a_repeated_token_is_no_less_accurate(interpret, kernel):
    interpret(cases.check_repeated_token, torch.float16, kernel, Shape(1, 2, 32, 8), 100)


def test_small_steps_keep_their_digits(interpret, kernel):
    interpret(cases.check_small_steps, kernel)


def test_deterministic_bits_depend_on_neither_batch_nor_chunks(interpret, kernel):
    interpret(cases.check_invariance, torch.float16, kernel, ODD, [1, 9, 3])


def test_a_nan_stays_in_its_sequence(interpret, kernel):
    interpret(cases.check_nan, torch.float16, kernel, ODD)


def test_pages_reach_past_32_bit_offsets(interpret, kernel):
    interpret(cases.check_far_pages, torch.float16, kernel)


def test_the_start_up_check_passes(interpret, kernel):
    interpret(cases.check_start, torch.float16, kernel, Shape(1, 2, 16, 16), [1, 70])
