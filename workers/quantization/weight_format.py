"""The seam through which a model's layers read their matrices, so that no model knows how they are stored."""

from torch import Tensor

from spillover.kernels.quantized import Weight
from spillover.workers.loading.weights import ALL, CheckpointWeights, RandomWeights


class WeightFormat:
    """Reads matrices as they are stored in 16 or 32 bits. Its subclasses give quantised ones."""

    def __init__(self, weights: CheckpointWeights | RandomWeights) -> None:
        self._weights = weights

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this optional matrix or stack, named as the plain tensor would be."""
        return self._weights.has(name)

    def read(self, layer: str, shape: tuple[int, int], rows: slice = ALL) -> Weight:
        """Some rows of a linear layer or an embedding, such as `lm_head`, whose whole shape is [out, in]."""
        return self.convert(layer, self._weights.read(f"{layer}.weight", shape, rows))

    def read_expert(self, name: str, shape: tuple[int, int, int], expert: int) -> Weight:
        """One matrix of a stack [experts, out, in] that is stored as one tensor, such as `...experts.down_proj`."""
        return self.convert(name, self._weights.read(name, shape, slice(expert, expert + 1))[0])

    def convert(self, layer: str, matrix: Tensor) -> Weight:
        """What becomes of a layer's rows that are stored in 16 or 32 bits."""
        return matrix
