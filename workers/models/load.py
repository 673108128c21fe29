"""Reads a model's config into a `ModelSpec`, and builds one rank's model. Both dispatch to the family's module."""

import json
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import torch

from spillover.errors import ConfigError
from spillover.process import heap
from spillover.workers.images.formats import ImageFormat
from spillover.workers.loading.checkpoint import read_json
from spillover.workers.loading.families import TEXT_ONLY, family_of, is_text_only, module_name
from spillover.workers.loading.memo import Memo
from spillover.workers.loading.overrides import OPTION, Overrides, each_left_out, is_scaling, overridden
from spillover.workers.loading.wrappers import decoder_config, decoder_name
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, Decoder
from spillover.workers.models.rope import MROPE_KEYS, context_length, merge_rope_keys
from spillover.workers.models.spec import ModelSpec, refuse_unapplied

_TRAINED_LENGTH = "original_max_position_embeddings"
_QUIET = {"ignore_keys_at_rope_validation": {"attn_factor", *MROPE_KEYS}}  # or transformers warns of an unknown key
_NOT_OF_DECODER = ("architectures", "model_type", "text_config", "vision_config")
_SOURCES = ("models", "images", "loading")  # the folders whose code reads a config


def recall_spec(folder: Path, overrides: Overrides | None = None) -> ModelSpec:
    """What `read_spec` gives, but from an earlier start's memo if there is one, and then without transformers."""
    workers = Path(__file__).parent.parent
    sources = (path for name in _SOURCES for path in (workers / name).rglob("*.py"))
    memo = Memo("spec", folder, sources, json.dumps(overrides or {}, sort_keys=True))
    decoder = msgspec.msgpack.Decoder(ModelSpec, dec_hook=lambda _, name: getattr(torch, name))
    if saved := memo.read():
        return decoder.decode(saved)
    spec = read_spec(folder, overrides)
    # A config may give a value of another type than its field's. Decoding would change it, and with it page names.
    with suppress(msgspec.ValidationError, OverflowError):
        saved = msgspec.msgpack.encode(spec, enc_hook=lambda dtype: str(dtype).removeprefix("torch."))
        if repr(replace(decoder.decode(saved), eos_token_ids=spec.eos_token_ids)) == repr(spec):
            memo.write(saved)
    return spec


def read_spec(folder: Path, overrides: Overrides | None = None) -> ModelSpec:
    """Overrides reach page names through the spec's architecture, just as the same edit of config.json would."""
    raw = read_json(folder / "config.json")
    if not overrides:
        return _spec_of(raw, folder)
    config = overridden(raw, overrides)
    try:
        spec = _spec_of(config, folder)
    except ConfigError as error:
        raise ConfigError(f"with {OPTION}, {error}") from None
    _refuse_idle_overrides(raw, overrides, spec, folder)
    return spec


def _refuse_idle_overrides(raw: dict[str, Any], overrides: Overrides, spec: ModelSpec, folder: Path) -> None:
    """transformers takes any key, so a misspelt or misplaced one shows only in that the model is the same without it.

    Beside a key that has an effect, another may repeat what is so anyway, as published launch lines do.
    """

    def is_same_with(fewer: Overrides) -> bool:
        with suppress(ConfigError):
            return _spec_of(overridden(raw, fewer), folder) == spec
        return False

    facts = {
        "model_type": spec.architecture.family,
        "max_position_embeddings": spec.context_length,
        "rope_theta": spec.architecture.rope["theta"],
    }
    for path, value, others in each_left_out(overrides):
        *outer, key = path
        stated = raw.get(outer[0]) if outer else raw
        is_so = any(isinstance(each, dict) and key in each and each[key] == value for each in (facts, stated))
        if not (is_so or is_scaling(path)) and is_same_with(others):
            hint = "; this model has it in text_config" if not outer and key in (raw.get("text_config") or {}) else ""
            raise ConfigError(f"{OPTION}: {'.'.join(path)} would have no effect on this model{hint}")
    if is_same_with({}):
        raise ConfigError(f"{OPTION} would have no effect, as the model's config.json says the same; leave it out")


