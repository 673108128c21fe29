"""The Triton kernels other than attention on a real GPU: the interpreter's cases, real shapes, bfloat16, graphs."""

import pytest
import torch

from tests.kernels import gate_cases, sampling_cases
from tests.kernels.cuda import invariance_cases
from tests.kernels.cuda import layer_cases as cases
from tests.kernels.cuda.layer_cases import run_experts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)

NORMS = cases.NORMS | {"Qwen3 heads": (2000, 32, 128)}
SUMS = cases.SUMS | {"Gemma-2-9B": (2000, 3584), "rows shorter than a program": (20000, 32)}
GATES = cases.GATES | {"Llama-3-8B": (2000, 14336)}
REAL_MIXTURES = {  # experts, k, hidden, width
    "Mixtral-8x7B on four ranks": (8, 2, 4096, 3584),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
}


@each_dtype
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_matches_the_reference(name, dtype):
    cases.check_norm("cuda", dtype, NORMS[name])


@each_dtype
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_stored_and_normalised(name, dtype):
    cases.check_sum("cuda", dtype, SUMS[name])


@each_dtype
@pytest.mark.parametrize("name", SUMS)
def test_a_layer_norm_centres_the_sum(name, dtype):
    cases.check_layer_norm("cuda", dtype, SUMS[name])


@pytest.mark.parametrize("shape", [*cases.MROPES.values(), (8192, 128)])
def test_mrope_matches_the_reference(shape):
    cases.check_mrope("cuda", *shape)


@each_dtype
@pytest.mark.parametrize("activation", ["silu_mul", "gelu_mul"])
@pytest.mark.parametrize("name", GATES)
def test_a_gated_activation_matches_the_reference(name, activation, dtype):
    cases.check_gate("cuda", dtype, activation, GATES[name])


@each_dtype
@pytest.mark.parametrize("shape", [*gate_cases.SHAPES.values(), (2000, 64, 128)], ids=str)
def test_the_gates_of_hybrid_models_match_the_reference(shape, dtype):
    gate_cases.check("cuda", "triton", dtype, shape)


@each_dtype
@pytest.mark.parametrize("name", cases.MIXTURES)
def test_experts_match_the_reference(name, dtype):
    cases.check_mixture("cuda", dtype, cases.MIXTURES[name])


@pytest.mark.parametrize("num_tokens", [1, 256, 8192])
@pytest.mark.parametrize("name", REAL_MIXTURES)
def test_experts_of_real_models_match_the_reference(name, num_tokens):
    cases.check_mixture("cuda", torch.bfloat16, cases.Mixture(num_tokens, *REAL_MIXTURES[name]))


@pytest.mark.parametrize("num_tokens", [1, 2000])
@pytest.mark.parametrize("options", [cases.CLAMPED, cases.RELU2], ids=["gpt-oss", "no gate"])
def test_experts_with_other_activations_match_the_reference(options, num_tokens):
    cases.check_mixture("cuda", torch.bfloat16, cases.Mixture(num_tokens, 8, 4, 2880, 720, **options))
    cases.check_activation_keeps_nan("cuda", cases.Mixture(2, **options))


@each_dtype
@pytest.mark.parametrize("shape", [(5, 77), (2000, 3072)])
def test_a_norm_across_ranks_matches_the_whole_rows(shape, dtype):
    cases.check_norm_in_two_steps("cuda", dtype, shape)


def test_rows_and_experts_reach_past_32_bit_offsets():
    cases.check_far_rows("cuda")
    cases.check_far_expert("cuda")


def test_padding_never_reaches_a_real_token():
    cases.check_padding_stays_apart("cuda", torch.bfloat16)


@pytest.mark.parametrize("num_tokens", [1, 200])
def test_captured_experts_follow_new_routes_bit_for_bit(num_tokens):
    case = cases.Mixture(num_tokens, experts=16, k=4, hidden=264, width=136)
    x, gate_up, down, chosen, weights = cases.build_mixture("cuda", torch.bfloat16, case)
    run_experts(x, gate_up, down, chosen, weights)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run_experts(x, gate_up, down, chosen, weights)
    for seed in range(10, 15):
        chosen[:], weights[:] = cases.route("cuda", case, seed)
        graph.replay()
        assert torch.equal(out, run_experts(x, gate_up, down, chosen, weights))


@pytest.mark.parametrize("name", cases.ROUTERS)
def test_routing_matches_the_reference(name):
    has_bias = cases.ROUTERS[name][1]  # Among many tokens' sums with a bias, rounding would flip some near-tie.
    cases.check_router("cuda", torch.bfloat16, cases.ROUTERS[name], 5 if has_bias else 300)
    cases.check_spoilt_routes("cuda", cases.ROUTERS[name])


@each_dtype
@pytest.mark.parametrize("shape", [*cases.LINEARS.values(), (300, 14336, 4096)])
def test_the_deterministic_matmul_matches_the_reference(shape, dtype):
    cases.check_linear("cuda", dtype, shape)
    cases.check_head_map("cuda", dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", invariance_cases.LAYERS)
def test_a_deterministic_layer_gives_a_token_the_same_bits_in_any_batch(name, dtype):
    assert invariance_cases.is_invariant("cuda", dtype, name, True, 2048, 1500)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "depth"), [(6144, 4096), (4096, 14336), (9000, 136)])
def test_the_deterministic_matmul_gives_the_same_bits_in_a_batch_large_enough_for_other_tiles(width, depth, dtype):
    kernels = cases.backend("cuda", dtype, True)
    layer = kernels.linear(invariance_cases.matrix(kernels, width, depth), invariance_cases.matrix(kernels, width))
    whole = layer(x := cases.random("cuda", dtype, 2000, depth))
    assert torch.equal(torch.cat([layer(part) for part in x.split(100)]), whole)


@each_dtype
@pytest.mark.parametrize("vocab_size", [50257, 151936])
def test_the_sampler_and_logprobs_match_the_reference(vocab_size, dtype):
    for kind in sampling_cases.KINDS:
        sampling_cases.check_draws("cuda", "triton", dtype, kind, vocab_size, 20)
        sampling_cases.check_logprobs("cuda", "triton", dtype, kind, vocab_size)
    sampling_cases.check_spoilt_rows("cuda", "triton", dtype, vocab_size)
    sampling_cases.check_rows_stay_apart("cuda", "triton", dtype, vocab_size)


def test_a_seed_draws_what_released_versions_drew():
    sampling_cases.check_released_draws("cuda", "triton")
