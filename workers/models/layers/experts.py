"""An MoE layer's routed experts. A rank holds a slice of each one's intermediate width, and gives a partial sum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec
from spillover.kernels.quantized import (
    Part,
    Weight,
    are_alike,
    can_concatenate,
    columns_of,
    concatenate,
    shifted,
    stack,
)
from spillover.kernels.types import Update
from spillover.process import heap
from spillover.workers.adapters.layers import LoraLayer, Target
from spillover.workers.models.layers.basic import Shard

GATED = ("gate_proj", "up_proj", "down_proj")

_ReadRows = Callable[[Part], list[Weight]]


class ExpertStorage(NamedTuple):
    """How a family's checkpoints hold its experts."""

    matrices: Sequence[str] = GATED  # an expert's gate, if it has one, its up and its down, where they are apart
    has_biases: bool = False
    # As in gpt-oss: where gate and up are fused, their outputs take turns, and a plain stack is [experts, in, out].
    is_interleaved: bool = False


class RoutedExperts:
    def __init__(
        self,
        shard: Shard,
        name: str,
        storage: ExpertStorage = ExpertStorage(),  # noqa: B008, since a tuple cannot change
        spec: ExpertSpec = SWIGLU,
        hidden_size: int = 0,
    ) -> None:
        """`name` ends in `.experts`. Their input and output are the decoder's hidden state, unless sized."""
        moe = shard.architecture.mixture
        assert moe is not None
        stored = _Stored(
            shard, name, storage, moe.num_experts, moe.width, hidden_size or shard.architecture.hidden_size
        )
        gate_up, down, parts = stored.read_stacks()
        if shard.scheme is not None:
            heap.trim()  # Or the experts' separate matrices stay resident beside their stacks and the backend's copy.
        self._experts = shard.kernels.experts(gate_up, down, spec, stored.read_biases(parts))
        self._loras = stored.loras(parts)

    def partial_sum(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self._experts(x, chosen, weights, self._updates(chosen))

    def _updates(self, chosen: Tensor) -> list[Update]:
        if not (active := [lora for lora in self._loras if lora.is_active]):
            return []
        rows = active[0].group(chosen)
        return [partial(lora.add, rows=rows) for lora in self._loras]


@dataclass(frozen=True)
class _Stored:
    """One layer's experts in the checkpoint. A *part* is the share of an expert's width that this rank takes."""

    shard: Shard
    name: str
    storage: ExpertStorage
    count: int
    width: int
    hidden_size: int

    @property
    def _firsts(self) -> Sequence[str]:
        """The matrices before the activation."""
        return self.storage.matrices[:-1]

    @property
    def _fused(self) -> str:
        """transformers' name for a stack of them."""
        return "gate_up_proj" if len(self._firsts) == 2 else "up_proj"

    @property
    def _is_fused(self) -> bool:
        return self.shard.matrices.has(f"{self.name}.{self._fused}")

    def _rows_in_fused(self, part: Part) -> list[Part]:
        if self.storage.is_interleaved:
            return [(2 * torch.arange(self.width)[part] + turn).tolist() for turn in (0, 1)]
        return [shifted(part, index * self.width) for index in range(len(self._firsts))]

    def read_stacks(self) -> tuple[Weight, Weight, list[Part]]:
        """This rank's gate and up [experts, 2 * part, hidden], its down [experts, hidden, part], and the parts."""
        is_end_to_end = self.shard.matrices.has(f"{self.name}.{self._firsts[0]}")
        read = self._read_fused if self._is_fused else self._read_end_to_end if is_end_to_end else self._read_apart
        gate_ups, downs, parts = [], [], []
        for expert in range(self.count):
            down, read_gate_and_up = read(expert)
            parts.append(part := self.shard.inputs_of(down))
            downs.append(columns_of(down, part))
            if not can_concatenate(halves := read_gate_and_up(part)):
                raise ConfigError(
                    f"{self.name}.{expert} has its gate and up quantised in different ways, which is not supported"
                )
            gate_ups.append(concatenate(halves))
        if not (are_alike(gate_ups) and are_alike(downs)):
            raise ConfigError(f"{self.name} are not all quantised in the same way, which is not supported")
        return stack(gate_ups), stack(downs), parts

    # Each of these gives an expert's whole down, and a function that reads some rows of its gate and of its up.

    def _read_apart(self, expert: int) -> tuple[Weight, _ReadRows]:
        *firsts, down = (f"{self.name}.{expert}.{matrix}" for matrix in self.storage.matrices)
        whole = self.shard.matrices.read(down, (self.hidden_size, self.width))
        return whole, lambda rows: [self.shard.read_rows(each, (self.width, self.hidden_size), rows) for each in firsts]

    def _read_fused(self, expert: int) -> tuple[Weight, _ReadRows]:
        """As transformers holds them in memory."""
        both = self._read_member(self._fused, len(self._firsts) * self.width, self.hidden_size, expert)
        down = self._read_member("down_proj", self.hidden_size, self.width, expert)
        return down, lambda part: [both[rows] for rows in self._rows_in_fused(part)]

    def _read_member(self, parameter: str, num_outputs: int, num_inputs: int, expert: int) -> Weight:
        name, stored = f"{self.name}.{parameter}", self.shard.matrices
        if self.storage.is_interleaved and self.shard.weights.has(name):
            [member] = self.shard.weights.read(name, (self.count, num_inputs, num_outputs), slice(expert, expert + 1))
            return stored.convert(name, member.T.contiguous())
        return stored.read_expert(name, (self.count, num_outputs, num_inputs), expert)

    def _read_end_to_end(self, expert: int) -> tuple[Weight, _ReadRows]:
        """As in DBRX: each matrix holds all experts, and down's are transposed."""
        layers, convert = [f"{self.name}.{matrix}" for matrix in self.storage.matrices], self.shard.matrices.convert
        shape, ours = (self.count * self.width, self.hidden_size), slice(expert * self.width, (expert + 1) * self.width)
        gate, up, down = (self.shard.weights.read(layer, shape, ours) for layer in layers)
        return convert(layers[2], down.T), lambda rows: [convert(layers[0], gate[rows]), convert(layers[1], up[rows])]

    def read_biases(self, parts: Sequence[Part]) -> ExpertBiases | None:
        """Only rank 0 adds down's, since the ranks' outputs are summed."""
        if not self.storage.has_biases:
            return None
        read = self.shard.weights.read

        def apart(matrix: str, size: int) -> Tensor:
            return torch.stack([read(f"{self.name}.{expert}.{matrix}.bias", (size,)) for expert in range(self.count)])

        if self._is_fused:
            both = read(f"{self.name}.{self._fused}_bias", (self.count, len(self._firsts) * self.width))
            firsts = [both[:, rows] for rows in self._rows_in_fused(slice(0, self.width))]
            down = read(f"{self.name}.down_proj_bias", (self.count, self.hidden_size))
        else:
            firsts = [apart(matrix, self.width) for matrix in self._firsts]
            down = apart(self.storage.matrices[-1], self.hidden_size)
        ours = [torch.cat([each[expert, part] for each in firsts]) for expert, part in enumerate(parts)]
        return ExpertBiases(torch.stack(ours), down if self.shard.group.rank == 0 else torch.zeros_like(down))

    def loras(self, parts: Sequence[Part]) -> tuple[LoraLayer, LoraLayer]:
        """For gate and up, and for down. An adapter may have them apart or fused, however the checkpoint has them."""
        width, hidden_size, count = self.width, self.hidden_size, len(self._firsts)

        def gate_up_targets() -> Iterator[Target]:
            for expert, part in enumerate(parts):
                name = f"{self.name}.{expert}"
                for index, (matrix, rows) in enumerate(zip(self._firsts, self._rows_in_fused(part), strict=True)):
                    yield Target(f"{name}.{matrix}", (width, hidden_size), part, None, expert, index)
                    if matrix != self._fused:
                        yield Target(f"{name}.{self._fused}", (count * width, hidden_size), rows, None, expert, index)

        down_targets = (
            Target(f"{self.name}.{expert}.{matrix}", (hidden_size, width), columns=part, member=expert)
            for expert, part in enumerate(parts)
            for matrix in {self.storage.matrices[-1], "down_proj"}
        )
        ours = len(torch.arange(width)[parts[0]])
        gate_up = self.shard.lora(gate_up_targets(), hidden_size, [ours] * count, "experts", self.count)
        return gate_up, self.shard.lora(down_targets, ours, [hidden_size], "experts", self.count)
