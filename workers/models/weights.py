"""Where a rank's weights come from: its own slices of a checkpoint, or a seed."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.checkpoint import weight_files
from spillover.workers.models.families import SUPPORTED

_ALL = slice(None)
_PLAIN_DTYPES = ("F16", "BF16", "F32", "F64")


class Weights(Protocol):
    def has(self, name: str) -> bool:
        """Whether a tensor that a checkpoint may leave out is there."""

    def read(self, name: str, shape: tuple[int, ...], part: slice = _ALL, dim: int = 0) -> Tensor:
        """`part`, along `dim`, of a tensor that must have this shape. In the source's own dtype."""


class CheckpointWeights:
    def __init__(self, folder: Path) -> None:
        self._paths: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._paths.update(dict.fromkeys(file.keys(), path))
            except SafetensorError as error:
                raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None
        self._is_bare = "embed_tokens.weight" in self._paths  # Embedding models are saved without the `model.`.

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._paths

    def read(self, name: str, shape: tuple[int, ...], part: slice = _ALL, dim: int = 0) -> Tensor:
        if (name := self._stored_name(name)) not in self._paths:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        # Mapped afresh each time, and copied out, so that the file's pages do not stay resident.
        with safe_open(self._paths[name], "pt") as file:
            stored = file.get_slice(name)
            if (dtype := stored.get_dtype()) not in _PLAIN_DTYPES:  # It means nothing without its scales.
                raise ConfigError(f"{name} is {dtype}, and a quantised checkpoint is not supported; {SUPPORTED}")
            if tuple(stored.get_shape()) != shape:
                raise ConfigError(f"{name} is {stored.get_shape()} in the checkpoint, but {list(shape)} in the config")
            tensor: Tensor = stored[(_ALL,) * dim + (part,)]
            return tensor.clone(memory_format=torch.contiguous_format)

    def _stored_name(self, name: str) -> str:
        return name.removeprefix("model.") if self._is_bare else name


class RandomWeights:
    """Each tensor is drawn whole from the seed and its name, so every TP size gets the same model."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: slice = _ALL, dim: int = 0) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        tensor = 1 + noise / 10 if "norm" in name else noise * shape[-1] ** -0.5
        return tensor[(_ALL,) * dim + (part,)].to(torch.bfloat16).contiguous()
