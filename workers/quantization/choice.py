"""Picks the `WeightFormat` through which a rank reads its matrices."""

import torch
from torch import Tensor

from spillover.kernels.quantized import Weight
from spillover.workers.loading.weights import CheckpointWeights, RandomWeights
from spillover.workers.quantization.published.scheme import PublishedScheme
from spillover.workers.quantization.published.weight_format import PublishedFormat
from spillover.workers.quantization.rounding import quantize
from spillover.workers.quantization.scheme import Scheme
from spillover.workers.quantization.weight_format import WeightFormat


def choose_format(
    weights: CheckpointWeights | RandomWeights, scheme: Scheme | None, device: torch.device
) -> WeightFormat:
    if scheme is None:
        return WeightFormat(weights)
    if isinstance(scheme, PublishedScheme) and isinstance(weights, CheckpointWeights):
        return PublishedFormat(weights, scheme.config)
    return RoundingFormat(weights, scheme, device)


class RoundingFormat(WeightFormat):
    """Quantises each matrix as it is read: for `--quantization`, and for dummy weights in any scheme."""

    def __init__(self, weights: CheckpointWeights | RandomWeights, scheme: Scheme, device: torch.device) -> None:
        super().__init__(weights)
        self._scheme = scheme
        self._device = device

    def convert(self, layer: str, matrix: Tensor) -> Weight:
        target = self._scheme.format_of(layer)
        return matrix if target is None else quantize(matrix, target, self._device)
