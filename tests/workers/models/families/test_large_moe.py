"""GLM-4.5, MiniMax M2, Kimi K2 and gpt-oss as they are published: their configs, their tensors and their adapters."""

import json

import pytest
import torch
from transformers import Glm4vMoeConfig, Glm4vMoeForConditionalGeneration
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from spillover.errors import ConfigError
from spillover.workers.models.load import read_spec
from spillover.workers.models.sizes import WeightSizer
from spillover.workers.quantization.published.scheme import read_scheme
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import ask, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.models.families.test_gemma import wrap
from tests.workers.quantization.published.checkpoints import SIZES, Pair, config_of, save, tensors_of
from tests.workers.quantization.published.compress import compress, group

pytestmark = pytest.mark.usefixtures("forked_ranks")

TOKENS = prompt("experts", 50)
GLM_AIR = json.loads("""{
    "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "torch_dtype": "bfloat16",
    "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "vocab_size": 151552,
    "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": true, "use_qk_norm": false,
    "partial_rotary_factor": 0.5, "rope_scaling": null, "rope_theta": 1000000, "max_position_embeddings": 131072,
    "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
    "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1, "tie_word_embeddings": false, "eos_token_id": [151329, 151336, 151338]
}""")
GLM = GLM_AIR | json.loads("""{
    "num_hidden_layers": 92, "hidden_size": 5120, "intermediate_size": 12288, "use_qk_norm": true,
    "n_routed_experts": 160, "moe_intermediate_size": 1536, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
    "eos_token_id": [151329, 151336]
}""")
GLM_47 = GLM | {"max_position_embeddings": 202752, "eos_token_id": GLM_AIR["eos_token_id"]}
GLM_FLASH = json.loads("""{
    "architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "dtype": "bfloat16",
    "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10240, "vocab_size": 154880,
    "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "partial_rotary_factor": 1.0, "rope_scaling": null, "rope_theta": 1000000, "max_position_embeddings": 202752,
    "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
    "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1,
    "topk_method": "noaux_tc", "num_nextn_predict_layers": 1
}""")
MROPE = {"rope_theta": 10000.0, "rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
GLM_VISION = {
    "architectures": ["Glm4vMoeForConditionalGeneration"],
    "text_config": GLM_AIR | MROPE | {"model_type": "glm4v_moe_text", "max_position_embeddings": 65536},
}
MINIMAX = {"attn_type_list": [1] * 62} | json.loads("""{
    "architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2",
    "num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536, "vocab_size": 200064,
    "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
    "use_qk_norm": true, "qk_norm_type": "per_layer",
    "rotary_dim": 64, "rope_theta": 5000000, "max_position_embeddings": 196608,
    "num_local_experts": 256, "num_experts_per_tok": 8, "scoring_func": "sigmoid", "use_routing_bias": true,
    "shared_intermediate_size": 0, "use_mtp": true, "num_mtp_modules": 3, "mtp_transformer_layers": 1,
    "quantization_config": {
        "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128],
        "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]
    }
}""")
KIMI = json.loads("""{
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2", "torch_dtype": "bfloat16",
    "eos_token_id": 163585,
    "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 163840,
    "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "rope_theta": 50000.0, "max_position_embeddings": 131072, "rope_scaling": {
        "type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
        "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0
    },
    "n_routed_experts": 384, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.827, "first_k_dense_replace": 1,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 0,
    "quantization_config": {
        "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]
    }
}""")
INT4_EXPERTS = json.loads(r"""{
    "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": null, "weights": {
        "type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": true, "dynamic": false,
        "actorder": null, "block_structure": null, "observer": "minmax", "observer_kwargs": {}
    }}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp\\.(gate|up|gate_up|down)_proj.*"],
    "kv_cache_scheme": null
}""")
LONGER = {"max_position_embeddings": 262144, "rope_scaling": KIMI["rope_scaling"] | {"factor": 64.0, "beta_fast": 32.0}}
KIMI_25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "text_config": KIMI | LONGER | {"rms_norm_eps": 1e-5, "quantization_config": INT4_EXPERTS},
    "vision_config": {"vt_num_hidden_layers": 27},
}
GPT_OSS = {"layer_types": ["sliding_attention", "full_attention"] * 12} | json.loads("""{
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "eos_token_id": 200002,
    "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true, "sliding_window": 128,
    "rope_theta": 150000, "initial_context_length": 4096, "max_position_embeddings": 131072, "rope_scaling": {
        "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
        "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false
    },
    "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": [
        "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"
    ]}
}""")
GPT_OSS_120B = GPT_OSS | {
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "layer_types": GPT_OSS["layer_types"][:2] * 18,
}
# The config; then billions of parameters, GB of packed weights, context length, RoPE dim and sliding layers.
PUBLISHED = {
    "GLM-4.5-Air": (GLM_AIR, (106.8, 213.7, 131072, 64, 0)),
    "GLM-4.5": (GLM, (352.7, 705.4, 131072, 64, 0)),
    "GLM-4.7": (GLM_47, (352.7, 705.4, 202752, 64, 0)),
    "GLM-4.5V": (GLM_VISION, (106.8, 213.7, 65536, 64, 0)),
    "GLM-4.7-Flash": (GLM_FLASH, (29.9, 59.9, 202752, 64, 0)),
    "MiniMax-M2.5": (MINIMAX, (228.7, 236.9, 196608, 64, 0)),
    "Kimi-K2-Instruct": (KIMI, (1026, 1061, 131072, 64, 0)),
    "Kimi-K2.5": (KIMI_25, (1026, 594, 262144, 64, 0)),
    "gpt-oss-20b": (GPT_OSS, (20.9, 14.3, 131072, 64, 12)),
    "gpt-oss-120b": (GPT_OSS_120B, (116.8, 68.7, 131072, 64, 18)),
}


