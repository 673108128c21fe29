"""The hybrid families' configs as their publishers wrote them."""

import math

import pytest

from spillover.errors import ConfigError
from spillover.workers.models.load import read_spec
from tests.workers.models.test_published import config, spec_of

GATED_DELTA = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mlp_only_layers": [],
}
NEXT = config("Qwen3Next", (48, 2048, 5120, 16, 2), 151936, 262144, **GATED_DELTA) | {
    "linear_num_value_heads": 32,
    "decoder_sparse_step": 1,
    "eos_token_id": 151645,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 10000000,
    "use_sliding_window": False,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304}


def qwen3_5(architecture, kind, layers, hidden_size, heads, kv_heads, value_heads, **others):
    text = GATED_DELTA | {
        "model_type": f"{kind}_text",
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "attn_output_gate": True,
        "dtype": "bfloat16",
        "eos_token_id": 248044,
        "max_position_embeddings": 262144,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": MROPE | {"rope_theta": 10000000, "rope_type": "default"},
        "vocab_size": 248320,
    }
    tower = TOWER | {"model_type": kind, "out_hidden_size": hidden_size, "patch_size": 16}
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "text_config": text | others,
        "vision_config": tower,
    }


def nemotron(pattern, shape, mamba_heads, mamba_dim, max_positions, **others):
    mamba = {"mamba_num_heads": mamba_heads, "mamba_head_dim": mamba_dim, "ssm_state_size": 128, "n_groups": 8}
    fixed = {"mlp_hidden_act": "relu2", "residual_in_fp32": False, "sliding_window": None, "time_step_min": 0.001}
    shape = len(pattern), *shape
    return config("NemotronH", shape, 131072, max_positions, hybrid_override_pattern=pattern, **mamba | fixed | others)


def experts(count, chosen, width, scale):
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "moe_shared_expert_intermediate_size": 2 * width,
        "routed_scaling_factor": scale,
        "head_dim": 128,
        "rope_theta": 10000,
        "partial_rotary_factor": 1.0,
    }


DENSE = qwen3_5("Qwen3_5", "qwen3_5", 64, 5120, 24, 4, 48, intermediate_size=17408, output_gate_type="swish")
QWEN_EXPERTS = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
NANO = nemotron("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", (2688, 1856, 32, 2), 64, 64, 262144, **experts(128, 6, 1856, 2.5))
SUPER_PATTERN = "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"
SUPER = nemotron(SUPER_PATTERN, (4096, 2688, 32, 2), 128, 64, 262144, **experts(512, 22, 2688, 5.0)) | {
    "moe_latent_size": 1024,
    "mtp_hybrid_override_pattern": "*E",
    "num_nextn_predict_layers": 1,
    "time_step_limit": [0.0, math.inf],
}
# A config, and then its decoder's billions of parameters, its recurrent layers, its attention layers and RoPE's size.
PUBLISHED = {
    "Qwen3-Next-80B-A3B": (NEXT, (79.6, 36, 12, 64)),
    "Qwen3.8-27B": (DENSE, (26.9, 48, 16, 64)),
    "Qwen3.5-397B-A17B": (qwen3_5("Qwen3_5Moe", "qwen3_5_moe", 60, 4096, 32, 2, 64, **QWEN_EXPERTS), (396, 45, 15, 64)),
    "Nemotron-H-4B": (
        nemotron(
            "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5, (3072, 12288, 32, 8), 112, 64, 8192, attention_head_dim=128
        ),
        (4.49, 24, 4, 0),
    ),
    "Nemotron-3-Nano-30B-A3B": (NANO, (31.6, 23, 6, 0)),
    "Nemotron-3-Super-120B-A12B": (SUPER, (120.6, 40, 8, 0)),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 16}')
    return tmp_path


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_as_its_model(folder, name):
    raw, (billions, *expected) = PUBLISHED[name]
    model = spec_of(folder, raw).architecture
    num_recurrent = len(model.recurrent.layers)
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.005)
    assert [num_recurrent, model.num_layers - num_recurrent - len(model.mlp_only_layers), model.rope_dim] == expected


def test_nemotrons_layers_and_limits_read_alike_in_every_spelling(folder):
    words = [{"M": "mamba", "E": "moe", "*": "attention"}[letter] for letter in SUPER_PATTERN]
    listed = {key: value for key, value in SUPER.items() if key not in ("hybrid_override_pattern", "num_hidden_layers")}
    listed |= {"layers_block_type": words, "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    wrapped = {"architectures": ["NemotronH_Nano_VL_V2"], "llm_config": SUPER, "vision_config": {}}
    assert spec_of(folder, listed) == spec_of(folder, wrapped) == spec_of(folder, SUPER)


@pytest.mark.parametrize("no_limit", [1e308, None])
def test_infinity_may_be_written_as_strict_json_has_it(folder, no_limit):
    assert spec_of(folder, NANO | {"time_step_limit": [0.0, no_limit]}) == spec_of(folder, NANO)


def test_qwen3_5_is_text_only_under_its_text_architecture(folder):
    assert spec_of(folder, DENSE).image_format is not None
    spec = read_spec(folder, {"architectures": ["Qwen3_5ForCausalLM"]})
    assert (spec.image_format, spec.architecture.vision) == (None, None)
    assert spec == spec_of(folder, DENSE["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]})


def with_text(**settings):
    return DENSE | {"text_config": DENSE["text_config"] | settings}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (with_text(output_gate_type="sigmoid"), "output_gate_type 'sigmoid' is not supported"),
        (with_text(attn_output_gate=False), "attn_output_gate False is not supported"),
        (with_text(layer_types=["linear_attention", "sliding_attention"] * 32), "layers of type 'sliding_attention'"),
        (DENSE | {"vision_config": TOWER | {"deepstack_visual_indexes": [8]}}, "deepstack_visual_indexes"),
        (NEXT | {"linear_num_value_heads": 24}, "24 recurrent heads do not make 16 equal groups"),
        (NANO | {"time_step_limit": [0.001, 100.0]}, "time_step_limit"),
        (NANO | {"mamba_dt_limit": [0.001, 100.0]}, "time_step_limit"),
        (NANO | {"mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu' is not supported"),
        (NANO | {"sliding_window": 512}, "sliding_window 512 is not supported"),
    ],
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(folder, raw, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(folder, raw)
