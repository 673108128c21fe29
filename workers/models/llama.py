"""Llama 2 and 3, and the models published in their format."""

from typing import Any

from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.moe import mlp_of_layer
from spillover.workers.models.spec import Architecture, describe_decoder, require


def describe(config: Any) -> Architecture:
    require(config, "hidden_act", "silu")
    return describe_decoder(config, attention_bias=config.attention_bias, mlp_bias=config.mlp_bias)


def block(shard: Shard, layer: int) -> Block:
    return PreNormBlock(shard, layer, Attention(shard, layer), mlp_of_layer(shard, layer))
