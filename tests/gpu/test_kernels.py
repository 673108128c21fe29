"""The Triton kernels on a real GPU: the interpreter's cases, and what it cannot show (bfloat16, streams, graphs)."""

from dataclasses import replace

import pytest
import torch

from tests.kernels import triton_cases as cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LLAMA = cases.Step(decodes=(1, 700, 4097, 9000), prefills=((0, 600), (3000, 257)), kv_heads=8, dim=128, page_size=64)
GEMMA = replace(LLAMA, prefills=((0, 70), (5000, 257)), group=2, dim=256, window=4096, soft_cap=50.0)
DEEPSEEK = replace(cases.MLA, decodes=LLAMA.decodes, prefills=((0, 150), (3000, 33)))
STEPS = cases.STEPS | {
    "Llama-3-8B": LLAMA,
    "a full batch of decodes": replace(LLAMA, decodes=tuple(range(1, 400, 2)), prefills=()),
    "Gemma-2-9B": GEMMA,
    "DeepSeek-V2-Lite": DEEPSEEK,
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


@pytest.mark.parametrize("name", ["mixed", "window, soft cap and FP8", "MLA"])
def test_a_captured_decode_follows_its_sequences_as_they_grow(name):
    dtype, step = torch.bfloat16, replace(cases.STEPS[name], decodes=(3000, 65, 700), prefills=())
    kernels = cases.triton_kernels("cuda", dtype)
    inputs = cases.build_inputs(step, dtype)
    q, k, v = inputs.split("cuda", dtype)
    kv, batch = inputs.kv.cuda(), inputs.batch("cuda")
    positions, cos_sin = cases.ids([2, 0, 1], "cuda"), torch.rand(3, 64, device="cuda")

    def decode():
        rotated = q.clone()
        kernels.rope_and_write_kv(rotated, k, v, positions, cos_sin, kv, batch.slots)
        return kernels.attention(rotated, kv, batch, step.spec)

    expected = decode()
    grown = batch.seq_lens.clone()
    batch.seq_lens.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode()
    batch.seq_lens.copy_(grown)
    kv.copy_(inputs.kv)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, cases.FP8], ids=str)
@pytest.mark.parametrize("movement", cases.MOVEMENTS)
@pytest.mark.parametrize("name", cases.COPIES)
def test_a_copy_on_a_side_stream_moves_its_pages_bit_for_bit_and_nothing_else(name, movement, dtype):
    cases.check_copy("cuda", dtype, cases.COPIES[name], movement)


@pytest.mark.parametrize(("num_layers", "num_heads"), [(1, 1), (4, 4)], ids=["by page", "by layer and head"])
def test_copies_reach_past_32_bit_offsets(num_layers, num_heads):
    cases.check_far_round_trip("cuda", num_layers, num_heads)


def test_copies_may_run_on_other_threads():
    cases.check_copies_beside_attention("cuda")


def test_host_memory_that_is_not_registered_is_refused():
    kernels = cases.triton_kernels("cuda", torch.float32)
    shape, pages = (1, 1, 1, 2, 16, 64), cases.ids([0], "cuda")
    device_kv = torch.zeros(shape, device="cuda").transpose(2, 3)
    with pytest.raises(ValueError, match="cannot be accessed"):
        kernels.offload_pages(device_kv, torch.zeros(shape), pages, pages)
