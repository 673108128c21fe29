"""The two sources of a rank's weights: its slices of a checkpoint, and random values for `--load-format dummy`."""

import logging
import math
import re
import zlib

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.loading.families import SUPPORTED
from spillover.workers.loading.weight_files import BLOCK_BYTES, WeightFiles

_ALL = slice(None)
_PLAIN_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_IN_DECODER = re.compile(r"(model\.)?(layers\.(?P<layer>\d+)|embed_\w+|norm)\.|lm_head\.")

logger = logging.getLogger("spillover")


class CheckpointWeights:
    def __init__(self, files: WeightFiles) -> None:
        self._files = files
        self._homes = {name: file for file in files.files for name in file.tensors}
        self._is_bare = "embed_tokens.weight" in self._homes  # Embedding models have no `model.` prefix.
        # Older checkpoints store RoPE's tables. They are computed from the config, so they may go unread.
        self._unread = {name for name in self._homes if "rotary_emb." not in name}

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this optional tensor."""
        return self._stored_name(name) in self._homes

    def read(self, name: str, shape: tuple[int, ...], part: slice = _ALL, dim: int = 0) -> Tensor:
        """Reads slice `part` along `dim` of a tensor whose full shape must be `shape`, in its stored dtype."""
        if (file := self._homes.get(name := self._stored_name(name))) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        entry = file.tensors[name]
        if (dtype := _PLAIN_DTYPES.get(entry.dtype)) is None:  # Quantised values are wrong without their scales.
            raise ConfigError(f"{name} is {entry.dtype}, and a quantised checkpoint is not supported; {SUPPORTED}")
        if entry.shape != shape:
            raise ConfigError(f"{name} is {list(entry.shape)} in the checkpoint, but {list(shape)} in the config")
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if entry.size_bytes != shape[0] * row_bytes:
            raise ConfigError(f"{file.path} is not a whole safetensors file: {name} is not the size of its shape")
        self._unread.discard(name)

        # Only a slice of the first dimension is contiguous in the file. For any other, read it all and then slice.
        rows = range(shape[0])[part if dim == 0 else _ALL]
        start, end = rows.start * row_bytes, rows.stop * row_bytes
        first, last = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        skipped = first * BLOCK_BYTES
        blocks = torch.empty(min(last * BLOCK_BYTES, entry.size_bytes) - skipped, dtype=torch.uint8)
        self._files.read(file, file.block_starts(entry)[first:last], blocks.numpy().data)
        tensor = blocks[start - skipped : end - skipped].view(dtype).view(len(rows), *shape[1:])
        tensor = tensor[(_ALL,) * dim + (part,)] if dim else tensor
        return tensor if tensor.nbytes == blocks.nbytes else tensor.clone(memory_format=torch.contiguous_format)

    def refuse_unread(self, num_layers: int) -> None:
        """Checks for tensors that the model never read. Call it on rank 0, which reads a part of every tensor in use.

        An unread tensor inside the decoder, such as a bias or a scale, would have changed the result, so it is an
        error. One outside it, such as a reward head or a multi-token prediction layer, is only a warning.
        """
        unread = sorted(self._unread)
        matches = {name: match for name in unread if (match := _IN_DECODER.match(name))}
        if within := [name for name, match in matches.items() if int(match["layer"] or -1) < num_layers]:
            raise ConfigError(
                f"the checkpoint has {_listed(within)}, for which the model in its config.json has no place; "
                "check the config's `architectures` and biases"
            )
        if unread:
            logger.warning("the model leaves out the checkpoint's %s", _listed(unread))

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


def _listed(names: list[str]) -> str:
    return f"tensor {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
