"""Reads the scales that a checkpoint has for an FP8 cache: one for each layer's keys, and one for its values."""

import math
from collections.abc import Collection

from spillover.errors import ConfigError
from spillover.kernels.types import KVScales
from spillover.workers.loading.weights import CheckpointWeights
from spillover.workers.quantization.published.scheme import PublishedScheme
from spillover.workers.quantization.scheme import Scheme

# A scale's name in a layer's attention, as written by compressed-tensors, ModelOpt, old compressed-tensors and AutoFP8.
_K_SCALES = ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
_V_SCALES = ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale")
_ZERO_POINTS = ("k_zero_point", "v_zero_point", "k_proj.output_zero_point", "v_proj.output_zero_point")
# These serve kernels that round the queries and the softmax's weights to FP8 too, which ours never do.
_NEVER_USED = ("q_scale", "q_zero_point", "q_proj.output_scale", "prob_scale", "prob_output_scale")
_REMEDY = "leave out --kv-cache-dtype fp8_e4m3, and the KV scales are not needed"


def check_kv_scheme(scheme: Scheme | None) -> None:
    """Refuses an FP8 cache where the config already shows that its scales cannot be used."""
    if _strategy(scheme) == "attn_head":
        raise ConfigError(f"the model's kv_cache_scheme has a scale for each head, which is not supported; {_REMEDY}")


def read_kv_scales(
    weights: CheckpointWeights,
    scheme: Scheme | None,
    num_layers: int,
    *,
    is_latent: bool,
    is_cache_fp8: bool,
    without_kv: Collection[int] = (),
) -> list[KVScales]:
    """Each layer's scales, or 1 if it writes no KV. It is empty if the checkpoint has none, or the cache is not FP8."""
    layers = [f"model.layers.{layer}.self_attn" for layer in range(num_layers)]
    for layer in layers:
        weights.allow_unread(_present(weights, layer, (*_K_SCALES, *_V_SCALES, *_ZERO_POINTS, *_NEVER_USED)))
    has_scales = _strategy(scheme) or any(_present(weights, layer, (*_K_SCALES, *_V_SCALES)) for layer in layers)
    if not (is_cache_fp8 and has_scales):
        return []
    return [
        KVScales(1.0, 1.0) if index in without_kv else _scales_of(weights, layer, is_latent)
        for index, layer in enumerate(layers)
    ]


def _strategy(scheme: Scheme | None) -> str | None:
    return scheme.config.kv_strategy if isinstance(scheme, PublishedScheme) else None


def _scales_of(weights: CheckpointWeights, layer: str, is_latent: bool) -> KVScales:
    for name in _present(weights, layer, _ZERO_POINTS):
        if any(weights.read_numbers(name)):
            raise ConfigError(f"{name} is not zero, and an FP8 cache has no zero points; {_REMEDY}")
    k, v = (_scale(weights, layer, spellings) for spellings in (_K_SCALES, _V_SCALES))
    # Calibration may have seen MLA's latent as the key and its RoPE part as the value. The cache holds them as one
    # vector, and under the larger scale neither saturates.
    return KVScales(max(k, v), max(k, v)) if is_latent else KVScales(k, v)


def _scale(weights: CheckpointWeights, layer: str, spellings: tuple[str, ...]) -> float:
    if not (names := _present(weights, layer, spellings)):
        raise ConfigError(f"the checkpoint's KV scales lack {layer}.{spellings[0]}; {_REMEDY}")
    scales, *others = map(weights.read_numbers, names)
    if any(each != scales for each in others):
        raise ConfigError(f"the checkpoint's {' and '.join(names)} give one KV scale different values; {_REMEDY}")
    if len(scales) != 1:
        raise ConfigError(f"{names[0]} has {len(scales)} scales, and an FP8 cache takes one for all heads; {_REMEDY}")
    if not 0 < scales[0] < math.inf:
        raise ConfigError(f"{names[0]} is {scales[0]:g}, and a KV scale must be positive and finite; {_REMEDY}")
    return scales[0]


def _present(weights: CheckpointWeights, layer: str, spellings: tuple[str, ...]) -> list[str]:
    return [name for each in spellings if weights.has(name := f"{layer}.{each}")]
