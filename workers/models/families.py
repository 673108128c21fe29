"""The model families that we serve, and the refusal of any other. No torch.

A family is a module in this folder with two functions:

    describe(config) -> Architecture    from transformers' config
    block(shard, layer) -> Block        one layer of the model, from the shared parts
"""

from collections.abc import Mapping
from typing import Any

from spillover.errors import ConfigError

# By the architecture that a config names. Each is also transformers' name for the family's config.
FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Gemma2ForCausalLM": "gemma2",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
}


def family_of(config: Mapping[str, Any], model: str) -> str:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else f"of type {config.get('model_type')!r}"
    family = FAMILIES.get(name) if names else config.get("model_type")
    supported = f"supported, in 16 or 32 bits: {', '.join(FAMILIES)}"
    if family not in FAMILIES.values():
        raise ConfigError(f"{model} is {name}, which is not supported; {supported}")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise ConfigError(f"{model} is quantised ({method}), which is not supported; {supported}")
    return str(family)
