"""GLM-5: DeepSeek V3.2 with another RoPE in its indexer. From GLM-5.2 on, most layers use an earlier layer's choice."""

from typing import Any

from spillover.errors import ConfigError
from spillover.workers.models.deepseek import deepseek_v32
from spillover.workers.models.glm import glm4_moe_lite
from spillover.workers.models.spec import Architecture


def describe(config: Any) -> Architecture:
    layers = deepseek_v32.layers_of_kind(config, "indexer_types", "full", "shared")
    if 0 not in layers:
        raise ConfigError("the model's indexer_types must begin with 'full', since the first layer has none to share")
    return deepseek_v32.describe_with(config, layers, is_interleaved=True)


adapt = deepseek_v32.adapt
block = glm4_moe_lite.block
