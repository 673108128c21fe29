"""The MLP, and the tensor-parallel linear layers from which all layers are built.

A linear layer is split by output (column parallel), so that a rank computes some of the features, or by input (row
parallel), so that it computes a partial sum of all of them. Attention and the MLP each do the first and then the
second, and so need one all-reduce. Every layer that is built here takes LoRA adapters.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.hicache.memory.states import StateArrays
from spillover.kernels.quantized import (
    Part,
    Weight,
    can_concatenate,
    columns_of,
    concatenate,
    shifted,
    split_unit,
)
from spillover.kernels.recurrent import StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, KVScales, Linear
from spillover.workers.adapters.layers import LayerKind, LoraLayer, LoraLayers, Target
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.loading.weights import CheckpointWeights, RandomWeights
from spillover.workers.models.placement import Placement
from spillover.workers.models.spec import Architecture
from spillover.workers.plans import Chunk
from spillover.workers.quantization.choice import choose_format
from spillover.workers.quantization.scheme import Scheme
from spillover.workers.quantization.weight_format import WeightFormat

# A linear layer's name, its whole width, and the outputs that this rank computes: a slice, or indexes in a new order.
# A checkpoint's fused layer is named once for each of its parts.
Projection = tuple[str, int, Part]


@dataclass(frozen=True, slots=True)
class StepInput:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens], each a row of the RoPE table
    batches: Sequence[AttentionBatch]  # one for each page table
    state_batch: StateBatch | None
    placements: Mapping[int, Placement]  # by layer, as are the next two
    kv: Mapping[int, Tensor]  # views of the device pool
    state_arrays: Mapping[int, StateArrays]
    gate: LayerGate | None
    sampled_tokens: Tensor  # indexes of the tokens whose logits are needed
    sampled_rows: Tensor
    chunks: Sequence[Chunk]  # for what only an eager step does, such as encoding images
    adapter_slots: Tensor | None = None  # int32 [tokens]; None if no token has an adapter
    layer_inputs: Tensor | None = None  # [tokens, layers, size], which the decoder adds if the model has them
    # Set while a piecewise graph is captured. It is given a layer's attention or recurrence, the layer's number and
    # that function's input.
    defer_attention: Callable[[Callable[[Tensor, "StepInput"], Tensor], int, Tensor], Tensor] | None = None
    choice: list[Tensor] = field(default_factory=list)  # the last indexer's, which later layers may use too

    @property
    def batch(self) -> AttentionBatch:
        """The full group's."""
        return self.batches[0]

    def batch_of(self, layer: int) -> AttentionBatch:
        return self.batches[self.placements[layer].table]

    def wait_for_load(self, layer: int) -> None:
        """Call it before the layer reads or writes the pool: a load may be filling the page that its tokens extend."""
        if self.gate is not None:
            self.gate.wait(self.placements[layer].slot)


