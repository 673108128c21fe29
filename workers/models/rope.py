"""Rotary position embeddings: reads a config's scaling (linear, llama3 or YaRN) and M-RoPE, and builds the table."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spillover.errors import ConfigError

# A model's RoPE settings. Its keys are hashed into stored page names, so they must never change, and they are this
# project's own rather than transformers', which change between versions.
Rope = Mapping[str, Any]

NO_ROPE: Rope = {"type": "default", "theta": 0.0}  # No config gives this theta, and its table has no columns.
MROPE_KEYS = ("mrope_section", "mrope_interleaved")

_KEYS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "yarn": ["original_max_position_embeddings"],
}
_YARN_KEYS = ["factor", "attention_factor", "attn_factor", "mscale", "mscale_all_dim"]
_YARN_KEYS += ["beta_fast", "beta_slow", "truncate", "finetuned"]  # The last matters only to dynamic YaRN.
_OUTER_KEYS = ["rope_theta", "original_max_position_embeddings"]
_COMMON_KEYS = ["rope_type", *_OUTER_KEYS]
_NEUTRAL = {"partial_rotary_factor": 1, "extrapolation_factor": 1, "factor": 1}  # At these values they do nothing.


def merge_rope_keys(config: Mapping[str, Any], *enclosing: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `rope_scaling`, and the keys that may also stand at the top level, into `rope_parameters`.

    Given both, transformers drops one, so a user who adds `rope_scaling` to a newer config would lose its theta. The
    keys of an `enclosing` config are merged too, which transformers would ignore.
    """
    parts = []
    for level in (config, *enclosing):
        outer = {key: level[key] for key in _OUTER_KEYS if level.get(key) is not None}
        parts += [level.get("rope_parameters"), level.get("rope_scaling"), outer]
    merged: dict[str, Any] = {}
    for part in filter(None, parts):
        stated = {key: value for key, value in part.items() if key not in ("type", "rope_type")}
        kind = part.get("rope_type") or part.get("type") or "default"
        if kind != "default" and not (kind == "mrope" and part.get("mrope_section")):  # M-RoPE is no scaling.
            stated["rope_type"] = kind
        for key, value in stated.items():
            if merged.get(key) is None:
                merged[key] = value
            elif value not in (None, merged[key]):
                raise ConfigError(f"the model's config gives RoPE's {key} as both {merged[key]!r} and {value!r}")
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {"rope_parameters": merged}


def read_rope(parameters: Mapping[str, Any], max_positions: int) -> Rope:
    kind = parameters.get("rope_type", "default")
    if kind not in _KEYS:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; supported: {', '.join(_KEYS)}")
    known = [*_COMMON_KEYS, *_KEYS[kind], *(_YARN_KEYS if kind == "yarn" else [])]
    for key, value in parameters.items():
        if key not in known and value not in (None, _NEUTRAL.get(key)):
            raise ConfigError(f"the model's RoPE setting {key!r} is not supported under the scaling {kind!r}")
    rope = {"type": kind, "theta": float(parameters["rope_theta"])} | {
        key: float(parameters[key]) for key in _KEYS[kind]
    }
    if kind == "yarn":
        factor = float(parameters.get("factor") or max_positions / rope["original_max_position_embeddings"])
        rope |= {
            "factor": factor,
            "gain": portable(_read_gain(parameters, factor)),
            "beta_fast": float(parameters.get("beta_fast") or 32),
            "beta_slow": float(parameters.get("beta_slow") or 1),
            "truncate": bool(parameters.get("truncate", True)),
        }
    for key, value in rope.items():
        if isinstance(value, float) and not 0 < value < math.inf:
            raise ConfigError(f"the model's RoPE {key} must be a number above 0, not {value}")
    return rope


def read_rope_dim(parameters: Mapping[str, Any], head_dim: int) -> int:
    share = parameters.get("partial_rotary_factor", 1)
    if (dim := int(head_dim * share)) % 2 or not 0 < dim <= head_dim:
        raise ConfigError(f"the model's partial_rotary_factor {share} does not cut a head of {head_dim} into pairs")
    return dim


