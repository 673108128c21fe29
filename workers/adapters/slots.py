"""A rank's shard of an adapter in host memory, and the device's slots that hold such shards.

A shard is one flat tensor, with an index of where each layer's matrices lie in it and what their rank is. So filling a
slot takes two copies, and a kernel reads only what the slot's present adapter has.

The slots take no memory until an adapter is read, and grow to hold the largest rank that any has had in each layer.
Growing has two halves. `make_room` allocates while the adapter is read, when a failure can still be a refusal. `enable`
switches over between two steps; whether it does so depends only on the plans, so all ranks capture new graphs together.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import LORA_ENTRY_SIZE, LoraWeights
from spillover.units import format_size
from spillover.workers.adapters.layers import LoraLayer, LoraLayers
from spillover.workers.adapters.peft_config import quoted
from spillover.workers.adapters.weights import Pair

LoraRanks = Mapping[LoraLayer, int]  # an adapter's largest LoRA rank in each layer that it has


@dataclass(frozen=True)
class AdapterShard:
    values: Tensor
    index: Tensor  # int64 [entries, LORA_ENTRY_SIZE], with an entry for each part of each member of each layer
    ranks: LoraRanks


class AdapterSlots:
    def __init__(self, adapters: LoraLayers, kernels: TorchKernels, num_slots: int) -> None:
        self.budget_bytes = math.inf  # for all slots, and while they grow, for the old and the new together
        self.enabled: dict[LoraLayer, int] = {}  # the ranks that steps can use
        self._adapters = adapters
        self._kernels = kernels
        self._num_slots = num_slots
        self._room: dict[LoraLayer, int] = {}  # the ranks that fit `_largest`
        self._values = self._largest = torch.empty(num_slots, 0, dtype=kernels.dtype, device=kernels.device)
        self._index: Tensor | None = None
        self._sizes: dict[int, int] = {}  # by slot, of the shard that it holds

    @property
    def size_bytes(self) -> int:
        return self._values.nbytes + (0 if self._largest is self._values else self._largest.nbytes)

    def shard(self, pairs: Mapping[str, Pair]) -> AdapterShard:
        """Cuts out and packs this rank's part of an adapter. On a GPU the result is pinned."""
        index = np.zeros((self._num_entries, LORA_ENTRY_SIZE), np.int64)
        pieces, size = [], 0
        ranks: dict[LoraLayer, int] = {}
        for name, (a, b) in pairs.items():
            for layer, target in self._adapters.targets[name]:
                entry = self._spans[layer].start + target.member * len(layer.widths) + target.part
                if index[entry].any():
                    raise ConfigError(f"the adapter has the layer {quoted(name)} both fused and on its own")
                index[entry] = size, len(a), sum(layer.widths[: target.part]), layer.widths[target.part]
                pieces.append(self._kernels.pack_lora(*target.cut(a, b)))
                size += len(pieces[-1])
                ranks[layer] = max(ranks.get(layer, 0), len(a))
        is_pinned = self._kernels.device.type == "cuda"
        values = torch.cat(pieces, out=torch.empty(size, dtype=self._kernels.dtype, pin_memory=is_pinned))
        return AdapterShard(values, torch.from_numpy(index).pin_memory() if is_pinned else torch.tensor(index), ranks)

    def make_room(self, ranks: LoraRanks) -> None:
        """Allocates what `enable` will need for these ranks, or raises ConfigError. Steps may run meanwhile."""
        room = _widest(self._room, ranks)
        capacity = sum(
            layer.num_members * self._kernels.lora_size(rank, layer.depth, width)
            for layer, rank in room.items()
            for width in layer.widths
        )
        if capacity > self._largest.shape[1]:
            self._largest = self._allocate(capacity)
        if self._index is None:
            shape = (self._num_slots, self._num_entries, LORA_ENTRY_SIZE)
            self._index = torch.zeros(shape, dtype=torch.int64, device=self._kernels.device)
        self._room = room

    def enable(self, ranks: LoraRanks) -> bool:
        """Lets steps use these ranks. True if that changed the layers' kernel calls, which graphs have captured."""
        if (enabled := _widest(self.enabled, ranks)) == self.enabled:
            return False
        assert self._index is not None
        if (values := self._largest) is not self._values:
            for slot, size in self._sizes.items():
                values[slot, :size] = self._values[slot, :size]
        self.enabled, self._values = enabled, values
        for layer, rank in enabled.items():
            index = self._index[:, self._spans[layer]].unflatten(1, (layer.num_members, -1))
            layer.weights = LoraWeights(values, index, layer.depth, layer.widths, rank)
        return True

    def fill(self, slot: int, shard: AdapterShard) -> None:
        """Copies on the steps' own stream, and so after every step that read the slot's last adapter."""
        assert self._index is not None
        self._sizes[slot] = len(shard.values)
        self._values[slot, : len(shard.values)].copy_(shard.values, non_blocking=True)
        self._index[slot].copy_(shard.index, non_blocking=True)

    @cached_property
    def _spans(self) -> dict[LoraLayer, slice]:
        """Each layer's entries in an index."""
        layers = self._adapters.layers
        starts: Sequence[int] = [0, *accumulate(layer.num_members * len(layer.widths) for layer in layers)]
        return {layer: slice(starts[number], starts[number + 1]) for number, layer in enumerate(layers)}

    @property
    def _num_entries(self) -> int:
        return sum(layer.num_members * len(layer.widths) for layer in self._adapters.layers)

    def _allocate(self, capacity: int) -> Tensor:
        slot_bytes, free_bytes = capacity * self._kernels.dtype.itemsize, self.budget_bytes - self.size_bytes
        if self._num_slots * slot_bytes > free_bytes:
            cause = f"the {format_size(max(0, int(free_bytes)))} that the GPU can spare"
        else:
            try:
                return self._kernels.empty_weights(self._num_slots, capacity)
            except (torch.OutOfMemoryError, MemoryError):
                cause = "the device's free memory"
        raise ConfigError(
            f"{self._num_slots} adapter slots of {format_size(slot_bytes)} do not fit {cause}; lower "
            "--max-loras-per-batch or --mem-fraction-static, or start with a --max-lora-rank that fits, which reserves "
            "slots for all layers but routed experts"
        )


def _widest(first: LoraRanks, second: LoraRanks) -> dict[LoraLayer, int]:
    return {layer: max(first.get(layer, 0), second.get(layer, 0)) for layer in {**first, **second}}
