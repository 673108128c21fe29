"""What `spillover bench kernels` times: a kernel at one size, with the least work that its result needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from spillover.bench.kernels.shapes import KernelShapes
from spillover.kernels.reference import TorchKernels

Run = Callable[[], object]


@dataclass(frozen=True)
class Work:
    memory_bytes: int = 0
    flops: int = 0
    host_bytes: int = 0


@dataclass(frozen=True)
class KernelCase:
    size: str
    work: Work
    bind: Callable[[TorchKernels], Run]  # prepares the call on any backend
    other_backends: tuple[str, ...] = ()  # those that are worth timing beside ours
    libraries: Mapping[str, Callable[[], Run]] = field(default_factory=dict)  # each prepares a library's own call
    is_comparable: bool = True  # The others return the same tensor, but for rounding.


@dataclass(frozen=True)
class Inputs:
    """Makes the cases' tensors. Cases are built one at a time, so that few tensors live at once."""

    shape: KernelShapes
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self.dtype, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        """Page ids, as in a pool that has been in use."""
        return torch.randperm(count, dtype=torch.int32, device=self.device)


def method(name: str, *args: object) -> Callable[[TorchKernels], Run]:
    """The `bind` of a kernel that needs no preparing."""
    return lambda kernels: partial(getattr(kernels, name), *args)