def _spec_of(raw: dict[str, Any], folder: Path) -> ModelSpec:
    raw = deepcopy(raw)  # transformers changes what it parses.
    family = family_of(raw, str(folder))
    module = _module(family)
    takes_images = hasattr(module, "image_format")
    try:
        raw |= {"model_type": family}
        wrapper = {}
        if is_text_only(raw):
            wrapper, raw = raw, merge_rope_keys(decoder_config(raw), raw)
        if hasattr(module, "adapt"):
            raw = module.adapt(raw)
        config = _parse(_nested(raw) if takes_images else merge_rope_keys(raw) | _QUIET)
        text = config.text_config if takes_images else config
        architecture = replace(module.describe(config), family=family)
        length = context_length(architecture.rope, text.max_position_embeddings, architecture.window_rope)
        # Qwen's 1M models go past this by dual chunk attention, which we do not have.
        length = min(length, (raw.get("dual_chunk_attention_config") or {}).get(_TRAINED_LENGTH, length))
        for level in (wrapper, raw, raw.get("text_config") or {}):
            refuse_unapplied(level, architecture, length)
        image_format = module.image_format(config, folder) if takes_images else None
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{folder / 'config.json'} is not a valid {family} config: {error}") from None
    if length < 1:
        raise ConfigError(f"the model's context has {length} tokens; check its max_position_embeddings")
    eos_token_ids = _token_ids(_end_token_of(config, text), folder / "config.json", "eos_token_id")
    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    eos_token_ids |= _token_ids(generation.get("eos_token_id"), path, "eos_token_id")
    listed = _token_ids(generation.get("suppress_tokens"), path, "suppress_tokens")
    suppressed = tuple(sorted(token for token in listed if 0 <= token < architecture.vocab_size))
    if (dtype := config.dtype or text.dtype or torch.float32) not in (torch.float32, torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        raise ConfigError(f"the model's dtype {name} is not supported; supported: float32, float16, bfloat16")
    return ModelSpec(architecture, length, dtype, eos_token_ids, image_format, suppressed)


def build_model(shard: Shard, context_length: int, image_format: ImageFormat | None = None) -> Decoder:
    module = _module(shard.architecture.family)
    encoder = None if image_format is None else module.image_encoder(shard, image_format)

    def block(shard: Shard, layer: int) -> Block:
        if shard.scheme is not None:
            heap.trim()  # Packing frees several times what it keeps, and malloc reuses the holes badly.
        built: Block = module.block(shard, layer)
        return built

    return Decoder(shard, context_length, block, encoder)


def renamer(family: str) -> Callable[[str], str]:
    """The function that turns the name of a checkpoint's tensor, or an adapter's, into the one that the model reads."""
    rename: Callable[[str], str] = getattr(_module(family), "rename", lambda name: name)
    return (lambda name: rename(decoder_name(name))) if family in TEXT_ONLY.values() else rename


def _module(family: str) -> Any:
    return import_module(f"{__package__}.{module_name(family)}")


def _parse(raw: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING  # It knows each family's defaults.

    return CONFIG_MAPPING[raw["model_type"]].from_dict(raw)


def _nested(raw: dict[str, Any]) -> dict[str, Any]:
    """Gathers the decoder's settings in `text_config`. Older configs have them at the top level, and some at both."""
    text = raw.get("text_config") or {key: value for key, value in raw.items() if key not in _NOT_OF_DECODER}
    is_tied = bool(raw.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    outer = {key: value for key, value in raw.items() if not key.startswith("rope_")}
    return outer | {"text_config": merge_rope_keys(text, raw) | {"tie_word_embeddings": is_tied} | _QUIET}


def _end_token_of(config: Any, text: Any) -> object:
    """A vision model may name its end token at either level."""
    stated = getattr(config, "eos_token_id", None)
    return getattr(text, "eos_token_id", None) if stated is None else stated


def _token_ids(value: object, source: Path, key: str) -> frozenset[int]:
    listed = value if isinstance(value, list) else [] if value is None else [value]
    try:
        return msgspec.convert(listed, frozenset[int], strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"{source}: {key} must be a token id or a list of them, not {value!r}") from None