@dataclass(frozen=True)
class Shard:
    """All that a layer needs to build one rank's part of itself."""

    architecture: Architecture
    weights: CheckpointWeights | RandomWeights
    kernels: TorchKernels
    group: TPGroup
    scheme: Scheme | None = None
    kv_scales: Sequence[KVScales] = ()  # of each layer, if an FP8 cache is scaled
    adapters: LoraLayers = field(default_factory=LoraLayers)

    @cached_property
    def matrices(self) -> WeightFormat:
        """Reads the matrices, which may be quantised. Every other tensor comes from `weights`."""
        return choose_format(self.weights, self.scheme, self.kernels.device)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Reads a small tensor that every rank holds whole, in float32."""
        return self.weights.read(name, shape).to(self.kernels.device, torch.float32)

    def split_by_output(self, layers: Sequence[Projection], has_bias: bool, hidden_size: int = 0) -> Linear:
        """Merges projections of one input into one layer. The input is the decoder's hidden state, unless sized."""
        hidden_size = hidden_size or self.architecture.hidden_size
        weights = [self.read_rows(name, (width, hidden_size), rows) for name, width, rows in layers]
        biases = [self.weights.read(f"{name}.bias", (width,))[rows] for name, width, rows in layers if has_bias]
        targets = [
            Target(name, (width, hidden_size), rows, part=part) for part, (name, width, rows) in enumerate(layers)
        ]
        lora = self.lora(targets, hidden_size, [len(part) for part in weights])
        merged = [
            self.kernels.linear(concatenate(weights[run]), torch.cat(biases[run]) if biases else None)
            for run in _mergeable_runs(weights)
        ]
        return lora.around(merged[0] if len(merged) == 1 else lambda x: torch.cat([each(x) for each in merged], dim=1))

    def split_by_input(self, name: str, width: int, part: slice, has_bias: bool, hidden_size: int = 0) -> Linear:
        """A projection back to the hidden state, of the inputs that the layer before it has put on this rank."""
        whole = self.matrices.read(name, (hidden_size or self.architecture.hidden_size, width))
        return self._partial_sum(name, whole, part, has_bias)

    def split_by_groups(self, name: str, width: int, has_bias: bool, hidden_size: int = 0) -> tuple[Linear, Part]:
        """The same where the inputs may be split at will, as in an MLP. It also returns those that this rank takes."""
        whole = self.matrices.read(name, (hidden_size or self.architecture.hidden_size, width))
        part = self.inputs_of(whole)
        return self._partial_sum(name, whole, part, has_bias), part

    def inputs_of(self, weight: Weight) -> Part:
        """This rank's share of a matrix's inputs: whole groups, in the order that spares its kernel a gather."""
        if isinstance(weight, Tensor):
            return self.group.part(weight.shape[1])
        unit = split_unit(weight.group_size, weight.depth)
        units = self.group.part(-(-weight.depth // unit))
        return weight.inputs_in(slice(units.start * unit, units.stop * unit))

    def read_rows(self, name: str, shape: tuple[int, int], rows: Part) -> Weight:
        if isinstance(rows, slice):
            return self.matrices.read(name, shape, rows)
        first = min(rows, default=0)
        return self.matrices.read(name, shape, slice(first, max(rows, default=-1) + 1))[[row - first for row in rows]]

    def _partial_sum(self, name: str, whole: Weight, part: Part, has_bias: bool) -> Linear:
        """Only rank 0 adds the bias, since the ranks' outputs are summed."""
        bias = self.weights.read(f"{name}.bias", (len(whole),)) if has_bias and self.group.rank == 0 else None
        return self.linear(Target(name, (len(whole), whole.shape[1]), columns=part), columns_of(whole, part), bias)

    def linear(self, target: Target, weight: Weight, bias: Tensor | None = None) -> Linear:
        """A layer from a weight that has been read already, and is the block that `target` describes."""
        return self.lora([target], weight.shape[1], [len(weight)]).around(self.kernels.linear(weight, bias))

    def lora(
        self, targets: Iterable[Target], depth: int, widths: Sequence[int], kind: LayerKind = "linear", members: int = 1
    ) -> LoraLayer:
        return LoraLayer(self.adapters, self.kernels, targets, depth, widths, kind, members)


def _mergeable_runs(weights: Sequence[Weight]) -> list[slice]:
    """There is one run, unless a scheme skips some of the projections or quantises them in different ways."""
    cuts = [index for index in range(1, len(weights)) if not can_concatenate(weights[index - 1 : index + 1])]
    return [slice(start, end) for start, end in pairwise([0, *cuts, len(weights)])]


class GatedMLP:
    def __init__(self, shard: Shard, name: str, *, width: int = 0, gelu: bool = False, is_fused: bool = False) -> None:
        width, has_bias = width or shard.architecture.mlp_size, shard.architecture.mlp_bias
        self._down, part = shard.split_by_groups(f"{name}.down_proj", width, has_bias)
        projections = [(f"{name}.gate_proj", width, part), (f"{name}.up_proj", width, part)]
        if is_fused:
            projections = [(f"{name}.gate_up_proj", 2 * width, rows) for rows in (part, shifted(part, width))]
        self._gate_up = shard.split_by_output(projections, has_bias)
        self._activate = shard.kernels.gelu_mul if gelu else shard.kernels.silu_mul
        self._group = shard.group

    def partial_sum(self, x: Tensor) -> Tensor:
        return self._down(self._activate(self._gate_up(x)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self.partial_sum(x))
