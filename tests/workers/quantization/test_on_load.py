"""`--quantization`, against transformers running the same rounded weights in float32."""

import pytest
import torch

from spillover.errors import ConfigError, ReplicaError
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.quantization.rounding import quantize
from tests.adapters import apply_adapter, merged_adapter, rewrite_adapter, tiny_adapter
from tests.engines import PAGE, ask, assert_every_tier_is_same, greedy, prompt, start, tiers
from tests.models import Reference, tiny_model

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

TOKENS = prompt("on load", 3 * PAGE + 7)


class RoundedReference(Reference):
    def __init__(self, folder, method):
        super().__init__(folder)
        scheme, config = OnLoadScheme(method), self.model.config
        for name, parameter in self.model.named_parameters():
            layer = name.removesuffix(".weight")
            if layer == "model.embed_tokens" and config.tie_word_embeddings:
                layer = "lm_head"
            if parameter.ndim > 1 and (target := scheme.format_of(layer)):
                for matrix in parameter.data.view(-1, *parameter.shape[-2:]):
                    matrix.copy_(quantize(matrix, target, torch.device("cpu")).dequantize())


# The tiny models' sizes are no multiples of a group. At TP 2, a rank's heads begin within one, and the second rank has
# none of the experts that are one group wide.
@pytest.mark.parametrize(
    ("family", "method", "tp_size"),
    [
        ("llama", "int4", 1),
        ("llama", "int4", 2),
        ("qwen2", "fp8", 2),
        ("qwen3", "int8", 2),
        ("glm4", "int4", 2),
        ("mixtral", "int4", 2),
        ("qwen3_moe", "int8", 2),
        ("deepseek_v3", "fp8", 1),
    ],
)
def test_a_model_quantised_on_load_matches_from_every_tier(tmp_path, family, method, tp_size):
    folder = tiny_model(tmp_path / "model", family)
    with start(folder, tmp_path / "store", quantization=method, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert_every_tier_is_same(engine, RoundedReference(folder, method), TOKENS)


@pytest.mark.parametrize("family", ["dbrx", "gemma2"])
def test_the_backends_and_tp_sizes_agree_on_a_model_that_has_changed_a_little(tmp_path, family):
    folder, answers = tiny_model(tmp_path, family), []
    for options in ({}, {"quantization": "int8"}, {"quantization": "int8", "tp_size": 2, "attention_backend": "torch"}):
        with start(folder, **options) as engine:
            answers.append(engine.generate(TOKENS, greedy(1)).logprobs[0].chosen)
    plain, rounded, split = answers
    assert 1e-4 < abs(plain - rounded) < 0.2
    assert split == pytest.approx(rounded, abs=1e-4)


def test_each_scheme_has_pages_of_its_own_which_any_tp_size_shares(tiny, tmp_path):
    def cached(**options):
        with start(tiny, tmp_path, **options) as engine:
            completion = engine.generate(TOKENS, greedy(1))
            engine.flush_cache("all")
            assert engine.info.quantization == options["quantization"]
        return tiers(completion)

    assert [cached(quantization=method) for method in (None, "fp8", "int8", "int4")] == [{}] * 4
    assert cached(quantization="int4", tp_size=2) == {"storage": 3 * PAGE}


def test_a_peft_adapter_adds_to_the_rounded_weights(tmp_path):
    folder = tiny_model(tmp_path / "model", "qwen3")
    adapter = tiny_adapter(tmp_path / "adapter", folder, target_modules=["q_proj", "o_proj", "up_proj", "down_proj"])
    base, adapted = RoundedReference(folder, "int4"), RoundedReference(folder, "int4")
    apply_adapter(adapted.model, adapter)
    with start(folder, quantization="int4", tp_size=2, lora_paths={"a": adapter}) as engine:
        ask(engine, adapted, TOKENS, lora_path="a")
        ask(engine, base, TOKENS)


def test_an_adapter_adds_to_rounded_experts_and_latent_attention(tmp_path):
    folder = tiny_model(tmp_path / "model", "deepseek_v3", moe_intermediate_size=80)
    reference = RoundedReference(folder, "int4")
    adapter = merged_adapter(tmp_path / "adapter", reference.model)
    with start(folder, quantization="int4", tp_size=2, lora_paths={"a": adapter}) as engine:
        ask(engine, reference, TOKENS, lora_path="a")


def test_an_adapters_copy_of_a_rounded_head_is_accepted_only_if_it_was_not_trained(tiny, tmp_path):
    good = tiny_adapter(tmp_path / "good", tiny, target_modules=["lm_head"])
    trained = rewrite_adapter(
        good, tmp_path / "trained", lambda name, each: {name: each + 0.1 * ("base_layer" in name)}
    )
    reference = RoundedReference(tiny, "int8")
    apply_adapter(
        reference.model,
        rewrite_adapter(good, tmp_path / "bare", lambda name, each: {name: each} if "lora" in name else {}),
    )
    with start(tiny, quantization="int8", lora_paths={"good": good}) as engine:
        ask(engine, reference, TOKENS, lora_path="good")
        with pytest.raises(ReplicaError, match="differs from the model's"):
            engine.load_lora_adapter("trained", trained)


def test_a_scheme_that_needs_calibration_is_refused_for_a_plain_model(tiny):
    with pytest.raises(ConfigError, match=r"--quantization awq: .* is not quantised.*fp8, int8, int4"):
        start(tiny, quantization="awq")
