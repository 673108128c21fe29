"""The norms of queries and keys. They take [tokens, this rank's heads, dim], with a head's values in `order`."""

import torch
from torch import Tensor

from spillover.hicache.memory.layout import HeadShare
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.norm import RMSNorm


class NormsByHead:
    def __init__(self, shard: Shard, name: str, order: list[int]) -> None:
        self._q, self._k = (RMSNorm(shard, f"{name}.{each}_norm", size=len(order), order=order) for each in "qk")

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self._q(q), self._k(k)


class NormsAcrossHeads:
    """As in MiniMax M2, each norm spans all of a token's heads. So ranks all-reduce their sums of squares."""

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
