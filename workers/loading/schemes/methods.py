"""Finds a checkpoint's quantisation settings, wherever its writer put them, and hands them to their method's reader."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.loading.schemes.compressed_tensors import read_compressed_tensors
from spillover.workers.loading.schemes.config import QuantizationConfig
from spillover.workers.loading.schemes.floats import read_fbgemm_fp8, read_fp8, read_mxfp4
from spillover.workers.loading.schemes.integers import read_auto_round, read_awq, read_gptq
from spillover.workers.loading.schemes.settings import Settings

_Json = Mapping[str, Any]

METHODS: dict[str, Callable[[Settings], QuantizationConfig]] = {
    "fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm_fp8,
    "compressed-tensors": read_compressed_tensors,
    "awq": read_awq,
    "gptq": read_gptq,
    "auto-round": read_auto_round,
    "mxfp4": read_mxfp4,
}
_KEYS = ("quantization_config", "compression_config")
_UNSUPPORTED_KEYS = {"quantization": "MLX", "quantization_bit": "ChatGLM"}
QUANTIZATION_KEYS = (*_KEYS, *_UNSUPPORTED_KEYS)

_MODELOPT_FILE = "hf_quant_config.json"
_OLD_FILES = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's and AutoAWQ's
SETTINGS_FILES = (_MODELOPT_FILE, *_OLD_FILES)
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def parse_quantization_config(config: _Json, files: Mapping[str, _Json]) -> QuantizationConfig | None:
    """`files` has the content of each of `SETTINGS_FILES` that the checkpoint has."""
    for key, maker in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise _unsupported(f"by {maker}, see its {key}")
    if _MODELOPT_FILE in files:
        raise _unsupported(f"by ModelOpt, see its {_MODELOPT_FILE}")
    if (found := _find_settings(config, files)) is None:
        return None
    place, values = found
    method = values.get("quant_method") if isinstance(values, dict) else None
    if not isinstance(method, str):
        raise _unsupported(f"its {place} has no quant_method")
    if (read := METHODS.get(method.lower())) is None:
        raise _unsupported(method)
    try:
        parsed = read(Settings({key: value for key, value in values.items() if key != "quant_method"}))
    except ConfigError as error:
        raise ConfigError(f"the model is quantised ({method}), but in its {place}, {error}") from None
    return replace(parsed, source=json.dumps(values, separators=(",", ":")))


def _find_settings(config: _Json, files: Mapping[str, _Json]) -> tuple[str, Any] | None:
    for level in (config, config.get("text_config")):
        for key in _KEYS:
            if isinstance(level, Mapping) and level.get(key):
                return key, level[key]
    for name in _OLD_FILES:
        values = files.get(name, {})
        if "w_bit" in values:
            return name, {"quant_method": "awq"} | {_OLD_AWQ_KEYS.get(key, key): each for key, each in values.items()}
        if "bits" in values:
            return name, {"quant_method": "gptq", "group_size": -1, **values}
    return None


def _unsupported(what: str) -> ConfigError:
    return ConfigError(f"the model is quantised ({what}), which is not supported; supported: {', '.join(METHODS)}")
