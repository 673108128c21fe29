"""DeepSeek V2: MLA, and after the first dense layers an MoE with shared experts."""

from dataclasses import replace
from typing import Any

from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.mla import MLAAttention
from spillover.workers.models.layers.moe import mlp_of_layer
from spillover.workers.models.rope import portable, yarn_gain
from spillover.workers.models.spec import Architecture, MLAConfig, MoEConfig, describe_decoder, require


def describe(config: Any) -> Architecture:
    require(config, "topk_method", "greedy", "group_limited_greedy")
    require(config, "scoring_func", "softmax")
    require(config, "norm_topk_prob", False, None)
    return describe_with(config, is_grouped=config.topk_method != "greedy", normalises=False)


def describe_with(config: Any, *, is_grouped: bool, is_interleaved: bool = True, **routing: Any) -> Architecture:
    """What V2 and V3 have in common."""
    require(config, "hidden_act", "silu")
    require(config, "moe_layer_freq", 1)
    require(config, "mlp_bias", False)
    mla = MLAConfig(
        q_rank=config.q_lora_rank or 0,
        kv_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        is_interleaved=is_interleaved,
    )
    moe = describe_experts(config, is_grouped=is_grouped, **routing)
    architecture = describe_decoder(config, attention_bias=config.attention_bias, mixture=moe, latent=mla)
    gain = yarn_gain(architecture.rope.get("factor", 1.0), config.rope_parameters.get("mscale_all_dim") or 0.0)
    scale = portable(gain**2 * (mla.nope_dim + mla.rope_dim) ** -0.5)
    return replace(architecture, num_kv_heads=1, head_dim=mla.kv_rank + mla.rope_dim, attention_scale=scale)


def describe_experts(config: Any, *, is_grouped: bool, **routing: Any) -> MoEConfig:
    return MoEConfig(
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        num_experts=config.n_routed_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        num_groups=config.n_group if is_grouped else 1,
        num_chosen_groups=config.topk_group if is_grouped else 1,
        scale=float(config.routed_scaling_factor),
        **routing,
    )


def block(shard: Shard, layer: int) -> Block:
    return PreNormBlock(shard, layer, MLAAttention(shard, layer), mlp_of_layer(shard, layer))
