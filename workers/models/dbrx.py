"""DBRX: Mixtral with LayerNorm and a fused, clipped QKV, under names of its own."""

from typing import Any

from spillover.workers.loading.weights import respell
from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.moe import MoE
from spillover.workers.models.rope import merge_rope_keys
from spillover.workers.models.spec import Architecture, MoEConfig, describe_decoder, require, translate_keys

_KEYS = {
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "vocab_size": "vocab_size",
    "max_seq_len": "max_position_embeddings",
}
_NAMES = {
    "transformer.wte": "model.embed_tokens",
    "transformer.blocks": "model.layers",
    "transformer.norm_f": "model.norm",
    "norm_attn_norm.norm_1": "input_layernorm",
    "norm_attn_norm.attn.Wqkv": "self_attn.qkv_proj",
    "norm_attn_norm.attn.out_proj": "self_attn.o_proj",
    "norm_attn_norm.attn": "self_attn",
    "norm_attn_norm.norm_2": "post_attention_layernorm",
    "ffn.router.layer": "mlp.gate",
    "ffn.experts.mlp": "mlp.experts",
}


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """Respells the config as Mixtral's. transformers' own class would drop the published `attn_config.rope_theta`."""
    attention, ffn = raw.get("attn_config") or {}, raw.get("ffn_config") or {}
    config = merge_rope_keys(raw | translate_keys(raw, _KEYS), attention)
    config["rope_parameters"].setdefault("rope_theta", 10000.0)
    return config | {
        "model_type": "mixtral",
        "num_key_value_heads": attention.get("kv_n_heads", 1),
        "qkv_clip": attention.get("clip_qkv"),
        "intermediate_size": ffn.get("ffn_hidden_size", 3584),
        "num_local_experts": ffn.get("moe_num_experts", 4),
        "num_experts_per_tok": ffn.get("moe_top_k", 1),
        "ffn_act_fn": (ffn.get("ffn_act_fn") or {}).get("name", "silu"),
        "moe_normalize_expert_weights": ffn.get("moe_normalize_expert_weights", 1),
        "uniform_expert_assignment": ffn.get("uniform_expert_assignment", False),
        "rms_norm_eps": 1e-5,  # It is fixed in DBRX's model.
        "eos_token_id": raw.get("eos_token_id"),  # or it would be Mixtral's
    }


def describe(config: Any) -> Architecture:
    require(config, "ffn_act_fn", "silu")
    require(config, "moe_normalize_expert_weights", 1, None)  # the p of the norm that divides the top-k weights
    require(config, "uniform_expert_assignment", False)
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        normalises=config.moe_normalize_expert_weights is not None,
    )
    return describe_decoder(config, mixture=moe, norm="layer", qkv_layout="fused", qkv_clip=float(config.qkv_clip or 0))


def rename(name: str) -> str:
    return respell(name, _NAMES)


def block(shard: Shard, layer: int) -> Block:
    mlp = MoE(shard, f"model.layers.{layer}.mlp", ("w1", "v1", "w2"))
    return PreNormBlock(shard, layer, Attention(shard, layer), mlp)
