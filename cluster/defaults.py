"""The sampling values that a model's makers chose for it, which OpenAI's routes and `Engine` start from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from spillover.cluster.generation import SamplingParams
from spillover.workers.checkpoint import read_json

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """As fields of `SamplingParams`."""
    config = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    return {name: config[name] for name in _FIELDS if config.get(name) is not None}


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    return replace(params, **{name: value for name, value in defaults.items() if getattr(params, name) is None})
