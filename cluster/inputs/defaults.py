"""The sampling values that a model's makers chose for it, which OpenAI's routes and `Engine` start from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from spillover.cluster.inputs.generation import MAX_REPETITION_PENALTY, MAX_TEMPERATURE, SamplingParams
from spillover.errors import ConfigError
from spillover.workers.loading.checkpoint import read_json

_Share = Annotated[float, Meta(ge=0, le=1)]


class _Defaults(msgspec.Struct):
    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=1 / MAX_REPETITION_PENALTY, le=MAX_REPETITION_PENALTY)] | None = None


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """As fields of `SamplingParams`. A bad one fails the start, or every request would be blamed for it."""
    config = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    try:
        defaults = msgspec.convert(config, _Defaults, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is not valid: {error}") from None
    return {name: value for name, value in msgspec.structs.asdict(defaults).items() if value is not None}


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    return replace(params, **{name: value for name, value in defaults.items() if getattr(params, name) is None})
