"""Reads a model's config into a `ModelSpec`, and builds one rank's model. Both dispatch to the family's module."""

from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import torch

from spillover.errors import ConfigError
from spillover.workers.loading.checkpoint import read_json
from spillover.workers.loading.families import SUPPORTED, family_of
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.models.rope import context_length, merge_rope_keys
from spillover.workers.models.spec import ModelSpec, refuse_unapplied

_TRAINED_LENGTH = "original_max_position_embeddings"
_QUIET = {"ignore_keys_at_rope_validation": {"attn_factor"}}  # or transformers warns of an unknown key


def read_spec(folder: Path) -> ModelSpec:
    from transformers import CONFIG_MAPPING  # It knows each family's defaults, and both spellings of RoPE.

    raw = read_json(folder / "config.json")
    family = family_of(raw, folder, str(folder))
    try:
        config: Any = CONFIG_MAPPING[family].from_dict(merge_rope_keys(raw) | {"model_type": family} | _QUIET)
        architecture = _module(family).describe(config)
        length = context_length(architecture.rope, config.max_position_embeddings)
        # Qwen's 1M models go past this by dual chunk attention, which we do not have.
        length = min(length, (raw.get("dual_chunk_attention_config") or {}).get(_TRAINED_LENGTH, length))
        refuse_unapplied(raw, architecture, length)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{folder / 'config.json'} is not a valid {family} config: {error}") from None
    eos_token_ids = _end_tokens(config.eos_token_id, folder / "config.json")
    if (path := folder / "generation_config.json").exists():
        eos_token_ids |= _end_tokens(read_json(path).get("eos_token_id"), path)
    if (dtype := config.dtype or torch.float32) not in (torch.float32, torch.float16, torch.bfloat16):
        raise ConfigError(f"the model's dtype {str(dtype).removeprefix('torch.')} is not supported; {SUPPORTED}")
    return ModelSpec(architecture, length, dtype, eos_token_ids)


def build_model(shard: Shard, context_length: int) -> Decoder:
    return Decoder(shard, context_length, _module(shard.architecture.family).block)


def _module(family: str) -> Any:
    return import_module(f"{__package__}.{family}")


def _end_tokens(value: object, source: Path) -> frozenset[int]:
    listed = value if isinstance(value, list) else [] if value is None else [value]
    try:
        return msgspec.convert(listed, frozenset[int], strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"{source}: eos_token_id must be a token id or a list of them, not {value!r}") from None
