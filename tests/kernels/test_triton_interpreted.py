"""The Triton kernels' logic, run by Triton's interpreter on the CPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from spillover.errors import ConfigError
from tests.kernels import triton_cases as cases

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.fixture(scope="module")
def interpret():
    """Runs a check in a child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("OMP_NUM_THREADS", "1")
            child.submit(int).result()  # the first call starts the process
        yield lambda check, *args: child.submit(check, "cpu", *args).result()


@each_dtype
@pytest.mark.parametrize("name", cases.STEPS)
def test_kv_write_and_attention_match_the_reference(interpret, name, dtype):
    interpret(cases.check_step, dtype, cases.STEPS[name])


@pytest.mark.parametrize("num_sms", [1, 4], ids=["whole", "split"])
def test_an_empty_decode_gives_zeros(interpret, num_sms):
    interpret(cases.check_empty_sequence_gives_zeros, torch.float32, num_sms)


@each_dtype
@pytest.mark.parametrize("movement", cases.MOVEMENTS)
@pytest.mark.parametrize("name", cases.COPIES)
def test_a_copy_moves_its_pages_bit_for_bit_and_nothing_else(interpret, name, movement, dtype):
    interpret(cases.check_copy, dtype, cases.COPIES[name], movement)


@pytest.mark.parametrize(("num_layers", "num_heads"), [(1, 1), (4, 4)], ids=["by page", "by layer and head"])
def test_copies_reach_past_32_bit_offsets(interpret, num_layers, num_heads):
    interpret(cases.check_far_round_trip, num_layers, num_heads)


def test_copies_may_run_on_other_threads(interpret):
    interpret(cases.check_copies_beside_attention)


def test_bfloat16_is_refused_rather_than_computed_wrongly(interpret):
    with pytest.raises(ConfigError, match="bfloat16"):
        interpret(cases.triton_kernels, torch.bfloat16)


def test_a_head_dim_with_no_tiling_is_named(interpret):
    with pytest.raises(ValueError, match="head dim of 320"):
        interpret(cases.check_step, torch.float32, cases.Step(decodes=(1,), dim=320))
