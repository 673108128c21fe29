"""The recurrent kernels on a real GPU: real shapes, bfloat16, long chunks, and graphs."""

import pytest
import torch

from tests.kernels.recurrent import triton_cases as cases
from tests.kernels.recurrent.cases import KERNELS, REAL_LAYERS, Layer, Shape

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Each shape and dtype is compiled, so most tests share these.
SHAPES = dict([REAL_LAYERS["Qwen3-Next"], REAL_LAYERS["Nemotron Nano 2"]])
SHAPES["short_conv"] = SHAPES["gated_delta_rule"]
MIXED = [1, 1, 2, 63, 1, 64, 65, 300]
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


@each_kernel
def test_a_long_mixed_step_matches_the_reference_and_writes_only_its_targets(kernel):
    cases.check_step("cuda", torch.bfloat16, kernel, SHAPES[kernel], [*MIXED, 4096])


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Nemotron-H-56B"])
def test_one_of_eight_ranks_matches_the_reference(name):
    rule, shape = REAL_LAYERS[name]
    cases.check_step("cuda", torch.bfloat16, rule, shape.on_rank(8), MIXED)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_odd_sizes_match_the_reference(kernel, dtype):
    cases.check_step("cuda", dtype, kernel, Shape(2, 6, 22, 10, taps=3), MIXED)


def test_a_repeated_token_is_no_less_accurate():
    cases.check_repeated_token("cuda", torch.bfloat16, "gated_delta_rule", SHAPES["gated_delta_rule"], 500)


@each_kernel
def test_deterministic_bits_depend_on_neither_batch_nor_chunks(kernel):
    cases.check_invariance("cuda", torch.bfloat16, kernel, SHAPES[kernel], [1, 200, 9])


@each_kernel
def test_a_nan_stays_in_its_sequence(kernel):
    cases.check_nan("cuda", torch.bfloat16, kernel, SHAPES[kernel])


@each_kernel
def test_the_start_up_check_passes(kernel):
    cases.check_start("cuda", torch.bfloat16, kernel, SHAPES[kernel], MIXED)


@each_kernel
def test_a_prefill_that_fills_the_card_gives_the_same_bits_each_time(kernel):
    """Triton has compiled loops like the prefill's with a race, which shows only when programs share an SM."""
    layer = Layer(kernel, SHAPES[kernel], [1024] * 8, "cuda", torch.bfloat16)
    first, *others = (layer.run(cases.backend(layer), layer.fresh_state(), layer.batch()) for _ in range(5))
    assert all(torch.equal(first, each) for each in others)


@each_kernel
def test_a_graph_of_decodes_reads_its_pages_anew_and_its_padding_harms_nobody(kernel):
    layer = Layer(kernel, SHAPES[kernel], [1] * 16, "cuda", torch.bfloat16)
    kernels, state, batch = cases.backend(layer), layer.fresh_state(), layer.batch()
    layer.run(kernels, state, batch)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer.run(kernels, state, batch)
    for num_real in 16, 11, 1:
        order = torch.randperm(16)
        for pages, original in (batch.sources, layer.sources), (batch.targets, layer.targets):
            pages.copy_(original[order])
        layer.projection.normal_()
        state.pool.copy_(layer.state.pool)
        expected_state = layer.fresh_state()
        expected = layer.run(kernels, expected_state, batch)
        batch.sources[num_real:] = batch.targets[num_real:] = 0
        layer.projection[num_real:] = torch.nan
        graph.replay()
        assert torch.equal(out[:num_real], expected[:num_real])
        for pages in batch.targets[:num_real]:
            assert torch.equal(state.pool[state.indexes(pages)], expected_state.pool[state.indexes(pages)])