def spec_of(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_spec(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_as_its_model(tmp_path, name):
    raw, (billions, gigabytes, *others) = PUBLISHED[name]
    spec = spec_of(tmp_path, raw)
    model = spec.architecture
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.005)
    assert sum(WeightSizer(read_scheme(raw, tmp_path), 2).sizes(model)) / 1e9 == pytest.approx(gigabytes, rel=0.005)
    assert [spec.context_length, model.rope_dim, model.windows.count(128)] == others
    assert spec.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (GLM | {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        (GLM | {"swiglu_limit": 7.0}, "swiglu_limit 7.0 is not supported"),
        (GLM_FLASH | {"first_k_dense_replace": 2}, "mlp_layer_types must agree"),
        (MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
        (MINIMAX | {"use_qk_norm": False}, "use_qk_norm False"),
        (MINIMAX | {"shared_intermediate_size": 1536}, "shared_intermediate_size 1536"),
        (MINIMAX | {"attn_type_list": [0, 1] * 31}, "lightning attention"),
        (MINIMAX | {"partial_rotary_factor": 1.0}, "rotary_dim 64"),
        (GPT_OSS | {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
        (GPT_OSS | {"swiglu_limit": 0.0}, "swiglu_limit must be above 0"),
        (GPT_OSS | {"experts_per_token": 2}, "experts_per_token 2"),
    ],
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(tmp_path, raw, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, raw)


@pytest.mark.parametrize(("family", "tp_size"), [("glm4_moe", 1), ("minimax_m2", 4), ("gpt_oss", 2)])
def test_a_family_matches_on_the_reference_kernels_with_and_without_an_adapter(tmp_path, family, tp_size):
    """Four ranks share three KV heads unevenly. gpt-oss's down is square, so its shape hides a transposition."""
    folder = tiny_model(tmp_path / "model", family, intermediate_size=96, num_hidden_layers=2)
    everything = {"target_modules": r".*\.[qkvo]_proj", "target_parameters": ["gate_up_proj", "experts.down_proj"]}
    paths = {"tuned": tiny_adapter(tmp_path / "adapter", folder, **everything)}
    with start(folder, lora_paths=paths, tp_size=tp_size, attention_backend="torch", chunked_prefill_size=29) as engine:
        plain, tuned = engine.generate_batch([TOKENS] * 2, greedy(), lora_path=[None, "tuned"])
    Reference(folder).assert_same(TOKENS, plain)
    AdapterReference(folder, paths["tuned"]).assert_same(TOKENS, tuned)


def test_glm_air_has_no_qk_norm_and_its_prediction_layer_is_left_out(tmp_path):
    source = tiny_model(tmp_path / "source", "glm4_moe", use_qk_norm=False, num_hidden_layers=2)
    names = "eh_proj.weight", "embed_tokens.weight", "shared_head.head.weight", "self_attn.q_proj.weight"
    extra = {f"model.layers.2.{name}": torch.ones(2, 2) for name in names}
    with start(save(tmp_path / "model", tensors_of(source) | extra, {}, source)) as engine:
        assert ask(engine, Reference(source), TOKENS) == {}


def test_glm_4_5v_is_served_as_text(tmp_path):
    source = tiny_model(tmp_path / "source", "glm4_moe", use_qk_norm=False, num_hidden_layers=2)
    text, reference = config_of(source) | {"model_type": "glm4v_moe_text"}, Reference(source)
    text["rope_parameters"]["mrope_section"] = [2, 2, 2]
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 96}
    model = Glm4vMoeForConditionalGeneration(Glm4vMoeConfig(text_config=text, vision_config=tower)).eval()
    model.model.language_model.load_state_dict(reference.model.model.state_dict())
    model.lm_head, reference.model = reference.model.lm_head, model
    model.set_experts_implementation("eager")
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path / "model")
    with start(tmp_path / "model", skip_tokenizer_init=True) as engine:
        assert ask(engine, reference, TOKENS) == {}


def test_kimi_k25_is_served_as_text_from_its_int4_experts(tmp_path):
    sizes = SIZES | {
        "num_key_value_heads": 8,
        "head_dim": 16,
        "moe_intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
    }
    source = tiny_model(tmp_path / "source", "deepseek_v3", **sizes)
    pair = compress(tmp_path / "pair", tensors_of(source), [group("W4A16", [r"re:.*\.experts\."], group_size=32)])
    pair = Pair(tmp_path).save(source, INT4_EXPERTS, tensors_of(pair.quantized), tensors_of(pair.plain))
    assert "model.layers.1.mlp.experts.0.up_proj.weight_packed" in tensors_of(pair.quantized)
    towers = ["mm_projector.pre_norm.bias", "vision_tower.encoder.blocks.0.wqkv.weight"]
    names = "KimiK25ForConditionalGeneration", "language_model.model.", "language_model."
    with start(wrap(pair.quantized, tmp_path / "model", *names, towers)) as engine:
        assert ask(engine, Reference(pair.plain), TOKENS) == {}


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """Random codes, which transformers dequantises. Its three groups of 32 split unevenly, as gpt-oss's 90 do."""
    folder, generator = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0)
    source = tiny_model(folder / "source", "gpt_oss", intermediate_size=96, hidden_size=64, num_hidden_layers=2)
    tensors, plain = tensors_of(source), tensors_of(source)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        count, num_inputs, num_outputs = tensors.pop(name).shape
        shape = count, num_outputs, num_inputs // 32
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        scales = tensors[f"{name}_scales"] = torch.randint(121, 124, shape, generator=generator).byte()
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return Pair(folder).save(source, GPT_OSS["quantization_config"], tensors, plain)


@pytest.mark.parametrize("tp_size", [1, 2, 4])
def test_gpt_oss_in_mxfp4_matches_even_on_a_rank_with_none_of_its_experts(mxfp4, tp_size):
    with start(mxfp4.quantized, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert ask(engine, Reference(mxfp4.plain), TOKENS) == {}


def test_gpt_oss_starts_from_its_config_alone_with_dummy_weights(mxfp4):
    answers = []
    for tp_size in (1, 2):
        with start(mxfp4.quantized, load_format="dummy", tp_size=tp_size) as engine:
            answers.append([each.chosen for each in engine.generate(TOKENS, greedy()).logprobs])
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)
