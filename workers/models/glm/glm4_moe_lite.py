"""GLM-4.7-Flash: DeepSeek V3 under another name."""

from typing import Any

from spillover.errors import ConfigError
from spillover.workers.models.deepseek import deepseek_v3
from spillover.workers.models.spec import Architecture


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    return {"first_k_dense_replace": 1} | raw


def describe(config: Any) -> Architecture:
    """Published configs count the dense layers, but transformers follows only its own list of them."""
    num_dense = config.first_k_dense_replace
    if config.mlp_layer_types != ["dense" if i < num_dense else "sparse" for i in range(config.num_hidden_layers)]:
        raise ConfigError(f"the model's mlp_layer_types must agree with its first_k_dense_replace of {num_dense}")
    return deepseek_v3.describe(config)


block = deepseek_v3.block
