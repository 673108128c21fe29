"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and norms of queries and keys that span all heads."""

from typing import Any

from spillover.errors import ConfigError
from spillover.workers.loading.weights import respell
from spillover.workers.models import mixtral
from spillover.workers.models.spec import Architecture, MoEConfig, describe_decoder, require

_SPELLINGS = {"block_sparse_moe.e_score_correction_bias": "block_sparse_moe.gate.e_score_correction_bias"}


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """Some published configs have no dtype, although all that is not quantised is in bfloat16.

    They give RoPE's size only as `rotary_dim`, which transformers 5.17 ignores.
    """
    if raw.get("rotary_dim") and raw.get("head_dim"):
        raw = {"partial_rotary_factor": raw["rotary_dim"] / raw["head_dim"]} | raw
    return raw | {"dtype": raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"}


def describe(config: Any) -> Architecture:
    require(config, "hidden_act", "silu")
    # Only published configs have these keys, and transformers ignores them.
    require(config, "use_qk_norm", True)
    require(config, "qk_norm_type", "per_layer")
    require(config, "scoring_func", "sigmoid")
    require(config, "use_routing_bias", True)
    require(config, "shared_intermediate_size", 0)
    if set(getattr(config, "attn_type_list", None) or []) - {1}:
        raise ConfigError("the model's attn_type_list has layers of lightning attention, which is not supported")
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        scoring="sigmoid",
    )
    return describe_decoder(config, is_rope_partial=True, qk_norm="across_heads", mixture=moe)


def rename(name: str) -> str:
    return respell(mixtral.rename(name), _SPELLINGS)


block = mixtral.block
