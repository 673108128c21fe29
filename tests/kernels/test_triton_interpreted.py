"""The Triton kernels' logic, run by Triton's interpreter on the CPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from spillover.errors import ConfigError
from tests.kernels import triton_cases as cases

pytestmark = pytest.mark.slow

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
HALF_STEPS = [
    *("mixed", "prefills around tile edges", "decodes around split edges", "group of 7", "dim 256", "pages of 4"),
    *("window in prefill", "window, soft cap and FP8", "MLA in FP8", "MLA with 128 heads"),
]


@pytest.fixture(scope="module")
def interpret():
    """Runs a check in a child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("OMP_NUM_THREADS", "1")
            child.submit(int).result()  # the first call starts the process
        yield lambda check, *args: child.submit(check, "cpu", *args).result()


@pytest.mark.parametrize("name", cases.STEPS)
def test_kv_write_and_attention_match_the_reference(interpret, name):
    interpret(cases.check_step, torch.float32, cases.STEPS[name])


@pytest.mark.parametrize("name", HALF_STEPS)
def test_the_16_bit_tilings_match_the_reference(interpret, name):
    interpret(cases.check_step, torch.float16, cases.STEPS[name])


@each_dtype
@pytest.mark.parametrize("name", cases.ROPES)
def test_fused_rope_and_write_match_the_reference(interpret, name, dtype):
    interpret(cases.check_rope_and_write, dtype, *cases.ROPES[name])


@each_dtype
def test_fp8_rounds_and_saturates_as_torch_does_and_reads_back_exactly(interpret, dtype):
    interpret(cases.check_fp8_conversions, dtype)


@pytest.mark.parametrize("num_sms", [1, 4], ids=["whole", "split"])
@pytest.mark.parametrize("name", ["mixed", "window in prefill", "tiny MLA"])
def test_a_graphs_padding_rows_disturb_nothing(interpret, name, num_sms):
    interpret(cases.check_padded_decodes, torch.float32, cases.STEPS[name], num_sms)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, cases.FP8], ids=str)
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
