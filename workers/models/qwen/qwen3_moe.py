"""Qwen3-MoE: Qwen3 with an MoE in some or all layers."""

from dataclasses import replace
from typing import Any

from spillover.workers.models.qwen import qwen3
from spillover.workers.models.spec import Architecture, MoEConfig


def describe(config: Any) -> Architecture:
    return replace(qwen3.describe(config), mixture=describe_experts(config))


def describe_experts(config: Any) -> MoEConfig | None:
    every_nth = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    moe = MoEConfig(
        layers=tuple(layer for layer in every_nth if layer not in config.mlp_only_layers),
        num_experts=config.num_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalises=config.norm_topk_prob,
    )
    return moe if config.num_experts else None


block = qwen3.block
