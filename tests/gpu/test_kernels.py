"""The Triton kernels on a real GPU: the interpreter's cases, and what it cannot show (bfloat16, streams, graphs)."""

import pytest
import torch

from tests.kernels import triton_cases as cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)

STEPS = cases.STEPS | {
    "Llama-3-8B": cases.Step(
        decodes=(1, 700, 4097, 9000), prefills=((0, 600), (3000, 257)), kv_heads=8, dim=128, page_size=64
    ),
    "a full batch of decodes": cases.Step(decodes=tuple(range(1, 400, 2)), kv_heads=8, dim=128, page_size=64),
}


@each_dtype
@pytest.mark.parametrize("name", STEPS)
def test_kv_write_and_attention_match_the_reference(name, dtype):
    cases.check_step("cuda", dtype, STEPS[name])


@pytest.mark.parametrize("num_sms", [1, 4], ids=["whole", "split"])
def test_an_empty_decode_gives_zeros(num_sms):
    cases.check_empty_sequence_gives_zeros("cuda", torch.bfloat16, num_sms)


def test_a_captured_decode_follows_its_sequences_as_they_grow():
    dtype = torch.bfloat16
    kernels = cases.triton_kernels("cuda", dtype)
    inputs = cases.build_inputs(cases.Step(decodes=(3000, 65, 700)), dtype)
    q, k, v = inputs.split("cuda", dtype)
    kv, batch = inputs.kv.cuda(), inputs.batch("cuda")
    kernels.write_kv(k, v, kv, batch.slots)
    expected = kernels.attention(q, kv, batch, 0.125)

    grown = batch.seq_lens.clone()
    batch.seq_lens.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.attention(q, kv, batch, 0.125)
    batch.seq_lens.copy_(grown)
    graph.replay()
    assert torch.equal(out, expected)


@each_dtype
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
