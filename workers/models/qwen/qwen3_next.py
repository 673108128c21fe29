"""Qwen3-Next: Gated DeltaNet in most layers, and attention with an output gate in the rest."""

from dataclasses import replace
from typing import Any

from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import GatedMLP, Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.moe import GatedSharedMoE
from spillover.workers.models.layers.recurrent import GatedDeltaNet
from spillover.workers.models.qwen import qwen3_moe
from spillover.workers.models.spec import Architecture, RecurrentConfig, describe_decoder, layers_of_kind, require


def describe(config: Any) -> Architecture:
    moe = qwen3_moe.describe_experts(config)
    return describe_hybrid(config, mixture=moe and replace(moe, shared_width=config.shared_expert_intermediate_size))


def describe_hybrid(config: Any, **particulars: Any) -> Architecture:
    """What Qwen3.5 has too."""
    require(config, "hidden_act", "silu")
    require(config, "attn_output_gate", True)
    require(config, "output_gate_type", None, "silu", "swish")  # of Gated DeltaNet's norm
    _, layers = layers_of_kind(config.layer_types, "full_attention", "linear_attention")
    recurrent = RecurrentConfig(
        layers=layers,
        num_groups=config.linear_num_key_heads,
        num_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_taps=config.linear_conv_kernel_dim,
    )
    return describe_decoder(
        config,
        is_rope_partial=True,
        attention_bias=config.attention_bias,
        has_attention_gate=True,
        has_shared_expert_gate=True,
        norm_offset=1.0,
        recurrent=recurrent if layers else None,
        **particulars,
    )


def block(shard: Shard, layer: int, is_fused: bool = True) -> Block:
    moe, recurrent, name = shard.architecture.mixture, shard.architecture.recurrent, f"model.layers.{layer}.mlp"
    mlp = GatedSharedMoE(shard, name) if moe and layer in moe.layers else GatedMLP(shard, name)
    if recurrent and layer in recurrent.layers:
        return PreNormBlock(shard, layer, GatedDeltaNet(shard, layer, is_fused=is_fused), mlp)
    return PreNormBlock(shard, layer, Attention(shard, layer, qk_norm=True), mlp)
