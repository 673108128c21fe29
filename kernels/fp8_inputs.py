"""Defines FP8 matmuls: what a card that has them computes for a weight with `fp8_inputs`.

Each token's inputs are divided by a scale and rounded to float8_e4m3fn, whatever groups the weight has. The scale is
the power of two that brings the largest input into [128, 256). Dividing by it is exact, so a kernel can round exactly
as this file does. And an input rounds alike however TP cuts its row, unless it is 2**13 times below the largest.
"""

import torch
from torch import Tensor

from spillover.kernels.quantized import QuantizedWeight, Weight
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import Linear

MIN_LARGEST = 2.0**-100  # It gives a token of zeros a scale.
_MIN_DEPTH = 32  # of one FP8 product on a tensor core


def takes_fp8_inputs(weight: Weight) -> bool:
    """A weight whose groups are too small for an FP8 product is multiplied as on any other card."""
    if not (isinstance(weight, QuantizedWeight) and weight.fp8_inputs):
        return False
    return weight.group_size >= weight.depth or weight.group_size % _MIN_DEPTH == 0


def rounded_to_fp8(x: Tensor) -> Tensor:
    """The float32 values that stand for `x` [tokens, in]. A token that is not all finite becomes NaN."""
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=MIN_LARGEST)
    scales = largest / largest.frexp().mantissa / 256
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class Fp8InputKernels(TorchKernels):
    """The reference for a backend that `multiplies_fp8`. Its experts are made of its linear layers."""

    multiplies_fp8 = True

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        layer = super().linear(weight, bias)
        return (lambda x: layer(rounded_to_fp8(x).to(self.dtype))) if takes_fp8_inputs(weight) else layer
