"""A model's shape, read from its config, and checked to be something that we compute exactly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from spillover.errors import ConfigError
from spillover.workers.checkpoint import read_json

_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All of the config that the forward pass depends on. It is part of every page's name."""

    family: str
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    rope: Mapping[str, Any]
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    @property
    def num_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size
        return self.hidden_size * (self.num_layers * (attention + 3 * self.mlp_size) + embeddings)


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    context_length: int
    dtype: torch.dtype
    eos_token_ids: frozenset[int]


def read_spec(folder: Path) -> ModelSpec:
    from transformers import LlamaConfig

    try:
        config: Any = LlamaConfig.from_dict(read_json(folder / "config.json"))
    except Exception as error:
        raise ConfigError(f"{folder / 'config.json'} is not a valid Llama config: {error}") from None
    if config.hidden_act != "silu":
        raise ConfigError(f"the activation {config.hidden_act!r} is not supported; supported: silu")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ConfigError("the model's num_attention_heads is not a multiple of its num_key_value_heads")
    architecture = Architecture(
        family="llama",
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        rope=_rope(config.rope_parameters),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
    )
    eos_token_ids = _as_set(config.eos_token_id)
    if (folder / "generation_config.json").exists():
        eos_token_ids |= _as_set(read_json(folder / "generation_config.json").get("eos_token_id"))
    return ModelSpec(architecture, config.max_position_embeddings, config.dtype or torch.float32, eos_token_ids)


def rope_table(architecture: Architecture, num_positions: int) -> torch.Tensor:
    """Float32 [positions, head dim]: cosines, then sines."""
    rope, dim = architecture.rope, architecture.head_dim
    frequencies = 1.0 / rope["theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if rope["type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["type"] == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _rope(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """In a spelling of our own, so that page names do not move with transformers' version."""
    kind = parameters.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    keys = {
        "linear": ["factor"],
        "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    }.get(kind, [])
    return {"type": kind, "theta": float(parameters["rope_theta"])} | {key: float(parameters[key]) for key in keys}


def _as_set(token_ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([token_ids] if isinstance(token_ids, int) else token_ids or [])
