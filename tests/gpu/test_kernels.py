"""The Triton kernels on a real GPU: the interpreter's cases, and what it cannot show (bfloat16, streams, graphs)."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda import attention_cases, copy_cases
from tests.kernels.cuda import triton_cases as cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LLAMA = cases.Step(decodes=(1, 700, 4097, 9000), prefills=((0, 600), (3000, 257)), kv_heads=8, dim=128, page_size=64)
GEMMA = replace(LLAMA, prefills=((0, 70), (5000, 257)), group=2, dim=256, window=4096, soft_cap=50.0)
DEEPSEEK = replace(cases.MLA, decodes=LLAMA.decodes, prefills=((0, 150), (3000, 33)))
STEPS = cases.STEPS | {
    "Llama-3-8B": LLAMA,
    "a full batch of decodes": replace(LLAMA, decodes=tuple(range(1, 400, 2)), prefills=()),
    "32 tokens after a hit of 32k": replace(LLAMA, decodes=(), prefills=((32768, 32),)),
    "drafts on long contexts": replace(LLAMA, drafts=((9000, 4), (4090, 9)), prefills=()),
    "Gemma-2-9B": GEMMA,
    "Gemma-4-31B, full layers": replace(GEMMA, kv_heads=4, group=8, dim=512, window=0, soft_cap=0.0),
    "Gemma-4-12B, window layers": replace(GEMMA, page_size=16, window=1024, soft_cap=0.0),
    "Qwen3.5-27B": replace(GEMMA, kv_heads=4, group=6, window=0, soft_cap=0.0),
    "DeepSeek-V2-Lite": DEEPSEEK,
    "KV scales": replace(LLAMA, **cases.SCALED),
}
# Compiling is most of a case's time, so the other dtypes get only a few.
STEP_DTYPES = [(name, torch.bfloat16) for name in STEPS] + [
    ("mixed", torch.float16),
    ("FP8", torch.float16),
    ("mixed", torch.float32),
    ("tiny MLA", torch.float32),
]


@pytest.mark.parametrize(("name", "dtype"), STEP_DTYPES, ids=str)
def test_kv_write_and_attention_match_the_reference(name, dtype):
    cases.check_step("cuda", dtype, STEPS[name])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", cases.SPOILT)
def test_a_spoilt_sequence_and_a_recycled_page_reach_no_other(name, poison):
    cases.check_spoilt_neighbours("cuda", torch.bfloat16, cases.SPOILT[name], poison)


@pytest.mark.parametrize("name", cases.ROPES)
def test_fused_rope_and_write_match_the_reference(name):
    cases.check_rope_and_write("cuda", torch.bfloat16, *cases.ROPES[name])


@pytest.mark.parametrize("by_bits", [True, False], ids=["by bits", "as the card would"])
def test_fp8_rounds_and_saturates_as_torch_does_and_reads_back_exactly(by_bits):
    cases.check_fp8_conversions("cuda", torch.bfloat16, by_bits)


@pytest.mark.parametrize("num_sms", [1, 4], ids=["whole", "split"])
@pytest.mark.parametrize("name", ["mixed", "window in prefill", "tiny MLA"])
def test_a_graphs_padding_rows_disturb_nothing(name, num_sms):
    cases.check_padded_decodes("cuda", torch.bfloat16, cases.STEPS[name], num_sms)


@pytest.mark.parametrize("is_batch_invariant", [False, True], ids=["balanced splits", "fixed splits"])
@pytest.mark.parametrize("name", ["Llama-3-8B", "Gemma-2-9B", "DeepSeek-V2-Lite", "KV scales"])
def test_a_captured_decode_follows_later_plans(name, is_batch_invariant):
    attention_cases.check_replays_follow_their_plans("cuda", torch.bfloat16, STEPS[name], is_batch_invariant)


@pytest.mark.parametrize("name", ["Llama-3-8B", "Gemma-2-9B", "DeepSeek-V2-Lite", "window, soft cap and FP8"])
def test_deterministic_attention_gives_a_token_the_same_bits_in_any_batch(name):
    step = replace(STEPS[name], decodes=())
    assert not attention_cases.tokens_that_depend_on_their_batch("cuda", torch.bfloat16, step, True)


@pytest.mark.parametrize(
    ("pool", "heads_at_once"), [({}, 16), ({}, 1), ({"fp8": True}, 4), (cases.SCALED_LATENT, 4)], ids=str
)
def test_expanded_and_absorbed_prompts_of_one_step_match_the_reference(pool, heads_at_once):
    step = replace(DEEPSEEK, decodes=(40,), prefills=((0, 250), (0, 3), (130, 250), (3000, 9)), **pool)
    attention_cases.check_latent_attention("cuda", torch.bfloat16, step, (128, 128), heads_at_once)


@pytest.mark.parametrize(("name", "poison"), [("plain", torch.inf), ("FP8", torch.nan), ("MLA", torch.nan)])
def test_a_spoilt_value_reaches_no_earlier_token_of_its_tile(name, poison):
    attention_cases.check_nan_reaches_no_earlier_token("cuda", torch.bfloat16, cases.SPOILT[name], poison)


def test_planning_never_waits_for_the_device():
    kernels = cases.triton_kernels("cuda", torch.bfloat16)
    inputs, q, kv = attention_cases.written(replace(LLAMA, prefills=()), torch.bfloat16, "cuda")
    batch = inputs.batch("cuda")
    expected = cases.attend(kernels, q, kv, batch, LLAMA.spec)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [cases.attend(kernels, q, kv, replace(batch, is_graphed=each), LLAMA.spec) for each in (False, True)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(out, expected) for out in outs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, cases.FP8], ids=str)
@pytest.mark.parametrize("movement", copy_cases.MOVEMENTS)
@pytest.mark.parametrize("name", copy_cases.COPIES)
def test_a_copy_on_a_side_stream_moves_its_pages_bit_for_bit_and_nothing_else(name, movement, dtype):
    copy_cases.check_copy("cuda", dtype, copy_cases.COPIES[name], movement)


@pytest.mark.parametrize(("num_layers", "num_heads"), [(1, 1), (4, 4)], ids=["by page", "by layer and head"])
def test_copies_reach_past_32_bit_offsets(num_layers, num_heads):
    copy_cases.check_far_round_trip("cuda", num_layers, num_heads)


def test_copies_may_run_on_other_threads():
    copy_cases.check_copies_beside_attention("cuda")


def test_host_memory_that_is_not_registered_is_refused():
    kernels = cases.triton_kernels("cuda", torch.float32)
    shape, pages = (1, 1, 1, 2, 16, 64), cases.ids([0], "cuda")
    device_kv = torch.zeros(shape, device="cuda").transpose(2, 3)
    with pytest.raises(ValueError, match="cannot be accessed"):
        kernels.offload_pages(device_kv, torch.zeros(shape), pages, pages)
