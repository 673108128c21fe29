"""ChatGLM2, ChatGLM3 and the first GLM-4: GLM with a fused QKV, under the names of the code that it came with."""

from dataclasses import replace
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.loading.weights import respell
from spillover.workers.models.glm import glm
from spillover.workers.models.rope import merge_rope_keys
from spillover.workers.models.spec import Architecture, require, translate_keys

_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "kv_channels": "head_dim",
    "padded_vocab_size": "vocab_size",
    "layernorm_epsilon": "rms_norm_eps",
    "seq_length": "max_position_embeddings",
}
_NAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.encoder": "model",
    "transformer.output_layer": "lm_head",
    "self_attention.query_key_value": "self_attn.qkv_proj",
    "self_attention.dense": "self_attn.o_proj",
    "self_attention": "self_attn",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
_THETA = 10000.0
_GLM4_VOCAB_SIZE = 151552


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    config = merge_rope_keys(raw | translate_keys(raw, _KEYS), _read_rope_ratio(raw))
    if (rope := config["rope_parameters"]).get("rope_type") == "linear":  # `seq_length` is the scaled length.
        config["max_position_embeddings"] = int(raw["seq_length"] / rope["factor"])
    is_grouped = raw.get("multi_query_attention")
    return config | {
        "model_type": "glm",
        "num_key_value_heads": raw.get("multi_query_group_num", 1) if is_grouped else raw["num_attention_heads"],
        "attention_bias": bool(raw.get("add_qkv_bias")),
        "tie_word_embeddings": False,
        "rope_ratio": None,
        # transformers' defaults for these are GLM-4's.
        "eos_token_id": [] if raw.get("eos_token_id") is None else raw["eos_token_id"],
        "pad_token_id": None,
    }


def _read_rope_ratio(raw: dict[str, Any]) -> dict[str, Any]:
    """ChatGLM2's code divides positions by `rope_ratio`, and later code multiplies theta by it.

    ChatGLM2 and 3 have the same config keys and shapes, so only the ratios that they were published with are known.
    """
    if (ratio := raw.get("rope_ratio")) in (None, 1):
        return {}
    if ratio in (50, 500) or raw["padded_vocab_size"] == _GLM4_VOCAB_SIZE:
        return {"rope_theta": _THETA * ratio}
    if ratio == 16:
        return {"rope_scaling": {"type": "linear", "factor": ratio}}
    raise ConfigError(
        f"the model's rope_ratio {ratio} means one thing in ChatGLM2 and another since; in config.json, replace it "
        f'with "rope_scaling": {{"type": "linear", "factor": {ratio}}} for ChatGLM2, '
        f'or else with "rope_theta": {_THETA * ratio}'
    )


def describe(config: Any) -> Architecture:
    require(config, "rmsnorm", True)
    require(config, "post_layer_norm", True)
    require(config, "apply_residual_connection_post_layernorm", False)
    require(config, "original_rope", True)
    require(config, "pre_seq_len", None)  # P-tuning puts learnt keys and values before every prompt.
    has_bias = bool(getattr(config, "add_bias_linear", False))
    layout: Any = "fused" if getattr(config, "multi_query_attention", False) else "fused_by_head"
    return replace(glm.describe(config), qkv_layout=layout, attention_bias=has_bias, mlp_bias=has_bias)


def rename(name: str) -> str:
    return respell(name, _NAMES)


block = glm.block
