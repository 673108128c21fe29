"""The linear layers' wrapper, and the packing of their weights."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.runtime.launch import helpers_for, kernel
from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, WIDTH

BUFFER_BYTES = 64 << 20
SPANS_PER_THREAD = 3  # a matmul's tasks: few enough to stream the weights, and enough to balance the threads


class Packer:
    """Packs weights back to back in large buffers, for which NumPy asks Linux for huge pages.

    One weight is often too small to get a huge page, and with small pages TLB misses slow a decode by a tenth.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def pack(self, weight: Tensor) -> Tensor:
        """[out, in] -> [panel, in, WIDTH], padded with zeros."""
        if padding := -len(weight) % WIDTH:
            weight = F.pad(weight, (0, 0, 0, padding))
        panels = weight.unflatten(0, (-1, WIDTH)).transpose(1, 2)
        panels = interleave_halves(panels) if weight.dtype == torch.bfloat16 else panels.float()
        return torch.from_numpy(self.take(panels.nbytes)).view(panels.dtype).view(panels.shape).copy_(panels)

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        if len(self._free) < size_bytes + CACHE_LINE_BYTES:  # the old buffer's untouched rest costs no memory
            self._free = np.empty(max(size_bytes + CACHE_LINE_BYTES, BUFFER_BYTES), np.uint8)
        start = -self._free.ctypes.data % CACHE_LINE_BYTES
        taken, self._free = self._free[start : start + size_bytes], self._free[start + size_bytes :]
        return taken


class PackedLinear:
    def __init__(self, panels: Tensor, width: int, bias: Tensor | None, num_threads: int) -> None:
        self._kernel = kernel("matmul.matmul_bfloat16" if panels.dtype is torch.bfloat16 else "matmul.matmul_float32")
        self._helpers = helpers_for(num_threads)
        self._panels = panels
        self._width = width
        self._bias = torch.zeros(len(panels) * WIDTH, dtype=torch.float32, device="cpu")
        if bias is not None:
            self._bias[:width] = bias.detach()
        self._sizes = panels.shape[1], len(panels), min(len(panels), num_threads * SPANS_PER_THREAD)

    def __call__(self, x: Tensor) -> Tensor:
        x, (depth, num_panels, _) = x.contiguous(), self._sizes
        tokens, padded_width = x.shape[0], num_panels * WIDTH
        source = address(x, (tokens, depth))
        out = x.new_empty(tokens, padded_width)
        weights, biases = self._panels.data_ptr(), self._bias.data_ptr()
        self._kernel(self._helpers, out.data_ptr(), source, weights, biases, tokens, *self._sizes)
        return out if self._width == padded_width else out[:, : self._width].contiguous()


def empty_weights(*shape: int) -> Tensor:
    return torch.from_numpy(Packer().take(4 * math.prod(shape)).view("float32")).view(shape)


def interleave_halves(b: Tensor) -> Tensor:
    """Orders bfloat16 rows [..., WIDTH] as the product expects: columns i and i + WIDTH / 2 share a 32-bit word."""
    return b.reshape(*b.shape[:-1], 2, WIDTH // 2).transpose(-1, -2).flatten(-2)
