"""Lists the supported model families, and refuses any other model. It imports no torch.

A family is a module in workers/models with two functions:

    describe(config) -> Architecture    from transformers' config
    block(shard, layer) -> Block        one layer of the model, from the shared parts

If its checkpoints are spelled in more than one way, it also has:

    adapt(raw) -> dict                  config.json as transformers would write it, with the `model_type` to parse it as
    rename(name) -> str                 a stored tensor's name as the model reads it, such as `model.layers.0...`

If it takes images, the decoder's settings are in `config.text_config`, and it also has:

    image_format(config, folder) -> ImageFormat
    image_encoder(shard, image_format) -> ImageEncoder

A multimodal model whose towers we lack needs only a line in `TEXT_ONLY`. Its decoder's family never sees the wrapper.
"""

from collections.abc import Mapping
from typing import Any

from spillover.errors import ConfigError

# The multimodal wrappers that are served as text, each with the family of its decoder.
TEXT_ONLY = {
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Gemma4ForConditionalGeneration": "gemma4_text",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified_text",
    "NemotronH_Nano_VL_V2": "nemotron_h",
    "NemotronH_Omni_Reasoning_V3": "nemotron_h",
    "NemotronH_Nano_Omni_Reasoning_V3": "nemotron_h",
    "Glm4vMoeForConditionalGeneration": "glm4_moe",
    "KimiK25ForConditionalGeneration": "deepseek_v3",
}
# Maps config.json's `architectures` entry to the family, whose name is also the config's `model_type`.
FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen2VLForConditionalGeneration": "qwen2_vl",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
    "Idefics3ForConditionalGeneration": "idefics3",
    "SmolVLMForConditionalGeneration": "smolvlm",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3_text",
    "Gemma4ForCausalLM": "gemma4_text",
    "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa",
    "GlmForCausalLM": "glm",
    "Glm4ForCausalLM": "glm4",
    "Glm4MoeForCausalLM": "glm4_moe",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "ChatGLMModel": "chatglm",
    "ChatGLMForConditionalGeneration": "chatglm",
    "NemotronHForCausalLM": "nemotron_h",
    "DbrxForCausalLM": "dbrx",
    "MiniMaxM2ForCausalLM": "minimax_m2",
    "GptOssForCausalLM": "gpt_oss",
    **TEXT_ONLY,
}

_MODULES = {  # for the families whose module is not simply their name
    **{name: f"qwen.{name}" for name in ("qwen2", "qwen3", "qwen3_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
    **{name: f"deepseek.{name}" for name in ("deepseek_v2", "deepseek_v3", "deepseek_v32")},
    **{name: f"glm.{name}" for name in ("glm", "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "chatglm")},
    "gemma2": "gemma.gemma2",
    "gemma3_text": "gemma.gemma3",
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "gemma.gemma4"),
    "qwen3_next": "qwen.qwen3_next",
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], "qwen.qwen3_5"),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], "qwen.qwen3_5_text"),
    "nemotron_h": "nemotron.nemotron_h",
    "idefics3": "smolvlm",
}
# Other models that are published under a family's architecture, by the config keys that only they have.
_LOOKALIKES = {
    "chatglm": {
        **dict.fromkeys(["position_encoding_2d", "inner_hidden_size"], "the first ChatGLM-6B"),
        "vision_config": "GLM-4V",
    }
}


def family_of(config: Mapping[str, Any], model: str) -> str:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else f"of type {config.get('model_type')!r}"
    family = FAMILIES.get(name) if names else config.get("model_type")
    if family not in FAMILIES.values():
        raise ConfigError(f"{model} is {name}, which is not supported; supported: {', '.join(FAMILIES)}")
    for key, other in _LOOKALIKES.get(str(family), {}).items():
        if key in config:
            raise ConfigError(f"{model} is {other}, since its config has {key}, and that model is not supported")
    return str(family)


def is_text_only(config: Mapping[str, Any]) -> bool:
    """Whether the model is a multimodal wrapper, of which only the decoder is served."""
    names = config.get("architectures")
    return isinstance(names, list) and bool(names) and str(names[0]) in TEXT_ONLY


def module_name(family: str) -> str:
    """The family's module, within workers.models."""
    return _MODULES.get(family, family)
