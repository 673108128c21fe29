"""Configs and checkpoints as their publishers wrote them, rather than as today's transformers saves them."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError
from spillover.workers.config import ReplicaConfig
from spillover.workers.loading.checkpoint import locate
from spillover.workers.models.load import read_spec
from spillover.workers.setup import Setup
from tests.engines import ask, prompt, start
from tests.models import Reference, tiny_model

TOKENS = prompt("published", 40)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHAPE = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def config(family, shape, vocab_size, max_positions, **others):
    return {
        "architectures": [f"{family}ForCausalLM"],
        **dict(zip(SHAPE, shape, strict=True)),
        "vocab_size": vocab_size,
        "max_position_embeddings": max_positions,
        "torch_dtype": "bfloat16",
    } | others


def llama3(factor):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": factor, **bands}}


def deepseek(version, shape, vocab_size, mscale, routed, chosen, shared, width, groups, **others):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
    return config(
        f"DeepseekV{version}",
        shape,
        vocab_size,
        163840,
        rope_theta=10000,
        rope_scaling=yarn | {"mscale": mscale, "mscale_all_dim": mscale},
        n_routed_experts=routed,
        num_experts_per_tok=chosen,
        n_shared_experts=shared,
        moe_intermediate_size=width,
        n_group=groups[0],
        topk_group=groups[1],
        moe_layer_freq=1,
        first_k_dense_replace=3 if version == 3 else 1,
        scoring_func="sigmoid" if version == 3 else "softmax",
        norm_topk_prob=version == 3,
        **others,
    )


QWEN = {"use_sliding_window": False, "rope_theta": 1000000.0, "rope_scaling": None}
QWEN_7B = config("Qwen2", (28, 3584, 18944, 28, 4), 152064, 32768, sliding_window=131072, max_window_layers=21, **QWEN)
QWEN3 = QWEN | {"head_dim": 128, "sliding_window": None}
GEMMA = {"sliding_window": 4096, "sliding_window_size": 4096, "hidden_act": "gelu_pytorch_tanh"}
DUAL_CHUNK = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
V3 = deepseek(3, (61, 7168, 18432, 128, 128), 129280, 1.0, 256, 8, 1, 2048, (8, 4), topk_method="noaux_tc")
CHATGLM3 = json.loads("""{
    "architectures": ["ChatGLMModel"], "model_type": "chatglm", "torch_dtype": "float16",
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "num_layers": 28, "hidden_size": 4096, "ffn_hidden_size": 13696, "padded_vocab_size": 65024,
    "num_attention_heads": 32, "kv_channels": 128, "multi_query_attention": true, "multi_query_group_num": 2,
    "add_bias_linear": false, "add_qkv_bias": true, "bias_dropout_fusion": true, "tie_word_embeddings": false,
    "rmsnorm": true, "post_layer_norm": true, "layernorm_epsilon": 1e-05, "fp32_residual_connection": false,
    "apply_query_key_layer_scaling": true, "apply_residual_connection_post_layernorm": false,
    "attention_softmax_in_fp32": true, "attention_dropout": 0.0, "hidden_dropout": 0.0,
    "original_rope": true, "seq_length": 8192, "eos_token_id": 2, "pad_token_id": 0
}""")
GLM4 = CHATGLM3 | json.loads("""{
    "num_layers": 40, "num_hidden_layers": 40, "padded_vocab_size": 151552, "layernorm_epsilon": 1.5625e-07,
    "rope_ratio": 500, "seq_length": 131072, "torch_dtype": "bfloat16",
    "eos_token_id": [151329, 151336, 151338], "pad_token_id": 151329
}""")
GLM = {"head_dim": 128, "partial_rotary_factor": 0.5, "rope_theta": 10000.0, "tie_word_embeddings": False}
DBRX = json.loads("""{
    "architectures": ["DbrxForCausalLM"], "model_type": "dbrx", "torch_dtype": "bfloat16",
    "auto_map": {"AutoConfig": "configuration_dbrx.DbrxConfig"},
    "d_model": 6144, "n_heads": 48, "n_layers": 40, "max_seq_len": 32768, "vocab_size": 100352,
    "attn_config": {"clip_qkv": 8, "kv_n_heads": 8, "model_type": "", "rope_theta": 500000},
    "ffn_config": {
        "ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4,
        "model_type": "", "moe_jitter_eps": 0, "moe_loss_weight": 0.05
    },
    "emb_pdrop": 0.0, "resid_pdrop": 0.0, "output_router_logits": false, "router_aux_loss_coef": 0.05,
    "tie_word_embeddings": false
}""")
# The config; then billions of parameters, context length, head dim, sliding layers, and 1 / attention scale.
PUBLISHED = {
    "Llama-2-7B": (
        config("Llama", (32, 4096, 11008, 32, 32), 32000, 4096, rope_scaling=None, torch_dtype="float16"),
        (6.74, 4096, 128, 0, 11.31),
    ),
    "Llama-3.1-70B": (
        config("Llama", (80, 8192, 28672, 64, 8), 128256, 131072, **llama3(8.0)),
        (70.6, 131072, 128, 0, 11.31),
    ),
    "Llama-3.2-1B": (
        config("Llama", (16, 2048, 8192, 32, 8), 128256, 131072, tie_word_embeddings=True, **llama3(32.0)),
        (1.24, 131072, 64, 0, 8),
    ),
    "Mistral-7B-v0.1": (
        config("Mistral", (32, 4096, 14336, 32, 8), 32000, 32768, sliding_window=4096),
        (7.24, 32768, 128, 32, 11.31),
    ),
    "Mistral-Nemo": (
        config("Mistral", (40, 5120, 14336, 32, 8), 131072, 131072, head_dim=128, sliding_window=None),
        (12.2, 131072, 128, 0, 11.31),
    ),
    "Mixtral-8x7B": (
        config("Mixtral", (32, 4096, 14336, 32, 8), 32000, 32768, num_local_experts=8, sliding_window=None),
        (46.7, 32768, 128, 0, 11.31),
    ),
    "Qwen2.5-7B, whose window is switched off": (QWEN_7B, (7.62, 32768, 128, 0, 11.31)),
    "Qwen2.5-7B-1M, which needs dual chunk attention past 256K": (
        QWEN_7B | {"max_position_embeddings": 1010000, "dual_chunk_attention_config": DUAL_CHUNK},
        (7.62, 262144, 128, 0, 11.31),
    ),
    "Qwen3-0.6B": (
        config("Qwen3", (28, 1024, 3072, 16, 8), 151936, 40960, tie_word_embeddings=True, **QWEN3),
        (0.596, 40960, 128, 0, 11.31),
    ),
    "Qwen3-30B-A3B": (
        config("Qwen3Moe", (48, 2048, 6144, 32, 4), 151936, 40960, num_experts=128, moe_intermediate_size=768, **QWEN3),
        (30.5, 40960, 128, 0, 11.31),
    ),
    "Gemma-2-27B, which is tied without saying so": (
        config("Gemma2", (46, 4608, 36864, 32, 16), 256000, 8192, head_dim=128, query_pre_attn_scalar=144, **GEMMA),
        (27.2, 8192, 128, 23, 12),
    ),
    "DeepSeek-V2-Lite": (
        deepseek(2, (27, 2048, 10944, 16, 16), 102400, 0.707, 64, 6, 2, 1408, (1, 1), q_lora_rank=None),
        (15.7, 163840, 576, 0, 8.717),
    ),
    "DeepSeek-V2": (
        deepseek(
            2, (60, 5120, 12288, 128, 128), 102400, 0.707, 160, 6, 2, 1536, (8, 3), topk_method="group_limited_greedy"
        ),
        (236, 163840, 576, 0, 8.717),
    ),
    "DeepSeek-V3 in 16 bits": (V3, (671, 163840, 576, 0, 7.395)),
    "ChatGLM3-6B": (CHATGLM3, (6.24, 8192, 128, 0, 11.31)),
    "GLM-4-9B-Chat": (GLM4, (9.4, 131072, 128, 0, 11.31)),
    "GLM-4-9B-Chat-1M": (
        GLM4 | {"multi_query_group_num": 4, "rope_ratio": 10000, "seq_length": 1048576},
        (9.48, 1048576, 128, 0, 11.31),
    ),
    "GLM-4-9B-Chat-HF": (config("Glm", (40, 4096, 13696, 32, 2), 151552, 131072, **GLM), (9.4, 131072, 128, 0, 11.31)),
    "GLM-4-32B-0414": (
        config("Glm4", (61, 6144, 23040, 48, 2), 151552, 32768, attention_bias=False, **GLM),
        (32.6, 32768, 128, 0, 11.31),
    ),
    "DBRX": (DBRX, (131.6, 32768, 128, 0, 11.31)),
}


def spec_of(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_spec(locate(str(folder), weights=False))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_as_its_model(tmp_path, name):
    raw, (billions, context_length, head_dim, num_sliding, inverse_scale) = PUBLISHED[name]
    spec = spec_of(tmp_path, raw)
    model = spec.architecture
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.005)
    assert (spec.context_length, model.head_dim) == (context_length, head_dim)
    assert sum(map(bool, model.windows)) == num_sliding
    assert 1 / (model.attention_scale or head_dim**-0.5) == pytest.approx(inverse_scale, rel=1e-3)
    assert spec.dtype == getattr(torch, raw["torch_dtype"])


# As each family's first release computes them, for an empty weight file. A change here strands users' stored pages.
ROOTS = {
    "Llama-3.2-1B": "a5fcbb0ff94e318a1fb4483715eceda68c3e04b8de58ff780d9b119bfb82f1fe",
    "Gemma-2-27B, which is tied without saying so": "e66fc47c4ee3fa673a8f52b6f09111cf4728c6eababc9741763898e8cff65a41",
    "Mixtral-8x7B": "c8d910c6dafdfdb0492ae0c7eef6391b9d0491c9b6632b950dabfcc01479dec7",
    "Qwen3-30B-A3B": "4190ee43bc84cb950a1901d65a3e40aff5ad081472a66af397aee0d86e85133f",
    "DeepSeek-V2-Lite": "880b3f984e9c4d63b913d87efc3a7eae110252095a72447e955afe22f848800c",
    "DeepSeek-V3 in 16 bits": "4613d47a975ae82a302db4e8a869db825efe044dd6d45ed0dc61bffb2e2fb627",
    "GLM-4-9B-Chat": "c32162004db3f49dd531f349a6a514c47afc6f1aee9c5438c11620270154517e",
    "DBRX": "dd497cdcd464172f5792c32f27885aa808fee720def56a2185079165d96a86b2",
}


@pytest.mark.parametrize("name", ROOTS)
def test_the_root_of_page_names_is_the_first_releases(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name][0]))
    (tmp_path / "model.safetensors").touch()
    setup = Setup.resolve(ReplicaConfig(model=str(tmp_path), device="cpu"), gpu=0)
    assert setup.root([hashlib.sha256(b"").hexdigest()]).hex() == ROOTS[name]


def test_qwen3_coder_may_state_the_norms_that_its_family_always_has(tmp_path):
    raw = PUBLISHED["Qwen3-30B-A3B"][0]
    assert spec_of(tmp_path, raw | {"use_qk_norm": True}) == spec_of(tmp_path, raw)


def test_the_architecture_names_the_family_whatever_the_model_type(tmp_path):
    assert spec_of(tmp_path, V3 | {"model_type": "kimi_k2"}) == spec_of(tmp_path, V3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, r"quantised \(by MLX"),
        ({"torch_dtype": "float8_e4m3fn"}, "dtype float8_e4m3fn is not supported"),
        ({"is_causal": False}, "is_causal False is not supported"),
    ],
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, QWEN_7B | settings)


def test_quantisation_that_only_a_file_beside_the_config_names_is_refused(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(ConfigError, match=r"quantised \(by ModelOpt, see its hf_quant_config.json\)"):
        spec_of(tmp_path, QWEN_7B)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tied"), "qwen3")


def edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(edit(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_a_quantised_tensor_is_refused_if_the_config_has_no_scheme(tied, tmp_path, dtype):
    name = "model.layers.1.mlp.up_proj.weight"
    folder = edited(tied, tmp_path, lambda tensors: tensors | {name: tensors[name].to(dtype)})
    with pytest.raises(ConfigError, match=f"{name} is .*quantised"):
        start(folder).close()


LAYOUTS = {
    "a tied head stored as well": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()},
    "a head trained apart though the config ties it": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].flip(0)},
    "only the head of a tied pair": lambda tensors: {HEAD if k == EMBEDDING else k: v for k, v in tensors.items()},
    "an embedding model's bare names": lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items()},
    "tensors that we do not use": lambda tensors: (
        tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16), "step": torch.ones(1, dtype=int)}
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_checkpoint_is_read_as_transformers_reads_it(tied, tmp_path, name):
    folder = edited(tied, tmp_path, LAYOUTS[name])
    with start(folder) as engine:
        assert ask(engine, Reference(folder), TOKENS) == {}
