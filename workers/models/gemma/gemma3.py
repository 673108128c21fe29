"""Gemma 3: Gemma 2 with normalised queries and keys, and a RoPE of their own in the window layers."""

from dataclasses import replace
from typing import Any

from spillover.workers.models.gemma import gemma2
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block
from spillover.workers.models.rope import merge_rope_keys, read_rope
from spillover.workers.models.spec import Architecture

FULL, WINDOW = "full_attention", "sliding_attention"


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """Its residual stream outgrows float16, so a copy that was saved in that still computes in bfloat16."""
    is_float16 = (raw.get("dtype") or raw.get("torch_dtype")) == "float16"
    return with_ropes_by_kind(raw | {"dtype": "bfloat16"} if is_float16 else raw)


def with_ropes_by_kind(raw: dict[str, Any]) -> dict[str, Any]:
    """Gives RoPE's settings by the kind of layer. Those that name none, as in older configs, are the full layers'."""
    stated = merge_rope_keys(raw)["rope_parameters"]
    full, window = stated.pop(FULL, None), stated.pop(WINDOW, None)
    kinds = {
        FULL: {"rope_parameters": full, "rope_scaling": stated},
        WINDOW: {"rope_parameters": window, "rope_theta": raw.get("rope_local_base_freq")},
    }
    ropes = {kind: {"rope_type": "default"} | merge_rope_keys(each)["rope_parameters"] for kind, each in kinds.items()}
    return {key: value for key, value in raw.items() if not key.startswith("rope_")} | {"rope_parameters": ropes}


def describe(config: Any) -> Architecture:
    window_rope = read_rope(config.rope_parameters[WINDOW], config.max_position_embeddings)
    config.rope_parameters = config.rope_parameters[FULL]
    return replace(gemma2.describe(config), window_rope=window_rope, frees_windows=True)


def block(shard: Shard, layer: int) -> Block:
    return gemma2.block(shard, layer, qk_norm=True)
