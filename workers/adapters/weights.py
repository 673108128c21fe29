"""Reads peft's adapter_model.safetensors into pairs of matrices under the model's own names, and digests them.

Every rank reads and checks the whole file, so the digest and the verdict on a tensor do not depend on the TP size. The
digest enters the names of stored pages: docs/internals/format.md gives its recipe, and a change strands those pages.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import torch
from blake3 import blake3
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.adapters.layers import LoraLayers
from spillover.workers.adapters.peft_config import PeftConfig, quoted
from spillover.workers.loading.weight_files import WeightFiles
from spillover.workers.loading.wrappers import UNUSED_TOWER

MAX_RANK = 512  # when --max-lora-rank sets no limit
# transformers' parameters, in the order in which peft wraps them. Experts with no gate have `up_proj`.
FUSED_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")

_FILE_NAME = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?:(?P<of_linear>[AB])\.weight|embedding_(?P<of_embedding>[AB]))")
_WRAPPED = ".base_layer"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_KNOWN_EXPERT_LAYOUT = (0, 22)  # Some earlier releases of peft exchange the roles of A and B for fused experts.

Pair = tuple[Tensor, Tensor]  # A [rank, in], and B [out, rank] times the scale


@dataclass(frozen=True)
class AdapterReader:
    adapters: LoraLayers
    rename: Callable[[str], str]  # the family's
    dtype: torch.dtype
    max_rank: int | None

    def read(self, folder: Path) -> tuple[str, dict[str, Pair]]:
        """The adapter's digest, and its pairs by the names of their targets. Raises ConfigError to refuse it."""
        config, path = PeftConfig(folder), folder / _FILE_NAME
        if not path.is_file():
            is_pickled = (folder / "adapter_model.bin").exists()
            pickled = "; adapter_model.bin is a pickle, which can run code" if is_pickled else ""
            raise ConfigError(f"{folder} has no {_FILE_NAME}{pickled}")
        pairs: dict[str, Pair] = {}
        with closing(WeightFiles([path])) as files:
            file = _AdapterFile(files)
            for key, (is_fused, names) in sorted(self._list_pairs(file, config).items()):
                for name, pair in self._read_pair(file, config, key, is_fused, names):
                    if pairs.setdefault(name, pair) is not pair:
                        raise ConfigError(f"the adapter has the layer {quoted(key)} under two names")
        if not pairs:
            raise ConfigError(f"{path} holds no LoRA matrices")
        return file.hasher.hexdigest(), pairs

    def _list_pairs(self, file: "_AdapterFile", config: PeftConfig) -> dict[str, tuple[bool, dict[str, str]]]:
        """By peft's key: whether the pair is of fused experts, and the stored names of A and B."""
        found: dict[str, tuple[bool, dict[str, str]]] = {}
        for stored in file.entries:
            if self.rename(stored.removeprefix(_PREFIX)).startswith(UNUSED_TOWER):  # Text never passes through it.
                continue
            if (match := _MATRIX.fullmatch(stored.removeprefix(_PREFIX))) is None:
                self._check_copy(file, stored)
                continue
            key, is_fused = _key_of(match["module"], config)
            names = found.setdefault(key, (is_fused, {}))[1]
            if names.setdefault(match["of_linear"] or match["of_embedding"], stored) != stored:
                raise ConfigError(f"the adapter has the layer {quoted(key)} under two names")
        for _, names in found.values():
            if len(names) == 1:
                raise ConfigError(f"the adapter has {quoted(*names.values())}, but not the other matrix of its pair")
        return found

    def _read_pair(
        self, file: "_AdapterFile", config: PeftConfig, key: str, is_fused: bool, stored: dict[str, str]
    ) -> Iterator[tuple[str, Pair]]:
        """Fused experts hold a pair for each expert."""
        if not (names := self._expert_names(key) if is_fused else self._layer_names(key)):
            raise _has_no_layer(stored["A"])
        config.check_targets(key)
        rank, scale = config.rank_and_scale(key)
        if rank > (self.max_rank or MAX_RANK):
            limit = f"--max-lora-rank {self.max_rank}" if self.max_rank else f"the limit of {MAX_RANK}"
            raise ConfigError(f"the adapter's layer {quoted(key)} has rank {rank}, which is over {limit}")
        width, depth = self.adapters.targets[names[0]][0][1].shape
        shapes, stacked = (file.shape(stored["A"]), file.shape(stored["B"])), len(names) * rank
        is_exchanged = is_fused and width != depth and shapes == ((stacked, width), (depth, stacked))
        if shapes != ((stacked, depth), (width, stacked)) and not is_exchanged:
            raise ConfigError(
                f"the adapter's A and B for {quoted(key)} are {list(shapes[0])} and {list(shapes[1])}, but this model "
                f"and rank {rank} need {[stacked, depth]} and {[width, stacked]}; it may be for another model, or for "
                "one with added vocabulary"
            )
        if is_fused and width == depth and config.version < _KNOWN_EXPERT_LAYOUT:
            raise ConfigError(
                f"the experts' {quoted(key)} is square, so its shape does not show how a peft before 0.22 laid it out"
            )
        a, b = file.read_pair(key, scale, stored["A"], stored["B"])
        a, b = a.to(self.dtype), (b.float() * scale).to(self.dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            dtype = str(self.dtype).removeprefix("torch.")
            raise ConfigError(f"the adapter's layer {quoted(key)} has values that are not finite in {dtype}")
        # peft stacks A by expert and then by rank, but B by rank and then by expert.
        for name, one_a, one_b in zip(names, a.split(rank), b.unflatten(1, (rank, -1)).unbind(2), strict=True):
            yield name, ((one_b.T, one_a.T) if is_exchanged else (one_a, one_b))

    def _layer_names(self, key: str) -> list[str]:
        return [name for name in self._our_names(key.removesuffix(".weight")) if name in self.adapters.targets][:1]

    def _expert_names(self, key: str) -> list[str]:
        for name in self._our_names(key):
            experts, _, parameter = name.rpartition(".")
            names = (f"{experts}.{expert}.{parameter}" for expert in count())
            if found := list(takewhile(self.adapters.targets.__contains__, names)):
                return found
        return []

    def _our_names(self, module: str) -> list[str]:
        """The names that a layer may have here. An adapter that was trained with no LM head lacks `model.`."""
        return [self.rename(f"{root}{module}.weight").removesuffix(".weight") for root in ("", "model.")]

    def _check_copy(self, file: "_AdapterFile", stored: str) -> None:
        """peft saves the base embeddings with an adapter that targets them. Such a copy must change nothing."""
        names = self._our_names(stored.removeprefix(_PREFIX).removesuffix(".weight").removesuffix(_WRAPPED))
        bases = self.adapters.base_weights
        if stored.endswith(".bias"):
            raise ConfigError(f"the adapter has {quoted(stored)}; trained biases are not supported")
        if not stored.endswith(".weight") or (base := next(filter(None, map(bases.get, names)), None)) is None:
            raise _has_no_layer(stored)
        if (shape := file.shape(stored)) != base.shape:
            raise ConfigError(
                f"the adapter's {quoted(stored)} is {list(shape)}, but the model's is {list(base.shape)}; "
                "added vocabulary is not supported"
            )
        if not any(map(base.equals, _exact_forms(file.read(stored)))):
            raise ConfigError(
                f"the adapter's {quoted(stored)} differs from the model's; trained embeddings are not supported"
            )


class _AdapterFile:
    def __init__(self, files: WeightFiles) -> None:
        self.entries = files.files[0].tensors
        self.hasher = blake3()
        self._files = files

    def shape(self, name: str) -> tuple[int, int]:
        """As a matrix. A convolution that embeds patches is a linear layer on each patch's values."""
        first, *rest = self.entries[name].shape or (0,)
        return first, math.prod(rest)

    def read(self, name: str) -> Tensor:
        entry, file = self.entries[name], self._files.files[0]
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            raise ConfigError(f"the adapter's {quoted(name)} is {quoted(entry.dtype)}, not one of {', '.join(_DTYPES)}")
        if entry.size_bytes != math.prod(entry.shape) * dtype.itemsize:
            raise ConfigError(f"{file.path} is not a whole safetensors file: {quoted(name)} is not its shape's size")
        data = torch.empty(entry.size_bytes, dtype=torch.uint8)
        self._files.read(file, file.block_starts(entry), data.numpy().data)
        return data.view(dtype).view(self.shape(name))

    def read_pair(self, key: str, scale: float, *names: str) -> list[Tensor]:
        """Adds the pair to the digest, from the very bytes that are returned."""
        kinds = [each for name in names for each in (self.entries[name].dtype, self.entries[name].shape)]
        self.hasher.update(json.dumps([key, scale.hex(), *kinds], separators=(",", ":")).encode())
        tensors = [self.read(name) for name in names]
        for tensor in tensors:
            self.hasher.update(tensor.view(torch.uint8).numpy().data)
        return tensors


def _key_of(wrapper: str, config: PeftConfig) -> tuple[str, bool]:
    """The name by which peft knows a pair's layer, and whether that is a parameter of fused experts.

    peft wraps a module once for each of its `target_parameters`, and a tensor's name shows only how deep it lies.
    """
    module = wrapper.replace(_WRAPPED, "")
    is_fused = module.endswith(".experts")
    keys = [f"{module}.{parameter}" for parameter in (FUSED_EXPERTS if is_fused else ["weight"])]
    outermost_first = [key for key in reversed(keys) if config.targets_parameter(key)]
    depth = wrapper.count(_WRAPPED)
    return (outermost_first[depth], is_fused) if depth < len(outermost_first) else (wrapper, False)


def _exact_forms(saved: Tensor) -> Iterator[Tensor]:
    """The tensor in each dtype that holds it exactly. QLoRA rounds embeddings to 16 bits, and then widens them."""
    return (form for dtype in _DTYPES.values() if torch.equal((form := saved.to(dtype)).to(saved.dtype), saved))


def _has_no_layer(stored: str) -> ConfigError:
    return ConfigError(
        f"the adapter has the tensor {quoted(stored)}, which no layer of this model takes; "
        "it may be for another model, or hold more than LoRA"
    )
