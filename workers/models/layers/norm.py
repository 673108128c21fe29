"""The norms of a decoder."""

from torch import Tensor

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


def residual_norm(shard: Shard, name: str) -> RMSNorm | LayerNorm:
    """The model's own kind of norm for its residual stream."""
    return LayerNorm(shard, name) if shard.architecture.norm == "layer" else RMSNorm(shard, name)
