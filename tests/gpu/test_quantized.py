"""Quantised weights on a real GPU: the interpreter's cases, real shapes, bfloat16, graphs, and whole engines."""

import pytest
import torch

from spillover import SamplingParams
from spillover.errors import ConfigError
from tests.engines import PAGE, assert_clean, assert_every_tier_is_same, greedy, prompt, tiers
from tests.exactness import PLAIN, answer, through_the_tiers
from tests.gpu import test_engine
from tests.kernels.cuda.layer_cases import Mixture, route
from tests.kernels.cuda.quantized import cases, check_cases
from tests.kernels.cuda.quantized.cases import BY_BLOCK, BY_ROW, FP8_KINDS, KINDS, SHUFFLED, Dense
from tests.workers.quantization.test_on_load import RoundedReference
from tests.workers.rank.wrong_kernels import break_kernel

replayed = test_engine.replayed
on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
each_method = pytest.mark.parametrize(
    ("family", "method"), [("llama", "fp8"), ("deepseek_v3", "fp8"), ("qwen3", "int8"), ("qwen3_moe", "int4")]
)


@on_a_card
@each_dtype
@pytest.mark.parametrize("kind", [*KINDS, *FP8_KINDS])
def test_a_layer_of_each_kind_matches_the_reference(kind, dtype):
    cases.check_dense("cuda", dtype, Dense(kind))
    if kind in KINDS:
        cases.check_exact_values("cuda", dtype, kind)


@on_a_card
@pytest.mark.parametrize("name", cases.DENSE)
def test_a_layer_matches_the_reference_at_any_size(name):
    cases.check_dense("cuda", torch.bfloat16, cases.DENSE[name])


@on_a_card
@pytest.mark.parametrize("kind", [*FP8_KINDS, "int8 by group", "int4 with zeros", SHUFFLED, "nvfp4"])
def test_a_real_models_layer_matches_the_reference_in_each_tiling(kind):
    cases.check_layer("cuda", torch.bfloat16, cases.weight_of(kind, 4096, 14336), [1, 64, 300, 2000])


@on_a_card
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_inputs_round_to_fp8_exactly_and_never_from_nan_to_finite(dtype):
    cases.check_rounding_to_fp8("cuda", dtype)
    for kind in FP8_KINDS:
        cases.check_non_finite_inputs("cuda", dtype, kind)
        cases.check_non_finite_inputs("cuda", dtype, kind, 600)


@on_a_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", cases.MIXTURES)
def test_experts_match_the_reference_with_and_without_adapters(name, dtype):
    cases.check_mixture("cuda", dtype, cases.MIXTURES[name])


@on_a_card
@pytest.mark.parametrize("name", cases.FP8_MIXTURES)
def test_experts_with_fp8_inputs_match_their_reference(name):
    cases.check_fp8_mixture("cuda", torch.bfloat16, cases.FP8_MIXTURES[name])


@on_a_card
@pytest.mark.parametrize("num_tokens", [1, 100, 130])
@pytest.mark.parametrize("kind", [BY_BLOCK, "int4 with zeros", "mxfp4"])
def test_experts_of_a_real_size_match_the_reference(kind, num_tokens):
    check = cases.check_fp8_mixture if kind == BY_BLOCK else cases.check_mixture
    check("cuda", torch.bfloat16, (kind, kind, Mixture(num_tokens, experts=4, k=2, hidden=2048, width=768)))


@on_a_card
@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("kind", [BY_ROW, SHUFFLED])
def test_a_deterministic_layer_gives_a_token_the_same_bits_in_any_batch(kind, has_experts):
    assert cases.is_invariant("cuda", torch.bfloat16, kind, has_experts, True, 2048, 1500)


