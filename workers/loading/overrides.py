"""Applies `--json-model-override-args` to what a model's config.json says. It imports no torch.

A key replaces the file's value, as in transformers, SGLang and vLLM. There are two exceptions. A config within the
config, such as `text_config`, is overridden key by key. RoPE's settings are replaced wherever and however the file
spells them, and a new scaling keeps the model's theta.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.loading.schemes.methods import QUANTIZATION_KEYS

Overrides = Mapping[str, Any]

OPTION = "--json-model-override-args"

_DECODER_CONFIGS = ("text_config", "attn_config")  # These may hold RoPE's settings, as may the top level.
_INNER_CONFIGS = (*_DECODER_CONFIGS, "ffn_config", "vision_config")
_SCALING_KEYS = ("rope_scaling", "rope_parameters")
_NOT_OF_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_SHARED_KEYS = (*_NOT_OF_SCALING, "original_max_position_embeddings")  # They stand inside a scaling or beside it.
_FULL_LAYERS = "full_attention"  # Some configs give RoPE's settings by the kind of layer.
_OF_WEIGHTS = (*QUANTIZATION_KEYS, "transformers_weights")


def overridden(config: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    if not overrides:
        return dict(config)
    _check_keys(config, overrides)
    if "text_config" in overrides and not config.get("text_config"):  # An older config has those keys at its top.
        rest = {key: value for key, value in overrides.items() if key != "text_config"}
        return overridden(config, rest | overrides["text_config"])
    if "torch_dtype" in overrides:  # Given both spellings, transformers reads only the newer.
        overrides = {"dtype": overrides["torch_dtype"], **overrides}
    levels = [overrides, *(overrides[key] for key in _DECODER_CONFIGS if key in overrides)]
    scalings = [level[key] or {} for level in levels for key in _SCALING_KEYS if key in level]
    if not all(isinstance(each, Mapping) for each in scalings):
        raise ConfigError(f"{OPTION}: {' and '.join(_SCALING_KEYS)} must be JSON objects, or null for no scaling")
    given = {key for each in (*levels, *scalings) for key in _SHARED_KEYS if each.get(key) is not None}
    return _merged(_without_rope(config, given, has_scaling=bool(scalings)), overrides)


def each_left_out(overrides: Overrides) -> Iterator[tuple[tuple[str, ...], Any, Overrides]]:
    """Yields the path of each key, its value, and all the other overrides."""
    for key, value in overrides.items():
        others = {name: each for name, each in overrides.items() if name != key}
        if key in _INNER_CONFIGS and isinstance(value, Mapping) and value:
            for path, inner_value, inner_others in each_left_out(value):
                yield (key, *path), inner_value, others | ({key: inner_others} if inner_others else {})
        else:
            yield (key,), value, others


def is_scaling(path: tuple[str, ...]) -> bool:
    return path[-1] in _SCALING_KEYS and all(key in _DECODER_CONFIGS for key in path[:-1])


def _check_keys(config: Mapping[str, Any], overrides: Overrides) -> None:
    for key, value in overrides.items():
        if key in _OF_WEIGHTS:
            raise ConfigError(f"{OPTION}: leave out {key}, which says how the checkpoint's weights are stored")
        if key in _INNER_CONFIGS and not isinstance(value, Mapping):
            raise ConfigError(f"{OPTION}: {key} must be a JSON object")
        if key == "text_config" and (inner := next((name for name in value if name in _OF_WEIGHTS), None)):
            raise ConfigError(f"{OPTION}: leave out {inner}, which says how the checkpoint's weights are stored")
        if key in _INNER_CONFIGS and not config.get(key) and not (key == "text_config" and "vision_config" in config):
            raise ConfigError(f"{OPTION}: {key} would have no effect, as the model's config.json has none")


def _without_rope(config: Mapping[str, Any], given: set[str], has_scaling: bool) -> dict[str, Any]:
    """Drops the RoPE settings that the overrides give, since a setting with two values is refused."""
    kept = {key: value for key, value in config.items() if key not in given}
    for key, value in kept.items():
        if key in _DECODER_CONFIGS and isinstance(value, Mapping):
            kept[key] = _without_rope(value, given, has_scaling)
        elif key in _SCALING_KEYS and isinstance(value, Mapping):
            kept[key] = _rest_of_scaling(value, given, has_scaling)
    return kept


def _rest_of_scaling(scaling: Mapping[str, Any], given: set[str], has_scaling: bool) -> dict[str, Any]:
    if isinstance(full := scaling.get(_FULL_LAYERS), Mapping):  # The window layers' settings stay as they are.
        return {**scaling, _FULL_LAYERS: _rest_of_scaling(full, given, has_scaling)}
    names = [name for name in scaling if name not in given and (name in _NOT_OF_SCALING or not has_scaling)]
    return {name: scaling[name] for name in names}


def _merged(config: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    merged = dict(config)
    for key, value in overrides.items():
        if key in _SCALING_KEYS and isinstance(kept := config.get(key), Mapping):
            merged[key] = dict(kept) | {name: each for name, each in (value or {}).items() if each is not None}
        elif key in _INNER_CONFIGS and isinstance(value, Mapping) and isinstance(config.get(key), Mapping):
            merged[key] = _merged(config[key], value)
        else:
            merged[key] = value
    return merged
