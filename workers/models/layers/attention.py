"""Grouped-query attention over the paged KV cache, sharded by head."""

from collections.abc import Callable

from torch import Tensor

from spillover.kernels.types import AttentionBatch, AttentionSpec
from spillover.workers.distributed.parallel import split_heads
from spillover.workers.models.layers.basic import Projection, Shard, StepInput
from spillover.workers.models.layers.norm import NormsAcrossHeads, NormsByHead
from spillover.workers.models.spec import Architecture

_AttentionKernel = Callable[[Tensor, Tensor, AttentionBatch, AttentionSpec], Tensor]


class PagedAttention:
    """What GQA and MLA share: RoPE, the KV write and the attention kernel."""

    def __init__(
        self, shard: Shard, layer: int, attend: _AttentionKernel | None = None, sinks: Tensor | None = None
    ) -> None:
        """`attend` takes the place of the attention kernel. It must run no adapter and no collective."""
        architecture = shard.architecture
        self._layer = layer
        self._attention = attend or shard.kernels.attention
        self._kernels = shard.kernels
        self.spec = AttentionSpec(
            scale=architecture.attention_scale or architecture.head_dim**-0.5,
            window=architecture.windows[layer] if architecture.windows else 0,
            soft_cap=architecture.attention_soft_cap,
            value_dim=architecture.latent.kv_rank if architecture.latent else 0,
            kv_scales=shard.kv_scales[layer] if shard.kv_scales else None,
            sinks=sinks,
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor | None, cos_sin: Tensor, step: StepInput) -> Tensor:
        self.write(q, k, v, cos_sin, step)
        return self.attend(q, step)

    def write(self, q: Tensor, k: Tensor, v: Tensor | None, cos_sin: Tensor, step: StepInput) -> None:
        """Rotates `q` in place too."""
        step.wait_for_load(self._layer)
        kv, slots = step.kv[self._layer], step.batch_of(self._layer).slots
        self._kernels.rope_and_write_kv(q, k, v, step.positions, cos_sin, kv, slots, self.spec.kv_scales)

    def attend(self, q: Tensor, step: StepInput) -> Tensor:
        """Writes nothing, and takes rotated queries. A layer that shares an earlier one's KV calls only this."""
        if step.defer_attention is not None:
            return step.defer_attention(self._attend, self._layer, q)
        return self._attend(q, step)

    def _attend(self, q: Tensor, step: StepInput) -> Tensor:
        return self._attention(q, step.kv[self._layer], step.batch_of(self._layer), self.spec)


class Attention:
    def __init__(self, shard: Shard, layer: int, *, qkv_bias: bool = False, qk_norm: bool = False) -> None:
        architecture, group, name = shard.architecture, shard.group, f"model.layers.{layer}.self_attn"
        heads, kv_heads = split_heads(architecture.num_heads, architecture.num_kv_heads, group.size, group.rank)
        dim = architecture.head_dim
        q = (architecture.num_heads * dim, slice(heads.start * dim, heads.stop * dim))
        projections = qkv_projections(architecture, name, heads, range(kv_heads[0].head, kv_heads[-1].head + 1))
        self._qkv = shard.split_by_output(projections, qkv_bias or architecture.qkv_bias or architecture.attention_bias)
        self._clip = architecture.qkv_clip
        order = rope_order(architecture)
        self._norms: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        if architecture.qk_norm == "across_heads":
            self._norms = NormsAcrossHeads(shard, name, heads, kv_heads, order)
        elif qk_norm or architecture.qk_norm:
            self._norms = NormsByHead(shard, name, order)
        sinks = None
        if architecture.has_sinks:
            sinks = shard.float32(f"{name}.sinks", architecture.num_heads)[heads.start : heads.stop]
        self._attend = PagedAttention(shard, layer, sinks=sinks)
        self._out = shard.split_by_input(f"{name}.o_proj", *q, architecture.attention_bias)
        self._head_counts = [len(heads), len(kv_heads), len(kv_heads)] + [len(heads)] * architecture.has_attention_gate
        self._kernels = shard.kernels
        self._dim = dim
        self._group = group

    def __call__(self, x: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        qkv = self._qkv(x).clamp(-self._clip, self._clip) if self._clip else self._qkv(x)
        q, k, v, *gates = qkv.view(x.shape[0], -1, self._dim).split_with_sizes(self._head_counts, 1)
        if self._norms:
            q, k = self._norms(q, k)
        out = self._attend(q, k, v, cos_sin, step).flatten(1)
        return self._group.sum(self._out(self._kernels.sigmoid_gate(out, gates[0].flatten(1)) if gates else out))


def rope_order(architecture: Architecture) -> list[int]:
    """Where the checkpoint has each value of a query's or a key's head.

    The kernels rotate a head's last values, in halves. Reordering queries and keys alike changes no score.
    """
    dim, rope_dim = architecture.head_dim, architecture.rope_dim
    if architecture.rope["type"] == "proportional":  # It turns the first values of each half.
        half, count = dim // 2, rope_dim // 2
        return [*range(count, half), *range(half + count, dim), *range(count), *range(half, half + count)]
    if architecture.interleaved_rope_dim:
        return [*range(rope_dim, dim), *range(0, rope_dim, 2), *range(1, rope_dim, 2)]
    return [*range(rope_dim, dim), *range(rope_dim)]


def qkv_projections(architecture: Architecture, name: str, heads: range, kv_heads: range) -> list[Projection]:
    """Where the checkpoint has the queries, keys and values of these heads, and then any gates."""
    dim, layout = architecture.head_dim, architecture.qkv_layout
    counts = [architecture.num_heads, architecture.num_kv_heads, architecture.num_kv_heads]

    def projection(index: int, ours: range) -> Projection:
        """`index` is 0 for queries, 1 for keys, 2 for values and 3 for gates. The sizes and offsets count heads."""
        if architecture.has_attention_gate and index in (0, 3):
            layer, width, first, stride = f"{name}.q_proj", 2 * counts[0], int(index == 3), 2
        elif layout == "apart":
            layer, width, first, stride = f"{name}.{'qkv'[index]}_proj", counts[index], 0, 1
        else:
            first, stride = (sum(counts[:index]), 1) if layout == "fused" else (index, 3)
            layer, width = f"{name}.qkv_proj", sum(counts)
        starts = [(first + head * stride) * dim for head in ours]
        order = rope_order(architecture) if index < 2 else [*range(dim)]
        if stride == 1 and order == sorted(order):
            return layer, width * dim, slice(starts[0], starts[-1] + dim)
        return layer, width * dim, [start + row for start in starts for row in order]

    parts = [heads, kv_heads, kv_heads] + [heads] * architecture.has_attention_gate
    return [projection(index, ours) for index, ours in enumerate(parts)]
