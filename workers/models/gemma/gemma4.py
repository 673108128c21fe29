"""Gemma 4, whose window layers have other heads than its full ones.

Its sizes differ in which parts they have. E2B and E4B give each layer an input of its own, and their last layers attend
to earlier layers' KV. In the larger ones a full layer has one projection for keys and values, and 26B-A4B has experts.
"""

from dataclasses import replace
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.loading.weights import respell
from spillover.workers.models.gemma import gemma3
from spillover.workers.models.gemma.attention import Gemma4Attention
from spillover.workers.models.gemma.gemma3 import FULL, WINDOW
from spillover.workers.models.gemma.layers import Gemma4Block
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block
from spillover.workers.models.rope import portable, read_rope
from spillover.workers.models.spec import Architecture, MoEConfig, describe_decoder, read_windows, require


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    if raw.get("use_bidirectional_attention") == "vision":  # Text is causal all the same.
        raw = raw | {"use_bidirectional_attention": None}
    if not raw.get("rope_parameters"):
        raise ValueError("it has no rope_parameters")
    return gemma3.with_ropes_by_kind(raw)


def rename(name: str) -> str:
    return respell(name, {"moe.experts": "experts"})  # as some quantisers write them


def describe(config: Any) -> Architecture:
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    if others := config.per_layer_attributes - {"head_dim", "num_key_value_heads"}:
        raise ConfigError(f"the model's per_layer_config sets {min(others)}, which is not supported")
    full, window = config.per_layer_config[FULL], config.per_layer_config[WINDOW]
    if window.num_key_value_heads % full.num_key_value_heads or config.num_attention_heads % window.num_key_value_heads:
        raise ConfigError(
            "the model's num_key_value_heads must divide its heads, and be a multiple of the full layers'"
        )
    input_size = getattr(config, "hidden_size_per_layer_input", 0) or 0
    if input_size:
        require(config, "vocab_size_per_layer_input", config.vocab_size)
    sources = _kv_sources(config.layer_types, config.num_kv_shared_layers)
    factors = [1] * (config.num_hidden_layers - len(sources)) + [1 + config.use_double_wide_mlp] * len(sources)
    return replace(
        _describe_full_layers(full),
        attention_bias=config.attention_bias,
        attention_scale=1.0,
        windows=read_windows(config),
        logit_soft_cap=float(config.final_logit_softcapping or 0),
        embedding_scale=portable(config.hidden_size**0.5),
        mixture=_experts(config),
        frees_windows=True,
        window_rope=read_rope(config.rope_parameters[WINDOW], config.max_position_embeddings),
        window_kv_heads=window.num_key_value_heads,
        window_head_dim=window.head_dim,
        values_from_keys=config.attention_k_eq_v,
        kv_sources=sources,
        mlp_size=0,
        mlp_sizes=tuple(factor * config.intermediate_size for factor in factors),
        layer_input_size=input_size,
    )


def block(shard: Shard, layer: int) -> Block:
    return Gemma4Block(shard, layer, Gemma4Attention(shard, layer))


def _describe_full_layers(config: Any) -> Architecture:
    """Proportional RoPE has the frequencies of a whole head, but turns only the fastest share of its pairs."""
    stated = config.rope_parameters[FULL]
    if stated["rope_type"] != "proportional":
        config.rope_parameters = stated
        return describe_decoder(config)
    config.rope_parameters = stated | {"rope_type": "default"}
    model = describe_decoder(config, is_rope_partial=True)
    return replace(model, rope={**model.rope, "type": "proportional", "head_dim": model.head_dim})


def _kv_sources(kinds: list[str], num_sharing: int) -> tuple[int, ...]:
    """Each of the last layers takes the KV of the last layer of its kind that has any."""
    last = {kind: layer for layer, kind in enumerate(kinds[: len(kinds) - num_sharing])}
    if not 0 <= num_sharing < len(kinds) or set(last) != set(kinds):
        raise ConfigError(f"the model's num_kv_shared_layers {num_sharing} leaves a kind of layer with no KV to share")
    return tuple(last[kind] for kind in kinds[len(kinds) - num_sharing :])


def _experts(config: Any) -> MoEConfig | None:
    if not getattr(config, "enable_moe_block", False):
        return None
    return MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_experts,
        num_chosen=config.top_k_experts,
        width=config.moe_intermediate_size,
    )
