"""The logic of the Triton kernels for quantised weights, run by Triton's interpreter on the CPU."""

import pytest
import torch

from tests.engines import ask, prompt, start
from tests.kernels.cuda import test_triton_interpreted
from tests.kernels.cuda.cards import L40S
from tests.kernels.cuda.quantized import cases, check_cases
from tests.kernels.cuda.quantized.cases import A100, FP8_KINDS, H100, KINDS, Dense
from tests.models import tiny_model
from tests.workers.quantization.test_on_load import RoundedReference

interpret = test_triton_interpreted.interpret
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@each_dtype
@pytest.mark.parametrize("kind", [*KINDS, *FP8_KINDS])
def test_a_layer_of_each_kind_matches_the_reference(interpret, kind, dtype):
    interpret(cases.check_dense, dtype, Dense(kind))


@pytest.mark.parametrize("name", cases.DENSE)
def test_a_layer_matches_the_reference_at_any_size(interpret, name):
    interpret(cases.check_dense, torch.float16, cases.DENSE[name])


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_each_value_is_rounded_once_however_small_its_scale(interpret, kind, dtype):
    interpret(cases.check_exact_values, dtype, kind, A100)


def test_inputs_round_to_fp8_exactly_as_in_the_reference(interpret):
    interpret(cases.check_rounding_to_fp8, torch.float16)
    interpret(cases.check_rounding_to_fp8, torch.float32)


@pytest.mark.parametrize("kind", [*FP8_KINDS, cases.SHUFFLED])
def test_an_input_that_is_not_finite_never_comes_out_finite(interpret, kind):
    interpret(cases.check_non_finite_inputs, torch.float16, kind)


@pytest.mark.parametrize(("dtype", "card"), [(torch.float32, L40S), (torch.float16, H100)], ids=["float32", "float16"])
@pytest.mark.parametrize("name", cases.MIXTURES)
def test_experts_match_the_reference_with_and_without_adapters(interpret, name, dtype, card):
    interpret(cases.check_mixture, dtype, cases.MIXTURES[name], card)


@pytest.mark.parametrize("name", cases.FP8_MIXTURES)
def test_experts_with_fp8_inputs_match_their_reference(interpret, name):
    interpret(cases.check_fp8_mixture, torch.float16, cases.FP8_MIXTURES[name])


@pytest.mark.parametrize(("kind", "has_experts"), [(cases.BY_BLOCK, False), (cases.SHUFFLED, True)])
def test_a_deterministic_layer_gives_a_token_the_same_bits_in_any_batch(interpret, kind, has_experts):
    assert interpret(cases.is_invariant, torch.float16, kind, has_experts)


def test_only_the_flag_keeps_a_small_batch_from_splitting_the_depth(interpret):
    found = [interpret(cases.is_invariant, torch.float32, "int4", False, flag) for flag in (True, False)]
    assert found == [True, False]


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral", num_hidden_layers=1)


@pytest.mark.parametrize("kernel", ["linear", "experts"])
def test_the_start_up_check_passes_fp8_matmuls(interpret, with_experts, kernel):
    assert interpret(check_cases.finding, with_experts, torch.float16, cases.BY_BLOCK, kernel) is None


@pytest.mark.parametrize("spec", [cases.CLAMPED["spec"], cases.RELU2["spec"]], ids=lambda spec: spec.activation)
def test_the_start_up_check_passes_fp8_experts_with_other_activations(interpret, with_experts, spec):
    assert interpret(check_cases.finding, with_experts, torch.float16, cases.BY_BLOCK, "experts", (), spec) is None


@pytest.mark.parametrize("name", check_cases.FAULTS)
def test_the_start_up_check_refuses_a_wrong_kernel(interpret, with_experts, name):
    interpret(check_cases.check_refusal, with_experts, name)


def ask_an_engine(device, folder):
    with start(folder, quantization="int4", attention_backend="triton", skip_tokenizer_init=True) as engine:
        ask(engine, RoundedReference(folder, "int4"), prompt("packed", 5), 2)


def test_a_quantised_model_matches_transformers(interpret, tmp_path):
    interpret(ask_an_engine, tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True))
