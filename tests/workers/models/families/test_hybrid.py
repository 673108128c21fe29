"""What the tests of all families leave out of the hybrid ones, against transformers in float32."""

import json

import pytest
import torch

from spillover.errors import ConfigError
from spillover.workers.quantization.published.scheme import read_scheme
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import PAGE, ask, prompt, start
from tests.models import Reference, tiny_model
from tests.vision_models import VisionReference, tiny_vision_model
from tests.workers.models import test_families
from tests.workers.models.vision import cases
from tests.workers.quantization.published.checkpoints import config_of, save, tensors_of
from tests.workers.quantization.published.compress import ROUTERS_AND_HEAD, compress, group
from tests.workers.quantization.test_on_load import RoundedReference

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

interpreter = test_families.interpreter

HYBRIDS = ["qwen3_next", "qwen3_5_text", "nemotron_h"]
TOKENS = prompt("hybrid", 3 * PAGE + 7)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_reference_kernels_resume_a_state_that_the_cpu_kernels_stored(tiny_of, tmp_path, family):
    folder, reference = tiny_of(family)
    with start(folder, tmp_path, chunked_prefill_size=29) as engine:
        assert ask(engine, reference, TOKENS) == {}
    with start(folder, tmp_path, attention_backend="torch") as engine:
        assert ask(engine, reference, TOKENS) == {"storage": 3 * PAGE}


def test_more_ranks_than_groups_are_refused(tmp_path):
    folder = tiny_model(tmp_path, "nemotron_h", n_groups=1, num_key_value_heads=1)
    with pytest.raises(ConfigError, match="--tp-size 2 is more than the model's 1 groups"):
        start(folder, tp_size=2).close()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_next", {"attention_bias": True, "norm_topk_prob": False, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", {"linear_num_value_heads": 6, "tie_word_embeddings": True}),
        ("nemotron_h", {"moe_latent_size": None, "n_group": 3, "topk_group": 2}),
    ],
)
def test_a_familys_other_settings_match(tmp_path, family, config):
    folder = tiny_model(tmp_path, family, **config)
    with start(folder) as engine:
        assert ask(engine, Reference(folder), TOKENS) == {}


def test_qwen3_5_with_fused_experts_and_draft_layers_is_served_with_its_tower_or_without(tmp_path):
    source = tiny_vision_model(tmp_path / "source", "qwen3_5_moe")
    reference = VisionReference(source)
    folder = save(tmp_path / "model", reference.model.state_dict() | {"mtp.fc.weight": torch.ones(2, 2)}, {}, source)
    with start(folder) as engine:
        assert cases.ask(engine, reference, cases.CHAT) == {}
    with start(folder, json_model_override_args=json.dumps({"architectures": ["Qwen3_5MoeForCausalLM"]})) as engine:
        assert cases.ask(engine, reference, cases.BATCH[0]) == {}


def test_nemotron_is_served_as_text_from_inside_its_wrapper(tiny_of, tmp_path):
    source, reference = tiny_of("nemotron_h")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors_of(source).items()}
    assert "language_model.backbone.layers.4.mixer.experts.0.up_proj.weight" in tensors
    others = ["vision_model.radio_model.model.patch_generator.cls_token", "mlp1.0.weight", "language_model.mtp.norm"]
    folder = save(tmp_path, tensors | {name: torch.ones(2) for name in others}, {}, source)
    wrapper = {"architectures": ["NemotronH_Nano_Omni_Reasoning_V3"], "llm_config": config_of(source)}
    (folder / "config.json").write_text(json.dumps(wrapper))
    with start(folder) as engine:
        assert ask(engine, reference, TOKENS) == {}


@pytest.mark.parametrize("family", HYBRIDS)
def test_an_adapter_of_every_linear_layer_matches_peft(tiny_of, tmp_path, family):
    folder, reference = tiny_of(family)
    # peft refuses Mamba's `out_proj`.
    targets = {"target_modules": r".*(?<!out)_proj", "target_parameters": ["experts.up_proj", "experts.down_proj"]}
    adapter = tiny_adapter(tmp_path, folder, **targets if family == "nemotron_h" else {})
    with start(folder, tp_size=2, lora_paths={"tuned": adapter}) as engine:
        assert ask(engine, AdapterReference(folder, adapter), TOKENS, lora_path="tuned") == {}
        assert ask(engine, reference, TOKENS) == {}


@pytest.mark.parametrize(("family", "method"), list(zip(HYBRIDS, ["int4", "fp8", "int8"], strict=True)))
def test_quantising_on_load_leaves_convolutions_and_gates_exact(tiny_of, family, method):
    folder, exact = tiny_of(family)
    reference = RoundedReference(folder, method)
    rounded = dict(reference.model.named_parameters())
    for name, parameter in exact.model.named_parameters():
        if any(part in name for part in ("conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate")):
            rounded[name].data.copy_(parameter)
    with start(folder, quantization=method, tp_size=2) as engine:
        assert ask(engine, reference, TOKENS) == {}


WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 96, "moe_intermediate_size": 64}
GATES = [r"re:.*\.in_proj_(a|b|ba)$", r"re:.*\.shared_expert_gate$"]


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "skipped"),
    [
        ("qwen3_next", {"shared_expert_intermediate_size": 64}, group("FP8_BLOCK", block_structure=[32, 32]), GATES),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, group("W4A16_ASYM", group_size=32), GATES),
        (
            "nemotron_h",
            {"mamba_head_dim": 16, "moe_latent_size": 64, "moe_shared_expert_intermediate_size": 64},
            group("W4A16", group_size=32),
            ["backbone.embeddings", "backbone.layers.2.mixer.k_proj"],
        ),
    ],
)
def test_a_checkpoint_that_compressed_tensors_wrote_matches(tmp_path, family, sizes, scheme, skipped):
    source = tiny_model(tmp_path / "source", family, **WHOLE_GROUPS | sizes)
    pair = compress(tmp_path, tensors_of(source), [scheme], [*ROUTERS_AND_HEAD, *skipped], source)
    with start(pair.quantized, tp_size=2) as engine:
        assert ask(engine, Reference(pair.plain), TOKENS) == {}
    if family == "nemotron_h":  # Its config skips layers by names that the model does not use.
        format_of = read_scheme(config_of(pair.quantized), pair.quantized).format_of
        assert [format_of(f"model.layers.2.self_attn.{each}_proj") is None for each in "qk"] == [False, True]


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_the_engine_runs_through_the_triton_kernels_in_the_interpreter(interpreter, tmp_path, family):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    if family == "nemotron_h":
        layers = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "n_groups": 1, "mamba_num_heads": 2}
    else:
        layers |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder, tokens = tiny_model(tmp_path, family, num_key_value_heads=1, **layers), TOKENS[: PAGE + 3]
    results = interpreter.submit(test_families.cold_and_from_the_host, folder, tokens).result()
    expected, logprobs = Reference(folder).greedy(tokens, 3)
    assert results == [[hits, expected, pytest.approx(logprobs, abs=1e-3)] for hits in (0, PAGE)]
