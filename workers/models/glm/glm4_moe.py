"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek V3's MoE.

Its multi-token prediction layer is not loaded.
"""

from typing import Any

from spillover.workers.models.deepseek import deepseek_v2
from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.moe import mlp_of_layer
from spillover.workers.models.rope import merge_rope_keys
from spillover.workers.models.spec import Architecture, describe_decoder, require


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """GLM-4.5V's decoder has M-RoPE, which for text is plain RoPE."""
    raw = merge_rope_keys(raw)
    raw["rope_parameters"].pop("mrope_section", None)
    return raw


def describe(config: Any) -> Architecture:
    require(config, "hidden_act", "silu")
    require(config, "topk_method", "noaux_tc")
    require(config, "scoring_func", "sigmoid")
    require(config, "moe_layer_freq", 1)
    moe = deepseek_v2.describe_experts(config, is_grouped=True, scoring="sigmoid", normalises=config.norm_topk_prob)
    qk_norm = "by_head" if config.use_qk_norm else None
    return describe_decoder(config, is_rope_partial=True, qkv_bias=config.attention_bias, qk_norm=qk_norm, mixture=moe)


def block(shard: Shard, layer: int) -> Block:
    return PreNormBlock(shard, layer, Attention(shard, layer), mlp_of_layer(shard, layer))
