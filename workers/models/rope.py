"""Rotary position embeddings, and the ways in which models stretch them over a longer context."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spillover.errors import ConfigError

# In a spelling of our own, so that page names do not move with transformers' version.
Rope = Mapping[str, Any]

_KEYS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "yarn": ["original_max_position_embeddings"],
}


def read_rope(parameters: Mapping[str, Any], max_positions: int) -> Rope:
    kind = parameters.get("rope_type", "default")
    if kind not in _KEYS:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; supported: {', '.join(_KEYS)}")
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ConfigError("the model's partial_rotary_factor is not supported")
    rope = {"type": kind, "theta": float(parameters["rope_theta"])} | {
        key: float(parameters[key]) for key in _KEYS[kind]
    }
    if kind == "yarn":
        factor = float(parameters.get("factor") or max_positions / rope["original_max_position_embeddings"])
        gain = yarn_gain(factor, 1.0)
        if parameters.get("mscale") and parameters.get("mscale_all_dim"):
            gain = yarn_gain(factor, parameters["mscale"]) / yarn_gain(factor, parameters["mscale_all_dim"])
        rope |= {
            "factor": factor,
            "gain": portable(parameters.get("attention_factor") or gain),
            "beta_fast": float(parameters.get("beta_fast") or 32),
            "beta_slow": float(parameters.get("beta_slow") or 1),
            "truncate": bool(parameters.get("truncate", True)),
        }
    return rope


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(1.0, factor))


def portable(value: float) -> float:
    """Machines may differ in the last bit of a logarithm or a power, and must still agree on page names."""
    return float(f"{value:.10g}")


def context_length(rope: Rope, max_positions: int) -> int:
    """A `llama3` config states the stretched length. The others state the length before stretching, or either."""
    if rope["type"] == "linear":
        return int(max_positions * rope["factor"])
    if rope["type"] == "yarn":
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    return max_positions


def rope_table(rope: Rope, dim: int, num_positions: int) -> Tensor:
    """Float32 [positions, dim]: cosines, then sines."""
    frequencies = 1.0 / rope["theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if rope["type"] != "default":
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, _share_kept(rope, frequencies).clamp(0, 1))
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * float(rope.get("gain", 1))


def _share_kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """Waves that turn many times in the original context are kept, slow ones stretched, and those between blended."""
    if rope["type"] == "linear":
        return torch.zeros_like(frequencies)
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    if rope["type"] == "llama3":
        low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
        return (frequencies * float(radians) - low) / (high - low)
    # YaRN blends by a wave's index, between the indexes at which waves turn `beta` times.
    count = len(frequencies)
    first, last = (count * math.log(radians / rope[beta], rope["theta"]) for beta in ("beta_fast", "beta_slow"))
    if rope["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return 1 - (torch.arange(count) - first) / (last - first or 0.001)
