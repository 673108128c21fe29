"""The logic of the Triton kernels other than attention, run by Triton's interpreter on the CPU."""

import pytest
import torch

from tests.kernels import gate_cases, lora_cases, sampling_cases
from tests.kernels.cuda import invariance_cases, test_triton_interpreted
from tests.kernels.cuda import layer_cases as cases
from tests.models import tiny_model

interpret = test_triton_interpreted.interpret
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@each_dtype
@pytest.mark.parametrize("name", cases.NORMS)
def test_a_norm_matches_the_reference(interpret, name, dtype):
    interpret(cases.check_norm, dtype, cases.NORMS[name])


@each_dtype
@pytest.mark.parametrize("name", cases.SUMS)
def test_a_sum_is_stored_and_normalised(interpret, name, dtype):
    interpret(cases.check_sum, dtype, cases.SUMS[name])


@each_dtype
@pytest.mark.parametrize("name", cases.SUMS)
def test_a_layer_norm_centres_the_sum(interpret, name, dtype):
    interpret(cases.check_layer_norm, dtype, cases.SUMS[name])


@pytest.mark.parametrize("name", cases.MROPES)
def test_mrope_matches_the_reference(interpret, name):
    interpret(cases.check_mrope, *cases.MROPES[name])


@each_dtype
@pytest.mark.parametrize("activation", ["silu_mul", "gelu_mul"])
@pytest.mark.parametrize("name", cases.GATES)
def test_a_gated_activation_matches_the_reference(interpret, name, activation, dtype):
    interpret(cases.check_gate, dtype, activation, cases.GATES[name])


@each_dtype
@pytest.mark.parametrize("name", gate_cases.SHAPES)
def test_the_gates_of_hybrid_models_match_the_reference(interpret, name, dtype):
    interpret(gate_cases.check, "triton", dtype, gate_cases.SHAPES[name])


@pytest.mark.parametrize("shape", [(5, 77), (2, 1536)])
def test_a_norm_across_ranks_matches_the_whole_rows(interpret, shape):
    interpret(cases.check_norm_in_two_steps, torch.float16, shape)


def test_rows_reach_past_32_bit_offsets(interpret):
    interpret(cases.check_far_rows)


@each_dtype
@pytest.mark.parametrize("name", cases.MIXTURES)
def test_experts_match_the_reference(interpret, name, dtype):
    interpret(cases.check_mixture, dtype, cases.MIXTURES[name])


@pytest.mark.parametrize("name", cases.OTHER_ACTIVATIONS)
def test_an_experts_activation_keeps_nan(interpret, name):
    interpret(cases.check_activation_keeps_nan, cases.MIXTURES[name])


def test_padding_never_reaches_a_real_token(interpret):
    interpret(cases.check_padding_stays_apart, torch.float16)


@pytest.mark.parametrize("name", lora_cases.CASES)
def test_lora_matches_merged_weights(interpret, name):
    interpret(lora_cases.check, "triton", torch.float16, lora_cases.CASES[name])


def test_lora_multiplies_in_true_float32(interpret):
    interpret(lora_cases.check, "triton", torch.float32, lora_cases.CASES["experts"])


def test_lora_keeps_rows_apart(interpret):
    interpret(lora_cases.check_neighbours_stay_apart, "triton", torch.float16)


def test_experts_with_an_adapter_match_merged_experts(interpret):
    interpret(lora_cases.check_adapted_experts, "triton", torch.float32)


@pytest.mark.parametrize("name", ["middle tiles", "large tiles"])
def test_experts_match_the_reference_in_hoppers_tiles(interpret, name):
    interpret(cases.check_hopper_tiles, cases.MIXTURES[name])


@pytest.mark.parametrize("name", cases.ROUTERS)
def test_routing_matches_the_reference_and_settles_ties_as_it_does(interpret, name):
    interpret(cases.check_router, torch.float16, cases.ROUTERS[name], 3)


@pytest.mark.parametrize("name", ["Mixtral", "odd groups", "more experts than the groups have"])
def test_a_token_with_nan_gets_real_experts_and_nan_weights(interpret, name):
    interpret(cases.check_spoilt_routes, cases.ROUTERS[name])


@pytest.mark.parametrize("name", cases.LINEARS)
def test_the_deterministic_matmul_matches_the_reference(interpret, name):
    interpret(cases.check_linear, torch.float16, cases.LINEARS[name])


@each_dtype
def test_the_deterministic_matmul_maps_each_head(interpret, dtype):
    interpret(cases.check_head_map, dtype)


@pytest.mark.parametrize("name", invariance_cases.LAYERS)
def test_a_deterministic_layer_gives_a_token_the_same_bits_in_any_batch(interpret, name):
    assert interpret(invariance_cases.is_invariant, torch.float16 if "experts" in name else torch.float32, name, True)


@pytest.mark.parametrize("name", ["router", "LoRA"])
def test_without_the_flag_a_tokens_bits_do_depend_on_its_batch(interpret, name):
    assert not interpret(invariance_cases.is_invariant, torch.float32, name, False)


def test_a_deterministic_engine_gives_the_same_bits_in_a_batch_and_from_the_host(interpret, tmp_path):
    folder = tiny_model(tmp_path, "deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    hits, answers = zip(*interpret(invariance_cases.answers_of_an_engine, folder), strict=True)
    assert hits == ([], [], ["host"])
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("kind", sampling_cases.KINDS)
def test_the_sampler_and_logprobs_match_the_reference(interpret, kind):
    dtype = torch.float32 if kind == "peaked" else torch.float16
    interpret(sampling_cases.check_draws, "triton", dtype, kind, 1100, 1)
    interpret(sampling_cases.check_logprobs, "triton", dtype, kind, 1100)


def test_a_seed_draws_what_released_versions_drew(interpret):
    interpret(sampling_cases.check_released_draws, "triton")


def test_a_row_with_nan_draws_a_token_in_the_vocabulary(interpret):
    interpret(sampling_cases.check_spoilt_rows, "triton", torch.float16, 131)


def test_a_draw_and_its_logprobs_do_not_depend_on_the_batch(interpret):
    interpret(sampling_cases.check_rows_stay_apart, "triton", torch.float16, 300)


def test_the_sampler_reads_little_more_than_each_logit_once(interpret):
    assert max(interpret(sampling_cases.count_passes, 32768)) < 1.6
