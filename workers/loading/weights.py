"""The two sources of a rank's weights: its slices of a checkpoint, and random values for `--load-format dummy`."""

import logging
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.loading.families import SUPPORTED
from spillover.workers.loading.weight_files import BLOCK_BYTES, WeightFile, WeightFiles

_ALL = slice(None)
_PLAIN_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_PART = re.compile(r"(?:model\.)?(layers\.\d+|[^.]*)")  # a layer, an embedding, a norm, a head or a vision tower
_ROPE_TABLE = re.compile(r"rotary(_pos)?_emb\.")

logger = logging.getLogger("spillover")


class CheckpointWeights:
    def __init__(self, files: WeightFiles, rename: Callable[[str], str] = lambda name: name) -> None:
        """Tensors are asked for by the names that `rename` gives them, and errors give their stored names."""
        self._files = files
        self._homes: dict[str, tuple[WeightFile, str]] = {}
        for file in files.files:
            for stored in file.tensors:
                if (name := rename(stored)) in self._homes and (other := self._homes[name][1]) != stored:
                    raise ConfigError(f"the checkpoint has one tensor under two names, {other!r} and {stored!r}")
                self._homes[name] = file, stored
        self._is_bare = "embed_tokens.weight" in self._homes  # Embedding models have no `model.` prefix.
        # Older checkpoints store RoPE's tables. They are computed from the config, so they may go unread.
        self._unread = {name for name in self._homes if not _ROPE_TABLE.search(name)}
        self._parts_in_use = {"lm_head"}  # A tied head is in use even if none of it is stored.

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this optional tensor."""
        return self._key(name) in self._homes

    def read(self, name: str, shape: tuple[int, ...], part: slice = _ALL, dim: int = 0) -> Tensor:
        """Reads slice `part` along `dim` of a tensor whose full shape must be `shape`, in its stored dtype."""
        if (key := self._key(name)) not in self._homes:
            raise ConfigError(f"the checkpoint has no tensor {key}")
        file, name = self._homes[key]
        entry = file.tensors[name]
        if (dtype := _PLAIN_DTYPES.get(entry.dtype)) is None:  # Quantised values are wrong without their scales.
            raise ConfigError(f"{name} is {entry.dtype}, and a quantised checkpoint is not supported; {SUPPORTED}")
        if entry.shape != shape:
            raise ConfigError(f"{name} is {list(entry.shape)} in the checkpoint, but {list(shape)} in the config")
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if entry.size_bytes != shape[0] * row_bytes:
            raise ConfigError(f"{file.path} is not a whole safetensors file: {name} is not the size of its shape")
        self._unread.discard(key)
        self._parts_in_use.add(_part_of(key))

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

    def read_numbers(self, name: str) -> list[float]:
        """Reads a few scales or zero points, whatever their shape, rounded to float32."""
        file, stored = self._homes[self._key(name)]
        entry = file.tensors[stored]
        dtype = (_PLAIN_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8}).get(entry.dtype)
        if dtype is None or not 0 < entry.size_bytes == math.prod(entry.shape) * dtype.itemsize <= BLOCK_BYTES:
            raise ConfigError(f"{stored} is {entry.dtype} {list(entry.shape)}, which is not a list of a few numbers")
        data = torch.empty(entry.size_bytes, dtype=torch.uint8)
        self._files.read(file, file.block_starts(entry), data.numpy().data)
        return data.view(dtype).float().tolist()

    def allow_unread(self, names: Iterable[str]) -> None:
        """Exempts these tensors from `refuse_unread`."""
        self._unread.difference_update(map(self._key, names))

    def refuse_unread(self, num_layers: int) -> None:
        """Checks for tensors that the model never read. Call it on rank 0, which reads a part of every tensor in use.

        An unread tensor inside the decoder or a vision tower, such as a bias or a scale, would have changed the result,
        so it is an error. One outside them, such as a reward head or a multi-token prediction layer, is only a warning.
        """
        unread = {self._homes[key][1]: _part_of(key) for key in sorted(self._unread)}
        in_use = self._parts_in_use | {f"layers.{layer}" for layer in range(num_layers)}
        if within := [name for name, part in unread.items() if part in in_use or part.startswith("embed_")]:
            raise ConfigError(
                f"the checkpoint has {_listed(within)}, for which the model in its config.json has no place; "
                "check the config's `architectures` and biases"
            )
        if unread:
            logger.warning("the model leaves out the checkpoint's %s", _listed(list(unread)))

    def _key(self, name: str) -> str:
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


def respell(name: str, spellings: Mapping[str, str]) -> str:
    """Replaces runs of whole components in a tensor's dotted name, in the order given."""
    dotted = f".{name}."
    for theirs, ours in spellings.items():
        dotted = dotted.replace(f".{theirs}.", f".{ours}.")
    return dotted[1:-1]


def _part_of(name: str) -> str:
    match = _PART.match(name)
    assert match is not None
    return match[1]


def _listed(names: list[str]) -> str:
    return f"tensor {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
