"""DeepSeek V3.2: V3 with sparse attention. Its multi-token prediction layer is not loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.models.deepseek import deepseek_v2
from spillover.workers.models.spec import Architecture, IndexerConfig, require

_LAYER_TYPES = {"indexed_attention", "deepseek_sparse_attention"}  # one kind, as versions of transformers spell it


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    if set(raw.get("layer_types") or []) - _LAYER_TYPES:
        raise ConfigError("the model's layer_types must all be 'indexed_attention'")
    return raw | {"layer_types": None}


def describe(config: Any) -> Architecture:
    # With these, other engines let layers share a choice of tokens, which transformers does only for GLM.
    require(config, "index_topk_freq", 1, None)
    require(config, "index_topk_pattern", None)
    require(config, "indexer_types", None)
    return describe_with(config, range(config.num_hidden_layers), is_interleaved=False)


def describe_with(config: Any, indexed_layers: Sequence[int], *, is_interleaved: bool) -> Architecture:
    """What it has in common with GLM-5. `is_interleaved` is the indexer's RoPE, unless the config says."""
    require(config, "topk_method", "noaux_tc")
    require(config, "scoring_func", "sigmoid")
    require(config, "moe_router_dtype", "float32", None)
    model = deepseek_v2.describe_with(config, is_grouped=True, scoring="sigmoid", normalises=config.norm_topk_prob)
    assert model.mixture is not None
    indexer = IndexerConfig(
        layers=tuple(indexed_layers),
        num_heads=config.index_n_heads,
        head_dim=config.index_head_dim,
        top_k=config.index_topk,
        is_interleaved=bool(getattr(config, "indexer_rope_interleave", is_interleaved)),
    )
    if min(indexer.top_k, indexer.num_heads, config.q_lora_rank) < 1 or indexer.head_dim < model.rope_dim:
        raise ConfigError(
            "the model's index_topk, index_n_heads and q_lora_rank must be above 0, "
            "and its index_head_dim at least its qk_rope_head_dim"
        )
    moe = replace(model.mixture, layers=layers_of_kind(config, "mlp_layer_types", "sparse", "dense"))
    return replace(model, head_dim=indexer.head_dim + model.head_dim, indexer=indexer, mixture=moe)


def layers_of_kind(config: Any, key: str, kind: str, other: str) -> tuple[int, ...]:
    kinds = getattr(config, key)
    if len(kinds) != config.num_hidden_layers or set(kinds) - {kind, other}:
        raise ConfigError(f"the model's {key} must be {kind!r} or {other!r} for each of its layers")
    return tuple(layer for layer, each in enumerate(kinds) if each == kind)


block = deepseek_v2.block