@on_a_card
@pytest.mark.parametrize("num_tokens", [1, 600])
@pytest.mark.parametrize("kind", [BY_ROW, SHUFFLED, "nvfp4"])
def test_captured_layers_follow_new_inputs_bit_for_bit(kind, num_tokens):
    kernels, sizes = cases.backend("cuda", torch.bfloat16), Mixture(num_tokens, hidden=1024, width=64)
    gate_up, down, _, chosen, weights = cases.build_mixture("cuda", torch.bfloat16, (kind, kind, sizes))
    (look_up, head), experts = kernels.tied_embedding(gate_up[0]), kernels.experts(gate_up, down)
    tokens = torch.zeros(num_tokens, dtype=torch.int32, device="cuda")

    def forward():
        return head(experts(look_up(tokens) * 32, chosen, weights))

    forward()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward()
    for seed in range(10, 13):
        tokens[:] = (torch.arange(num_tokens) + seed) % 128
        chosen[:], weights[:] = route("cuda", sizes, seed)
        graph.replay()
        assert torch.equal(out, forward())


@on_a_card
@pytest.mark.parametrize("name", check_cases.FAULTS)
def test_the_start_up_check_refuses_a_wrong_kernel_and_passes_the_right_one(tiny_of, name):
    folder, (kind, kernel, *_) = tiny_of("mixtral")[0], check_cases.FAULTS[name]
    assert check_cases.finding("cuda", folder, torch.float16, kind, kernel) is None
    check_cases.check_refusal("cuda", folder, name)


def test_an_engine_whose_quantised_kernel_is_wrong_does_not_start(start, tiny_of, monkeypatch):
    break_kernel(
        monkeypatch, "linear", lambda prepare, weight, *bias: prepare(check_cases.scales_rolled(weight), *bias)
    )
    with pytest.raises(ConfigError, match=r"the start-up check failed: .*linear layer"):
        start(tiny_of("llama")[0], quantization="int4").close()


@each_method
def test_in_float32_an_engine_with_graphs_matches_transformers_from_every_tier(
    start, tiny_of, tmp_path, replayed, family, method
):
    folder = tiny_of(family)[0]
    with start(folder, tmp_path, quantization=method, chunked_prefill_size=29, speculative_algorithm="none") as engine:
        assert_every_tier_is_same(engine, RoundedReference(folder, method), test_engine.TOKENS)
    assert replayed


@each_method
def test_in_16_bits_an_engine_with_graphs_stays_near_float32(start, tiny_of, replayed, family, method):
    """On a card with FP8 matmuls, this runs them. Wrong layers would leave the two results unrelated."""
    folder, options = tiny_of(family)[0], {"quantization": method, "speculative_algorithm": "none"}
    tokens, params = prompt("long enough to be widened", 600), SamplingParams(max_tokens=4, prompt_logprobs=0)
    found = []
    for dtype in "float32", "bfloat16":
        with start(folder, dtype=dtype, max_total_tokens=64 * PAGE, **options) as engine:
            found.append(torch.tensor([each.chosen for each in engine.generate(tokens, params).prompt_logprobs[1:]]))
            assert_clean(engine)
    assert (found[0] - found[1]).abs().median() < found[0].std() / 4
    assert replayed


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "fp8"), ("llama", "int4")])
def test_a_deterministic_answer_is_the_same_bits_in_a_batch_and_from_any_tier(
    device, start, tiny_of, tmp_path, family, method
):
    folder, prompts = tiny_of(family)[0], [prompt(length, length) for length in (3 * PAGE + 1, 600, 7)]
    options = {"quantization": method, "enable_deterministic_inference": True, "max_total_tokens": 64 * PAGE}
    options["dtype"] = "bfloat16" if device == "cuda" else "float32"
    with start(folder, **options, **PLAIN) as engine:
        expected = [answer(engine.generate(each, greedy())) for each in prompts]
    with start(folder, tmp_path, chunked_prefill_size=130, **options) as engine:
        assert [answer(each) for each in engine.generate_batch(prompts, greedy())] == expected
        for tier in through_the_tiers(engine):
            warm = engine.generate(prompts[0], greedy())
            assert (answer(warm), list(tiers(warm))) == (expected[0], [tier])
