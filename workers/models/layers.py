"""The layers that model families share, each holding one rank's shard.

Tensor parallelism is two ways to split a linear layer. Split by output, a rank computes some of the features. Split
by input, it computes a partial sum of all of them, which the ranks then add up. A block does the first, then the
second, and so needs one collective.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.hicache.copier import LayerGate
from spillover.kernels.reference import AttentionBatch, Linear, TorchKernels
from spillover.workers.models.spec import Architecture
from spillover.workers.models.weights import Weights
from spillover.workers.parallel import Group, split_heads


@dataclass(frozen=True, slots=True)
class StepInput:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]
    batch: AttentionBatch
    kv: Sequence[Tensor]  # the device pool, by layer
    gate: LayerGate | None


@dataclass(frozen=True)
class Shard:
    """What a layer is built from."""

    architecture: Architecture
    weights: Weights
    kernels: TorchKernels
    group: Group

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, (size,)).to(self.kernels.device, self.kernels.dtype)

    def split_by_output(self, layers: Sequence[tuple[str, int, slice]], has_bias: bool) -> Linear:
        """Fuses layers that read the hidden state, each given as its name, its width and this rank's part."""
        hidden_size = self.architecture.hidden_size
        weight = [self.weights.read(f"{name}.weight", (width, hidden_size), part) for name, width, part in layers]
        bias = [self.weights.read(f"{name}.bias", (width,), part) for name, width, part in layers if has_bias]
        return self.kernels.linear(torch.cat(weight), torch.cat(bias) if bias else None)

    def split_by_input(self, name: str, width: int, part: slice, has_bias: bool) -> Linear:
        """A layer that writes the hidden state. Rank 0 alone adds the bias."""
        hidden_size = self.architecture.hidden_size
        weight = self.weights.read(f"{name}.weight", (hidden_size, width), part, dim=1)
        bias = self.weights.read(f"{name}.bias", (hidden_size,)) if has_bias and self.group.rank == 0 else None
        return self.kernels.linear(weight, bias)


class Embedding:
    """The vocabulary at both ends of the model, split by token."""

    def __init__(self, shard: Shard, input_name: str, output_name: str) -> None:
        architecture, kernels = shard.architecture, shard.kernels
        self._group = shard.group
        self._dtype = kernels.dtype
        self._vocab_size = architecture.vocab_size
        self._part = shard.group.part(architecture.vocab_size)
        shape = (architecture.vocab_size, architecture.hidden_size)
        table = shard.weights.read(input_name, shape, self._part).to(kernels.device)
        # A narrower table stays as it is: only the rows that are looked up need widening.
        self._table = table if table.dtype.itemsize < kernels.dtype.itemsize else table.to(kernels.dtype)
        tied = architecture.tied_embeddings
        self._head = kernels.linear(self._table if tied else shard.weights.read(output_name, shape, self._part))

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._table.index_select(0, tokens).to(self._dtype)
        rows = tokens - self._part.start
        ours = rows.clamp(0, len(self._table) - 1)
        return self._group.sum(self._table.index_select(0, ours).to(self._dtype) * (ours == rows).unsqueeze(1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._group.concatenate(self._head(hidden), self._vocab_size)


class Attention:
    def __init__(self, shard: Shard, name: str, layer: int, cos_sin: Tensor) -> None:
        architecture, group = shard.architecture, shard.group
        heads, kv_heads = split_heads(architecture.num_heads, architecture.num_kv_heads, group.size, group.rank)
        dim = architecture.head_dim
        q = (architecture.num_heads * dim, slice(heads.start * dim, heads.stop * dim))
        kv = (architecture.num_kv_heads * dim, slice(kv_heads[0].head * dim, (kv_heads[-1].head + 1) * dim))
        projections = [(f"{name}.q_proj", *q), (f"{name}.k_proj", *kv), (f"{name}.v_proj", *kv)]
        self._qkv = shard.split_by_output(projections, architecture.attention_bias)
        self._out = shard.split_by_input(f"{name}.o_proj", *q, architecture.attention_bias)
        self._head_counts = [len(heads), len(kv_heads), len(kv_heads)]
        self._num_rotated = len(heads) + len(kv_heads)
        self._dim = dim
        self._layer = layer
        self._cos_sin = cos_sin
        self._kernels = shard.kernels
        self._group = group

    def __call__(self, x: Tensor, step: StepInput) -> Tensor:
        qkv = self._qkv(x).view(x.shape[0], -1, self._dim)  # [tokens, q + k + v heads, dim]
        self._kernels.rope(qkv.narrow(1, 0, self._num_rotated), step.positions, self._cos_sin)
        q, k, v = qkv.split_with_sizes(self._head_counts, 1)
        if step.gate is not None:  # Before the write too: the load may fill the page that these tokens continue.
            step.gate.wait(self._layer)
        kv = step.kv[self._layer]
        self._kernels.write_kv(k, v, kv, step.batch.slots)
        heads = self._kernels.attention(q, kv, step.batch, self._dim**-0.5)
        return self._group.sum(self._out(heads.flatten(1)))


class GatedMLP:
    def __init__(self, shard: Shard, name: str) -> None:
        width, has_bias = shard.architecture.mlp_size, shard.architecture.mlp_bias
        part = shard.group.part(width)
        projections = [(f"{name}.gate_proj", width, part), (f"{name}.up_proj", width, part)]
        self._gate_up = shard.split_by_output(projections, has_bias)
        self._down = shard.split_by_input(f"{name}.down_proj", width, part, has_bias)
        self._kernels = shard.kernels
        self._group = shard.group

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self._down(self._kernels.silu_mul(self._gate_up(x))))


class AddNorm:
    """Adds a block's output to the residual stream, in place, and gives the next block its RMS-normalised input."""

    def __init__(self, shard: Shard, name: str) -> None:
        self._weight = shard.vector(f"{name}.weight", shard.architecture.hidden_size)
        self._eps = shard.architecture.norm_eps
        self._kernels = shard.kernels

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)
