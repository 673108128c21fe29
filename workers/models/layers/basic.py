"""The embedding and the MLP, and the tensor-parallel linear layers from which all layers are built.

A linear layer is split by output (column parallel), so that a rank computes some of the features, or by input (row
parallel), so that it computes a partial sum of all of them. Attention and the MLP each do the first and then the
second, and so need one all-reduce. Every layer that is built here takes LoRA adapters.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, Linear
from spillover.workers.adapters.layers import BaseWeight, LayerKind, LoraLayer, LoraLayers, Target
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.loading.weights import CheckpointWeights, RandomWeights
from spillover.workers.models.spec import Architecture
from spillover.workers.plans import Chunk

# A linear layer's name, its whole width, and the outputs that this rank computes: a slice, or indexes in a new order.
# A checkpoint's fused layer is named once for each of its parts.
Projection = tuple[str, int, slice | list[int]]

_ROWS_COMPARED = 4096  # at once, of an embedding
_COLUMNS_COMPARED = 128  # at once, of an LM head


@dataclass(frozen=True, slots=True)
class StepInput:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens], each a row of the RoPE table
    batch: AttentionBatch
    kv: Sequence[Tensor]  # the device pool, by layer
    gate: LayerGate | None
    sampled_tokens: Tensor  # indexes of the tokens whose logits are needed
    sampled_rows: Tensor
    chunks: Sequence[Chunk]  # for what only an eager step does, such as encoding images
    adapter_slots: Tensor | None = None  # int32 [tokens]; None if no token has an adapter
    # Set while a piecewise graph is captured. It is given a layer's attention, the layer's number and its queries.
    defer_attention: Callable[[Callable[[Tensor, "StepInput"], Tensor], int, Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Shard:
    """All that a layer needs to build one rank's part of itself."""

    architecture: Architecture
    weights: CheckpointWeights | RandomWeights
    kernels: TorchKernels
    group: TPGroup
    adapters: LoraLayers = field(default_factory=LoraLayers)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Reads a small tensor that every rank holds whole, in float32."""
        return self.weights.read(name, shape).to(self.kernels.device, torch.float32)

    def split_by_output(self, layers: Sequence[Projection], has_bias: bool, hidden_size: int = 0) -> Linear:
        """Merges projections of one input into one layer. The input is the decoder's hidden state, unless sized."""
        hidden_size = hidden_size or self.architecture.hidden_size

        def read(name: str, shape: tuple[int, ...], rows: slice | list[int]) -> Tensor:
            if isinstance(rows, slice):
                return self.weights.read(name, shape, rows)
            first = min(rows)
            return self.weights.read(name, shape, slice(first, max(rows) + 1))[torch.tensor(rows) - first]

        weight = [read(f"{name}.weight", (width, hidden_size), rows) for name, width, rows in layers]
        bias = [read(f"{name}.bias", (width,), rows) for name, width, rows in layers if has_bias]
        targets = [
            Target(name, (width, hidden_size), rows, part=part) for part, (name, width, rows) in enumerate(layers)
        ]
        lora = self.lora(targets, hidden_size, [len(part) for part in weight])
        return lora.around(self.kernels.linear(torch.cat(weight), torch.cat(bias) if bias else None))

    def split_by_input(self, name: str, width: int, part: slice, has_bias: bool, hidden_size: int = 0) -> Linear:
        """A projection back to the hidden state. Only rank 0 adds the bias, since the ranks' outputs are summed."""
        hidden_size = hidden_size or self.architecture.hidden_size
        weight = self.weights.read(f"{name}.weight", (hidden_size, width), part, dim=1)
        bias = self.weights.read(f"{name}.bias", (hidden_size,)) if has_bias and self.group.rank == 0 else None
        return self.linear(Target(name, (hidden_size, width), columns=part), weight, bias)

    def linear(self, target: Target, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A layer from a weight that has been read already, and is the block that `target` describes."""
        return self.lora([target], weight.shape[1], [len(weight)]).around(self.kernels.linear(weight, bias))

    def lora(
        self, targets: Iterable[Target], depth: int, widths: Sequence[int], kind: LayerKind = "linear", members: int = 1
    ) -> LoraLayer:
        return LoraLayer(self.adapters, self.kernels, targets, depth, widths, kind, members)


class VocabEmbedding:
    """The input embedding and the LM head, both sharded over the vocabulary."""

    def __init__(self, shard: Shard, input_name: str, output_name: str) -> None:
        architecture, kernels = shard.architecture, shard.kernels
        self._group = shard.group
        self._kernels = kernels
        self._vocab_size = architecture.vocab_size
        self._scale = torch.tensor(architecture.embedding_scale, dtype=kernels.dtype).item()  # rounded, as in training
        self._soft_cap = architecture.logit_soft_cap
        self._part = shard.group.part(architecture.vocab_size)
        shape = (architecture.vocab_size, architecture.hidden_size)
        input_layer, output_layer = (name.removesuffix(".weight") for name in (input_name, output_name))
        # Follow transformers on tied embeddings: if one is stored it serves as both, and if both are, both are used.
        tied, has_head = architecture.tied_embeddings, shard.weights.has(output_name)
        if tied and has_head and not shard.weights.has(input_name):
            input_name, has_head = output_name, False
        table = shard.weights.read(input_name, shape, self._part)
        head = shard.weights.read(output_name, shape, self._part) if has_head or not tied else table
        is_shared = head is table or (tied and torch.equal(head, table))
        self._table, self._head = (
            kernels.tied_embedding(table) if is_shared else (kernels.embedding(table), kernels.linear(head))
        )
        self._head_lora = shard.lora([Target(output_layer, shape, self._part)], shape[1], [len(head)])
        self._table_lora = shard.lora([Target(input_layer, (shape[1], shape[0]))], shape[0], [shape[1]], "embedding")
        shard.adapters.base_weights[input_layer] = BaseWeight(shape, self._is_table)
        shard.adapters.base_weights[output_layer] = BaseWeight(shape, self._is_table if is_shared else self._is_head)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._table_lora.add(self._look_up(tokens), tokens)
        return rows if self._scale == 1 else rows * self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._group.concatenate(self._head_lora.add(self._head(hidden), hidden), self._vocab_size)
        return self._kernels.soft_cap(logits, self._soft_cap) if self._soft_cap else logits

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._table(tokens)
        rows = tokens - self._part.start
        ours = rows.clamp(0, self._part.stop - self._part.start - 1)
        # A token in another rank's shard is clamped to an edge row. Mask it, since multiplying by 0 would keep a NaN.
        return self._group.sum(self._table(ours).masked_fill((ours != rows).unsqueeze(1), 0))

    def _is_table(self, saved: Tensor) -> bool:
        ours = saved[self._part]
        tokens = torch.arange(len(ours), dtype=torch.int32, device=self._kernels.device)
        blocks = zip(ours.split(_ROWS_COMPARED), tokens.split(_ROWS_COMPARED), strict=True)
        return all(_is_copy(rows, self._table(some).cpu()) for rows, some in blocks)

    def _is_head(self, saved: Tensor) -> bool:
        """A backend may have repacked the head, but its product with a one-hot row is exactly one of its columns."""
        identity = torch.eye(saved.shape[1], dtype=self._kernels.dtype, device=self._kernels.device)
        blocks = zip(saved[self._part].split(_COLUMNS_COMPARED, dim=1), identity.split(_COLUMNS_COMPARED), strict=True)
        return all(_is_copy(columns, self._head(one_hot).T.cpu()) for columns, one_hot in blocks)


def _is_copy(saved: Tensor, ours: Tensor) -> bool:
    """The adapter may have been trained in another dtype, so one may be the other's rounding."""
    return torch.equal(saved, ours.to(saved.dtype)) or torch.equal(saved.to(ours.dtype), ours)


class GatedMLP:
    def __init__(self, shard: Shard, name: str, *, width: int = 0, gelu: bool = False, is_fused: bool = False) -> None:
        width, has_bias = width or shard.architecture.mlp_size, shard.architecture.mlp_bias
        part = shard.group.part(width)
        projections = [(f"{name}.gate_proj", width, part), (f"{name}.up_proj", width, part)]
        if is_fused:
            up = slice(width + part.start, width + part.stop)
            projections = [(f"{name}.gate_up_proj", 2 * width, rows) for rows in (part, up)]
        self._gate_up = shard.split_by_output(projections, has_bias)
        self._down = shard.split_by_input(f"{name}.down_proj", width, part, has_bias)
        self._activate = shard.kernels.gelu_mul if gelu else shard.kernels.silu_mul
        self._group = shard.group

    def partial_sum(self, x: Tensor) -> Tensor:
        return self._down(self._activate(self._gate_up(x)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self.partial_sum(x))
