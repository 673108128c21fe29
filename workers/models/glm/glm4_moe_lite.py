"""GLM-4.7-Flash: DeepSeek V3, but for the epsilon of its latents' norms."""

from typing import Any

from spillover.errors import ConfigError
from spillover.workers.models.deepseek import deepseek_v3
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.mla import MLAAttention
from spillover.workers.models.layers.moe import mlp_of_layer
from spillover.workers.models.spec import Architecture


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    return {"first_k_dense_replace": 1} | raw


def describe(config: Any) -> Architecture:
    """Published configs count the dense layers, but transformers follows only its own list of them."""
    num_dense = config.first_k_dense_replace
    if config.mlp_layer_types != ["dense" if i < num_dense else "sparse" for i in range(config.num_hidden_layers)]:
        raise ConfigError(f"the model's mlp_layer_types must agree with its first_k_dense_replace of {num_dense}")
    return deepseek_v3.describe(config)


def block(shard: Shard, layer: int) -> Block:
    """The latents' norms take the config's epsilon, as in SGLang and vLLM. transformers has kept DeepSeek's there."""
    attention = MLAAttention(shard, layer, latent_eps=shard.architecture.norm_eps)
    return PreNormBlock(shard, layer, attention, mlp_of_layer(shard, layer))
