"""Gemma 4's attention, which normalises values too, and may take its KV from an earlier layer.

Pages are stored by the full layers' KV head, and each such head has some of the window layers' heads with it. If
several ranks hold one, they must have the same pages. So each writes all its window heads, and attends to only some.
"""

from functools import partial

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.types import AttentionBatch, AttentionSpec
from spillover.workers.adapters.layers import Target
from spillover.workers.distributed.parallel import split_heads
from spillover.workers.models.layers.attention import PagedAttention, qkv_projections, rope_order
from spillover.workers.models.layers.basic import Shard, StepInput
from spillover.workers.models.layers.norm import RMSNorm


class Gemma4Attention:
    def __init__(self, shard: Shard, layer: int) -> None:
        model, name = shard.architecture.of_layer(layer), f"model.layers.{layer}.self_attn"
        heads, written, self._attended = _split(shard, layer)
        self._shares_kv = model.kv_source(layer) != layer
        self._dim = dim = model.head_dim
        q, k, v = qkv_projections(model, name, heads, written)
        if self._shares_kv:
            # Checkpoints and adapters still have these tensors, though they have no effect.
            for each in ("k_proj", "v_proj", "k_norm"):
                shard.weights.allow_unread_within(f"{name}.{each}")
            unused = [Target(each, (width, model.hidden_size), slice(0, 1)) for each, width, _ in (k, v)]
            shard.lora(unused, model.hidden_size, [1])
        elif model.values_from_keys:  # The matrix is read twice, since only the keys are reordered for RoPE.
            v = (k[0], *v[1:])
        self._project = shard.split_by_output([q] if self._shares_kv else [q, k, v], model.attention_bias)
        self._norms = [
            RMSNorm(shard, f"{name}.{each}_norm", size=dim, order=rope_order(model))
            for each in ("q" if self._shares_kv else "qk")
        ]
        ones = torch.ones(dim, dtype=torch.float32, device=shard.kernels.device)
        self._value_norm = partial(shard.kernels.rms_norm, weight=ones, eps=model.norm_eps)
        self._paged = PagedAttention(shard, layer, self._attend)
        columns = slice(heads.start * dim, heads.stop * dim)
        self._out = shard.split_by_input(f"{name}.o_proj", model.num_heads * dim, columns, model.attention_bias)
        self._head_counts = [len(heads), len(written), len(written)]
        self._kernels = shard.kernels
        self._group = shard.group

    def __call__(self, x: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        heads = self._project(x).view(len(x), -1, self._dim)
        if self._shares_kv:
            self._kernels.rope(q := self._norms[0](heads), step.positions, cos_sin)
            out = self._paged.attend(q, step)
        else:
            q, k, v = heads.split_with_sizes(self._head_counts, 1)
            out = self._paged(self._norms[0](q), self._norms[1](k), self._value_norm(v), cos_sin, step)
        return self._group.sum(self._out(out.flatten(1)))

    def _attend(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        return self._kernels.attention(q, kv[:, :, self._attended], batch, spec)


def _split(shard: Shard, layer: int) -> tuple[range, range, slice]:
    """This rank's query heads, the KV heads that it writes, and those among them to which its queries attend."""
    model, group = shard.architecture, shard.group
    heads, shares = split_heads(model.num_heads, model.num_kv_heads, group.size, group.rank)
    num_kv_heads = model.of_layer(layer).num_kv_heads
    per_share, num_queries = num_kv_heads // model.num_kv_heads, model.num_heads // num_kv_heads
    written = range(shares[0].head * per_share, (shares[-1].head + 1) * per_share)
    first, last = heads[0] // num_queries, heads[-1] // num_queries
    if first < last and len(heads) != (last + 1 - first) * num_queries:
        raise ConfigError(
            f"--tp-size {group.size} does not divide the queries of the model's window layers evenly among their KV "
            "heads; try a power of two"
        )
    return heads, written, slice(first - written.start, last + 1 - written.start)
