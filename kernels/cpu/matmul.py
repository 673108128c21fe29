"""The linear layers' wrapper, and the packing of their weights."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.runtime.launch import Helpers, helpers_for, kernel
from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, WIDTH

BUFFER_BYTES = 64 << 20
# A matmul's tasks are long enough to stream the weights, since each starts cold, and then many, to balance the threads.
SPAN_BYTES = 1 << 20
SPANS_PER_THREAD = 4


class Packer:
    """Packs weights back to back in large buffers, for which NumPy asks Linux for huge pages.

    One weight is often too small to get a huge page, and with small pages TLB misses slow a decode by a tenth.
    """

    def __init__(self, helpers: Helpers | None = None) -> None:
        self._helpers = helpers
        self._free = np.empty(0, np.uint8)

    def pack(self, weight: Tensor) -> Tensor:
        """[out, in] -> [panel, in, WIDTH], padded with zeros."""
        (width, depth), dtype = weight.shape, torch.bfloat16 if weight.dtype is torch.bfloat16 else torch.float32
        weight, shape = weight.cpu(), (-(-width // WIDTH), depth, WIDTH)
        panels = torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)
        if dtype is torch.bfloat16:
            pack = kernel("matmul.pack_bfloat16")
            pack(self._helpers, panels.data_ptr(), weight.data_ptr(), width, depth, *weight.stride())
            return panels
        if padding := -width % WIDTH:
            weight = F.pad(weight, (0, 0, 0, padding))
        return panels.copy_(weight.unflatten(0, (-1, WIDTH)).mT)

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
        rounds = min(max(panels.nbytes // (num_threads * SPAN_BYTES), 1), SPANS_PER_THREAD)
        self._sizes = panels.shape[1], len(panels), min(len(panels), num_threads * rounds)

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
