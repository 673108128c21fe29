"""Gemma 2: a norm on both sides of each sublayer, soft caps, and a sliding window in every other layer."""

from typing import Any

from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import GatedMLP, Shard
from spillover.workers.models.layers.decoder import Block, SandwichBlock
from spillover.workers.models.rope import portable
from spillover.workers.models.spec import Architecture, describe_decoder, read_windows, require


def describe(config: Any) -> Architecture:
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    return describe_decoder(
        config,
        attention_bias=config.attention_bias,
        attention_scale=portable(config.query_pre_attn_scalar**-0.5),
        windows=read_windows(config),
        attention_soft_cap=float(config.attn_logit_softcapping or 0),
        logit_soft_cap=float(config.final_logit_softcapping or 0),
        embedding_scale=portable(config.hidden_size**0.5),
        norm_offset=1.0,
    )


def block(shard: Shard, layer: int, *, qk_norm: bool = False) -> Block:
    mlp = GatedMLP(shard, f"model.layers.{layer}.mlp", gelu=True)
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    return SandwichBlock(shard, layer, Attention(shard, layer, qk_norm=qk_norm), mlp, norms)
