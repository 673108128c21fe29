"""Mixtral: Mistral with an MoE in every layer."""

from dataclasses import replace
from typing import Any

from spillover.workers.models import mistral
from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.moe import MoE
from spillover.workers.models.spec import Architecture, MoEConfig


def describe(config: Any) -> Architecture:
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
    )
    return replace(mistral.describe(config), mixture=moe)


def block(shard: Shard, layer: int) -> Block:
    published, resaved = (f"model.layers.{layer}.{name}" for name in ("block_sparse_moe", "mlp"))
    name = resaved if shard.weights.has(f"{resaved}.gate.weight") else published
    mlp = MoE(shard, name, ("w1", "w3", "w2"))
    return PreNormBlock(shard, layer, Attention(shard, layer), mlp)
