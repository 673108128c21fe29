"""Finds a model's files, on disk or on the hub, and reads its JSON files. It imports no torch."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from spillover.errors import ConfigError
from spillover.workers.config import ReplicaConfig
from spillover.workers.loading.families import family_of
from spillover.workers.loading.overrides import Overrides, overridden
from spillover.workers.loading.schemes.config import QuantizationConfig
from spillover.workers.loading.schemes.methods import SETTINGS_FILES, parse_quantization_config

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]  # configs, chat templates, the tokenizer and the processor
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def locate(model: str, revision: str = "main", *, weights: bool, overrides: Overrides | None = None) -> Path:
    """The model's folder. A model that cannot be served is refused before its weights are downloaded."""
    is_local = os.path.isdir(os.path.expanduser(model))
    folder = Path(model).expanduser() if is_local else _download(model, revision, SMALL_FILES)
    config = read_json(folder / "config.json")
    family_of(overridden(config, overrides or {}), model)
    read_quantization_config(config, folder)
    if (named := config.get("transformers_weights")) not in (None, _WHOLE, _INDEX):
        raise ConfigError(f"the model's transformers_weights {named!r} is not supported; name its file {_WHOLE}")
    if weights:
        try:
            weight_files(folder)
        except ConfigError:
            if is_local:
                raise
            patterns = [glob.escape(name) for name in (_WHOLE, *_shard_names(folder))]
            weight_files(_download(model, folder.name, patterns))  # By commit, as the branch may have moved.
    return folder


def locate_model(config: ReplicaConfig, *, weights: bool) -> Path:
    """Like `locate`, for the model as the config's overrides make it."""
    return locate(config.model, config.revision, weights=weights, overrides=config.model_overrides)


def locate_tokenizer(config: ReplicaConfig, model_folder: Path) -> Path:
    """The tokenizer's folder: `--tokenizer-path`, or else the model's."""
    if (path := config.tokenizer_path) is None:
        return model_folder
    revision = config.revision if path == config.model else "main"
    return _folder_or_download(path, revision, SMALL_FILES, "--tokenizer-path")


def with_folders(config: ReplicaConfig) -> ReplicaConfig:
    """The config with folders in place of its hub names, unless the weights have yet to be downloaded."""
    folder = locate_model(config, weights=False)
    try:
        weight_files(folder)
    except ConfigError:
        return config
    tokenizer_path = config.tokenizer_path and str(locate_tokenizer(config, folder))
    return replace(config, model=str(folder), tokenizer_path=tokenizer_path)


def locate_adapter(path: str) -> Path:
    """The folder of a peft adapter."""
    return _folder_or_download(path, "main", _ADAPTER_FILES, "adapter")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} is not a JSON object")
    return value


def read_quantization_config(config: Mapping[str, Any], folder: Path) -> QuantizationConfig | None:
    """How the checkpoint is quantised, if it is. `config` is the content of its config.json."""
    files = {name: read_json(folder / name) for name in SETTINGS_FILES if (folder / name).exists()}
    return parse_quantization_config(config, files)


def weight_files(folder: Path) -> list[Path]:
    names = [_WHOLE] if (folder / _WHOLE).exists() else _shard_names(folder) or [_WHOLE]
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"{folder} has no {name}; only safetensors weights are supported")
    return [folder / name for name in names]


def _shard_names(folder: Path) -> list[str]:
    shards = read_json(folder / _INDEX).get("weight_map", {}) if (folder / _INDEX).exists() else {}
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ConfigError(f"the weight_map of {folder / _INDEX} does not map tensors to file names")
    return sorted(set(shards.values()))


def _folder_or_download(path: str, revision: str, patterns: list[str], what: str) -> Path:
    is_local = os.path.isdir(os.path.expanduser(path))
    return Path(path).expanduser() if is_local else _download(path, revision, patterns, what)


def _download(model: str, revision: str, patterns: list[str], what: str = "model") -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class LateBar(tqdm):
        """A progress bar that appears only if the download takes over two seconds."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})  # type: ignore[no-untyped-call]

    if model.startswith((".", "/", "~")):
        raise ConfigError(f"{what} {model!r} is not a folder")
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except errors.HFValidationError:
        raise ConfigError(f"{what} {model!r} is neither a folder nor a hub name such as owner/model") from None
    except errors.GatedRepoError:
        raise ConfigError(f"{what} {model!r} is gated: ask for access on its hub page, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{what} {model!r} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(f"{what} {model!r} is not a folder, and is not on the hub or needs HF_TOKEN") from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise ConfigError(f"{what} {model!r} is not a folder, and could not be downloaded: {cause[0]}") from None