def read_mrope_axes(parameters: Mapping[str, Any], head_dim: int, *, is_interleaved: bool) -> tuple[int, ...]:
    """Which position each frequency follows under M-RoPE: 0 is time, 1 the row and 2 the column."""
    if parameters.get("mrope_interleaved") not in (None, is_interleaved):
        raise ConfigError(f"the model's mrope_interleaved must be {str(is_interleaved).lower()} in this family")
    counts = parameters.get("mrope_section") or ([24, 20, 20] if is_interleaved else [16, 24, 24])
    if len(counts) != 3 or min(counts) < 0 or sum(counts) != head_dim // 2:
        raise ConfigError(f"the model's mrope_section {counts} must be three counts that sum to {head_dim // 2}")
    if is_interleaved:  # The axes take turns, and time takes the turns of one that has had its count.
        return tuple(index % 3 if index // 3 < counts[index % 3] else 0 for index in range(head_dim // 2))
    return tuple(axis for axis, count in enumerate(counts) for _ in range(count))


def _read_gain(parameters: Mapping[str, Any], factor: float) -> float:
    """What YaRN multiplies queries and keys by. `attn_factor` scales it, and `attention_factor` states it outright."""
    parameters = {key: value for key, value in parameters.items() if value is not None}
    mscale, mscale_all_dim = parameters.get("mscale", 1), parameters.get("mscale_all_dim", 0)
    gain = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim) * float(parameters.get("attn_factor", 1))
    if (stated := parameters.get("attention_factor")) is not None:
        if "attn_factor" in parameters and not math.isclose(stated, gain, rel_tol=1e-3):
            raise ConfigError(f"the model's attention_factor is {stated}, but its attn_factor makes it {gain:.4g}")
        return float(stated)
    # Given only one of the two, DeepSeek's code uses it and transformers ignores it, so the intent is unknown.
    if (mscale, mscale_all_dim) != (1, 0) and not (parameters.get("mscale") and mscale_all_dim):
        raise ConfigError("the model's RoPE scaling must give both mscale and mscale_all_dim, or neither")
    return gain


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(1.0, factor))


def portable(value: float) -> float:
    """Rounds a value that enters page names, since machines may differ in the last bit of a logarithm or a power."""
    return float(f"{value:.10g}")


def context_length(rope: Rope, max_positions: int, window_rope: Rope | None = None) -> int:
    """The scaled context. `max_positions` is already scaled for llama3, is not for linear, and varies for YaRN.

    Where the window layers have a RoPE of their own, as in Gemma 3, it is already scaled for linear too.
    """
    if rope["type"] == "linear" and window_rope is None:
        return int(max_positions * rope["factor"])
    if rope["type"] == "yarn":
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    return max_positions


def rope_table(rope: Rope, dim: int, num_positions: int) -> Tensor:
    """Float32 [positions, dim]: cosines, then sines."""
    # Proportional RoPE has the frequencies of a whole head, of which `dim` takes the fastest.
    frequencies = 1.0 / rope["theta"] ** (torch.arange(0, dim, 2).float() / rope.get("head_dim", dim))
    if rope["type"] not in ("default", "proportional"):
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, _share_kept(rope, frequencies).clamp(0, 1))
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * float(rope.get("gain", 1))


def _share_kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """Each frequency's blend factor: 1 keeps a high frequency as it is, and 0 divides a low one by `factor`."""
    if rope["type"] == "linear":
        return torch.zeros_like(frequencies)
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    if rope["type"] == "llama3":
        low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
        return (frequencies * float(radians) - low) / (high - low)
    # YaRN ramps linearly between the indexes that make `beta_fast` and `beta_slow` turns in the original context.
    count = len(frequencies)
    first, last = (count * math.log(radians / rope[beta], rope["theta"]) for beta in ("beta_fast", "beta_slow"))
    if rope["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return 1 - (torch.arange(count) - first) / (last - first or 0.001)
