"""The Triton kernels' logic, run by Triton's interpreter on the CPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

from spillover.errors import ConfigError
from spillover.kernels.cuda.attention.latent import LatentAttention
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import greedy, prompt, start
from tests.kernels.cuda import attention_cases, copy_cases
from tests.kernels.cuda import triton_cases as cases
from tests.kernels.cuda.interpreter import patch_once_a_launch
from tests.models import Reference, tiny_model

pytestmark = pytest.mark.slow

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
HALF_STEPS = [
    *("mixed", "prefills around tile edges", "decodes around split edges", "group of 7", "dim 256", "pages of 4"),
    "dim 512",
    *("window in prefill", "window, soft cap and FP8", "MLA in FP8", "MLA with 128 heads"),
]


@pytest.fixture(scope="module")
def interpret():
    """Runs a check in a child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("OMP_NUM_THREADS", "1")
            child.submit(patch_once_a_launch).result()  # the first call starts the process
        yield lambda check, *args: child.submit(check, "cpu", *args).result()


@pytest.mark.parametrize("name", cases.STEPS)
def test_kv_write_and_attention_match_the_reference(interpret, name):
    interpret(cases.check_step, torch.float32, cases.STEPS[name])


@pytest.mark.parametrize("name", HALF_STEPS)
def test_the_16_bit_tilings_match_the_reference(interpret, name):
    interpret(cases.check_step, torch.float16, cases.STEPS[name])


@pytest.mark.parametrize("name", cases.CARDS_TILES)
def test_the_larger_cards_tilings_match_the_reference(interpret, name):
    interpret(cases.check_step, torch.float16, cases.CARDS_TILES[name])


@pytest.mark.parametrize(
    ("dtype", "pool", "dims", "heads_at_once"),
    [(torch.float32, {}, (20, 12), 2), (torch.float16, cases.SCALED_LATENT, (32, 32), 1)],
    ids=["all heads, ragged", "a head at a time, in scaled FP8"],
)
def test_expanded_and_absorbed_prompts_of_one_step_match_the_reference(interpret, dtype, pool, dims, heads_at_once):
    step = replace(attention_cases.LATENT, group=2, **pool)
    interpret(attention_cases.check_latent_attention, dtype, step, dims, heads_at_once)


def with_and_without_an_adapter(device, folder, adapter, tokens):
    """Each completion, and how many pages of latents it expanded."""
    expand, results = LatentAttention._expand, []
    options = {"attention_backend": "triton", "skip_tokenizer_init": True, "chunked_prefill_size": 64}
    with start(folder, lora_paths={"tuned": adapter}, **options) as engine, pytest.MonkeyPatch.context() as patch:
        for name in (None, "tuned"):
            pages = []
            patch.setattr(LatentAttention, "_expand", lambda *args, pages=pages: (pages.extend(args[5]), expand(*args)))
            results.append((engine.generate(tokens, greedy(2), lora_path=name), len(pages)))
    return results


def test_the_engine_expands_latents_unless_an_adapter_changes_their_maps(interpret, tmp_path):
    folder = tiny_model(tmp_path / "model", "deepseek_v3", num_hidden_layers=1, kv_lora_rank=64)
    adapter, tokens = tiny_adapter(tmp_path / "adapter", folder, target_modules=["kv_b_proj"]), prompt("MLA", 66)
    plain, tuned = interpret(with_and_without_an_adapter, folder, adapter, tokens)
    Reference(folder).assert_same(tokens, plain[0])
    AdapterReference(folder, adapter).assert_same(tokens, tuned[0])
    assert (plain[1], tuned[1]) == (1, 0)


@pytest.mark.parametrize(("name", "poison"), [("plain", torch.inf), ("FP8", torch.nan), ("MLA", torch.nan)])
def test_a_spoilt_value_reaches_no_earlier_token_of_its_tile(interpret, name, poison):
    interpret(attention_cases.check_nan_reaches_no_earlier_token, torch.float32, cases.SPOILT[name], poison)


@pytest.mark.parametrize("is_batch_invariant", [False, True], ids=["balanced splits", "fixed splits"])
def test_a_captured_launch_follows_later_plans(interpret, is_batch_invariant):
    step = replace(attention_cases.INVARIANT["plain"], **cases.SCALED if is_batch_invariant else {})
    interpret(attention_cases.check_replays_follow_their_plans, torch.float16, step, is_batch_invariant)


@pytest.mark.parametrize("name", attention_cases.INVARIANT)
def test_deterministic_attention_gives_a_token_the_same_bits_in_any_batch(interpret, name):
    step = attention_cases.INVARIANT[name]
    assert not interpret(attention_cases.tokens_that_depend_on_their_batch, torch.float32, step, True)


def test_the_usual_attention_does_not(interpret):
    step = attention_cases.INVARIANT["plain"]
    assert interpret(attention_cases.tokens_that_depend_on_their_batch, torch.float32, step, False)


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
@pytest.mark.parametrize("movement", copy_cases.MOVEMENTS)
@pytest.mark.parametrize("name", copy_cases.COPIES)
def test_a_copy_moves_its_pages_bit_for_bit_and_nothing_else(interpret, name, movement, dtype):
    interpret(copy_cases.check_copy, dtype, copy_cases.COPIES[name], movement)


@pytest.mark.parametrize(("num_layers", "num_heads"), [(1, 1), (4, 4)], ids=["by page", "by layer and head"])
def test_copies_reach_past_32_bit_offsets(interpret, num_layers, num_heads):
    interpret(copy_cases.check_far_round_trip, num_layers, num_heads)


def test_copies_may_run_on_other_threads(interpret):
    interpret(copy_cases.check_copies_beside_attention)


def test_bfloat16_is_refused_rather_than_computed_wrongly(interpret):
    with pytest.raises(ConfigError, match="bfloat16"):
        interpret(cases.triton_kernels, torch.bfloat16)


def test_a_head_dim_with_no_tiling_is_named(interpret):
    with pytest.raises(ValueError, match="head dim of 640"):
        interpret(cases.check_step, torch.float32, cases.Step(decodes=(1,), dim=640))
