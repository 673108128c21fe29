"""The two sources of a rank's weights: its slices of a checkpoint, and random values for `--load-format dummy`."""

import logging
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.loading.weight_files import BLOCK_BYTES, Entry, WeightFile, WeightFiles

ALL = slice(None)
PLAIN_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}

_DTYPES = PLAIN_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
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
        # Embedding models have no `model.` prefix.
        self._is_bare = any(name.startswith("embed_tokens.") for name in self._homes)
        # Older checkpoints store RoPE's tables. They are computed from the config, so they may go unread.
        self._unread = {name for name in self._homes if not _ROPE_TABLE.search(name)}
        self._parts_in_use = {"lm_head"}  # A tied head is in use even if none of it is stored.

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this optional tensor."""
        return self._key(name) in self._homes

    def entry(self, name: str) -> Entry:
        file, stored = self._home(name)
        return file.tensors[stored]

    def stored_name(self, name: str) -> str:
        return self._home(name)[1]

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        """Reads some rows of a tensor whose full shape must be `shape`, in its stored dtype."""
        if (dtype := self.entry(name).dtype) not in PLAIN_DTYPES:  # Quantised values are wrong without their scales.
            raise ConfigError(
                f"{self.stored_name(name)} is {dtype}, but the model's config does not say how it is quantised"
            )
        return self.read_as(PLAIN_DTYPES, name, shape, rows)

    def read_as(self, dtypes: Collection[str], name: str, shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        """Some rows of a tensor that must be stored in one of `dtypes`, which are spelled as in safetensors."""
        entry, stored = self.entry(name), self.stored_name(name)
        if entry.dtype not in dtypes:
            raise ConfigError(f"{stored} is {entry.dtype} in the checkpoint, but {' or '.join(dtypes)} in the config")
        if entry.shape != shape:
            raise ConfigError(f"{stored} is {list(entry.shape)} in the checkpoint, but {list(shape)} in the config")
        self.allow_unread([name])
        self._parts_in_use.add(_part_of(self._key(name)))
        return self._load(name, rows)

    def read_numbers(self, name: str) -> list[float]:
        """Reads a few scales or zero points, whatever their shape, rounded to float32."""
        entry, stored = self.entry(name), self.stored_name(name)
        if entry.dtype not in (*PLAIN_DTYPES, "F8_E4M3", "I8") or not 0 < entry.size_bytes <= BLOCK_BYTES:
            raise ConfigError(f"{stored} is {entry.dtype} {list(entry.shape)}, which is not a list of a few numbers")
        return self._load(name).float().flatten().tolist()

    def allow_unread(self, names: Iterable[str]) -> None:
        """Exempts these tensors from `refuse_unread`."""
        self._unread.difference_update(map(self._key, names))

    def allow_unread_within(self, module: str) -> None:
        self.allow_unread([name for name in self._unread if name.startswith(f"{self._key(module)}.")])

    def allow_unread_if_zero(self, name: str) -> None:
        if self._key(name) in self._unread and self.entry(name).dtype in _DTYPES and not self._load(name).float().any():
            self.allow_unread([name])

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

    def _load(self, name: str, part: slice = ALL) -> Tensor:
        file, stored = self._home(name)
        entry = file.tensors[stored]
        dtype, (num_rows, *row_shape) = _DTYPES[entry.dtype], entry.shape or (1,)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if entry.size_bytes != num_rows * row_bytes:
            raise ConfigError(f"{file.path} is not a whole safetensors file: {stored} is not the size of its shape")
        rows = range(num_rows)[part]
        start, end = rows.start * row_bytes, rows.stop * row_bytes
        first, last = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        skipped = first * BLOCK_BYTES
        blocks = torch.empty(min(last * BLOCK_BYTES, entry.size_bytes) - skipped, dtype=torch.uint8)
        self._files.read(file, file.block_starts(entry)[first:last], blocks.numpy().data)
        tensor = blocks[start - skipped : end - skipped].view(dtype)
        return _apart(tensor.view((len(rows), *row_shape) if entry.shape else ()), blocks)

    def _home(self, name: str) -> tuple[WeightFile, str]:
        if (key := self._key(name)) not in self._homes:
            raise ConfigError(f"the checkpoint has no tensor {key}")
        return self._homes[key]

    def _key(self, name: str) -> str:
        return name.removeprefix("model.") if self._is_bare else name


class RandomWeights:
    """Each tensor is drawn whole from the seed and its name, so every TP size gets the same model."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def allow_unread_within(self, module: str) -> None:
        """It has no tensor that could go unread."""

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        tensor = 1 + noise / 10 if "norm" in name else noise * shape[-1] ** -0.5
        return tensor[rows].to(torch.bfloat16).contiguous()


def respell(name: str, spellings: Mapping[str, str]) -> str:
    """Replaces runs of whole components in a tensor's dotted name, in the order given."""
    dotted = f".{name}."
    for theirs, ours in spellings.items():
        dotted = dotted.replace(f".{theirs}.", f".{ours}.")
    return dotted[1:-1]


def _apart(part: Tensor, whole: Tensor) -> Tensor:
    """A copy of `part`, if it would otherwise keep the rest of `whole` in memory."""
    return part if part.nbytes == whole.nbytes else part.clone(memory_format=torch.contiguous_format)


def _part_of(name: str) -> str:
    match = _PART.match(name)
    assert match is not None
    return match[1]


def _listed(names: list[str]) -> str:
    return f"tensor {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
