"""Nemotron-H, and Nemotron Nano 2 and Nemotron 3 after it. A layer is just one of Mamba 2, attention, an MLP or an MoE.

Attention has no RoPE, whatever the config says of one. The MLPs and experts square a ReLU, and have no gate.
"""

import math
import re
from typing import Any

import torch

from spillover.workers.loading.weights import respell
from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block
from spillover.workers.models.layers.norm import RMSNorm
from spillover.workers.models.layers.recurrent import Mamba2
from spillover.workers.models.nemotron.layers import SquaredReluMLP, SquaredReluMoE
from spillover.workers.models.rope import NO_ROPE
from spillover.workers.models.spec import Architecture, MoEConfig, RecurrentConfig, layers_of_kind, require

_SPELLINGS = {"backbone": "model", "model.embeddings": "model.embed_tokens", "model.norm_f": "model.norm"}


def rename(name: str) -> str:
    """Every kind of layer is stored as a `mixer`. Only Mamba keeps that name."""
    name = respell(name.removeprefix("language_model."), _SPELLINGS)
    name = re.sub(r"\.mixer\.(?=[qkvo]_proj\.|[kv]_scale$)", ".self_attn.", name)
    return re.sub(r"\.mixer\.(?=(up_proj|down_proj|gate|experts|shared_experts|fc[12]_latent_proj)\.)", ".mlp.", name)


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """The first models have their own name for a head's size."""
    head_dim = raw.get("head_dim") or raw.get("attention_head_dim") or 128
    limits = [*map(_read_limit, raw.get("mamba_dt_limit") or raw.get("time_step_limit") or [0.0, math.inf])]
    return raw | {"head_dim": head_dim, "time_step_limit": limits, "mamba_dt_limit": limits}


def _read_limit(stated: Any) -> float:
    """JSON has no infinity, so its writers put null, a number that no float32 reaches, or an object of their own."""
    limit = math.inf if stated is None else float(stated["__float__"] if isinstance(stated, dict) else stated)
    return math.inf if limit >= torch.finfo(torch.float32).max else limit


def describe(config: Any) -> Architecture:
    require(config, "mamba_hidden_act", "silu")
    require(config, "mlp_hidden_act", "relu2")
    require(config, "use_conv_bias", True)
    require(config, "time_step_limit", [0.0, math.inf])  # transformers applies a limit to prompts, and not to decodes.
    for key in ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias", "residual_in_fp32"):
        require(config, key, False)
    _, mambas, mlps, moes = layers_of_kind(config.layer_types, "full_attention", "linear_attention", "mlp", "moe")
    recurrent = RecurrentConfig(
        layers=mambas,
        num_groups=config.n_groups,
        num_heads=config.mamba_num_heads,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
        conv_taps=config.conv_kernel,
        kind="mamba2",
    )
    return Architecture(
        family=config.model_type,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size if mlps else 0,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        norm_eps=config.layer_norm_epsilon,
        rope=NO_ROPE,
        attention_bias=False,
        mlp_bias=False,
        tied_embeddings=config.tie_word_embeddings,
        recurrent=recurrent if mambas else None,
        mlp_only_layers=tuple(sorted(mlps + moes)),
        is_mlp_gated=False,
        mixture=_describe_experts(config, moes) if moes else None,
        moe_latent_size=config.moe_latent_size or 0,
    )


def _describe_experts(config: Any, layers: tuple[int, ...]) -> MoEConfig:
    require(config, "n_shared_experts", 1)
    return MoEConfig(
        layers=layers,
        num_experts=config.n_routed_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.moe_shared_expert_intermediate_size,
        scoring="sigmoid",
        num_groups=config.n_group,
        num_chosen_groups=config.topk_group,
        normalises=config.norm_topk_prob,
        scale=float(config.routed_scaling_factor),
    )


def block(shard: Shard, layer: int) -> Block:
    model, name = shard.architecture, f"model.layers.{layer}"
    norm = RMSNorm(shard, f"{name}.norm").add_and_norm
    if layer in model.mlp_only_layers:
        is_moe = model.mixture and layer in model.mixture.layers
        mlp = SquaredReluMoE(shard, f"{name}.mlp") if is_moe else SquaredReluMLP(shard, f"{name}.mlp", model.mlp_size)
        return lambda x, residual, cos_sin, step: mlp(norm(x, residual))
    mixer = Mamba2(shard, layer) if model.recurrent and layer in model.recurrent.layers else Attention(shard, layer)
    return lambda x, residual, cos_sin, step: mixer(norm(x, residual), cos_sin, step)
