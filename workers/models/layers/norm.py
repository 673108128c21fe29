"""The norms of a decoder: of its residual stream, and of queries and keys."""

import torch
from torch import Tensor

from spillover.hicache.memory.layout import HeadShare
from spillover.kernels.quantized import Part
from spillover.workers.models.layers.basic import Shard


class RMSNorm:
    def __init__(self, shard: Shard, name: str, *, size: int = 0, eps: float = 0.0, order: Part = slice(None)) -> None:
        """`order` is that of the input's values, if the layer before it has reordered them."""
        architecture = shard.architecture
        stored = shard.float32(f"{name}.weight", size or architecture.hidden_size)
        self._weight = stored[order] + architecture.norm_offset
        self._eps = eps or architecture.norm_eps
        self._kernels = shard.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

    def add_and_norm(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to the residual stream, in place, and normalises the sum."""
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class LayerNorm:
    """It has no bias."""

    def __init__(self, shard: Shard, name: str) -> None:
        self._weight = shard.float32(f"{name}.weight", shard.architecture.hidden_size)
        self._eps = shard.architecture.norm_eps
        self._kernels = shard.kernels

    def add_and_norm(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_layer_norm(x, residual, self._weight, self._eps)


class NormsByHead:
    """Normalises queries and keys of [tokens, this rank's heads, dim], with a head's values in `order`."""

    def __init__(self, shard: Shard, name: str, order: list[int]) -> None:
        self._q, self._k = (RMSNorm(shard, f"{name}.{each}_norm", size=len(order), order=order) for each in "qk")

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self._q(q), self._k(k)


class NormsAcrossHeads:
    """Like `NormsByHead`, but a norm spans all of a token's heads, so ranks all-reduce their sums of squares."""

    def __init__(self, shard: Shard, name: str, heads: range, kv_heads: list[HeadShare], order: list[int]) -> None:
        """`heads` and `kv_heads` are this rank's."""
        architecture, dim = shard.architecture, shard.architecture.head_dim

        def weight(which: str, count: int, ours: list[int]) -> Tensor:
            return shard.float32(f"{name}.{which}_norm.weight", count * dim).view(count, dim)[ours][:, order].flatten()

        self._weights = (
            weight("q", architecture.num_heads, list(heads)),
            weight("k", architecture.num_kv_heads, [each.head for each in kv_heads]),
        )
        # What this rank divides its sums of squares by. Each of a KV head's holders adds an equal share of them.
        self._counts = architecture.num_heads * dim, architecture.num_kv_heads * dim * kv_heads[0].num_holders
        self._eps = architecture.norm_eps
        self._kernels = shard.kernels
        self._group = shard.group

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        rows, kernels = (q.flatten(1), k.flatten(1)), self._kernels
        if self._group.size == 1:
            normed = [kernels.rms_norm(x, weight, self._eps) for x, weight in zip(rows, self._weights, strict=True)]
        else:
            # The fast all-reduce takes only multiples of 16 bytes.
            padded = q.new_zeros(2, len(q) + len(q) % 2, dtype=torch.float32)
            means = padded[:, : len(q)]
            for x, mean, count in zip(rows, means, self._counts, strict=True):
                kernels.mean_squares(x, mean, count)
            self._group.sum(padded)
            normed = [kernels.rms_norm_by(*each, self._eps) for each in zip(rows, means, self._weights, strict=True)]
        return normed[0].view(q.shape), normed[1].view(k.shape)


def residual_norm(shard: Shard, name: str) -> RMSNorm | LayerNorm:
    """The model's own kind of norm for its residual stream."""
    return LayerNorm(shard, name) if shard.architecture.norm == "layer" else RMSNorm(shard, name)
