"""The stored tensors of one quantised matrix. Each is checked for its dtype and shape as it is read."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.loading.weights import ALL, CheckpointWeights

FLOATS = ("F32", "F16", "BF16")
EXPONENTS = ("U8", "F8_E8M0")  # A byte is a power of two.


@dataclass(frozen=True)
class MatrixTensors:
    """A tensor is asked for by its part of a linear layer, such as `weight_scale`, and by its shape for one matrix."""

    weights: CheckpointWeights
    layer: str
    shape: tuple[int, int]
    rows: slice  # those that are wanted, with a start and a stop
    expert: tuple[int, int] | None = None  # In a stack of experts: this one's index, and their number.

    def name(self, part: str) -> str:
        """transformers names a stack's tensors `down_proj` and `down_proj_scale_inv`, with no `.weight`."""
        name, fused = f"{self.layer}.{part}", self.layer + part.removeprefix("weight")
        return name if self.expert is None or self.weights.has(name) else fused

    def has(self, part: str) -> bool:
        return self.weights.has(self.name(part))

    def dtype_of(self, part: str) -> str:
        return self.weights.entry(self.name(part)).dtype

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self.weights.entry(self.name(part)).shape[self.expert is not None :]

    def read(self, part: str, dtypes: Collection[str], shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        """`rows` is a slice of the tensor's first dimension."""
        if self.expert is None:
            return self.weights.read_as(dtypes, self.name(part), shape, rows)
        index, count = self.expert
        member = self.weights.read_as(dtypes, self.name(part), (count, *shape), slice(index, index + 1))[0]
        return member[rows] if shape else member

    def scales(self, part: str, dtypes: Collection[str], shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        """Scales of one byte become bfloat16, which holds each of them exactly."""
        scales = self.read(part, dtypes, shape, rows)
        if scales.dtype is torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.bfloat16() if scales.itemsize == 1 else scales
        if not scales.isfinite().all():
            raise self.refusal(part, "has a scale that is not finite")
        return scales

    def refusal(self, part: str, reason: str) -> ConfigError:
        return ConfigError(f"{self.weights.stored_name(self.name(part))} {reason}")
