"""The linear layers' wrapper, and the packing of their weights."""

import math
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spillover.kernels.cpu import rowwise
from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.runtime.launch import Helpers, helpers_for, kernel
from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, WIDTH

BUFFER_BYTES = 64 << 20
# A matmul's tasks are long enough to stream the weights, since each starts cold, and then many, to balance the threads.
SPAN_BYTES = 1 << 20
SPANS_PER_THREAD = 4

_MATMULS = {
    torch.float32: "matmul.matmul_float32",
    torch.bfloat16: "matmul.matmul_bfloat16",
    torch.float16: "float16.matmul",
}


class Packer:
    """Packs weights back to back in large buffers, for which NumPy asks Linux for huge pages.

    One weight is often too small to get a huge page, and with small pages TLB misses slow a decode by a tenth.
    """

    def __init__(self, helpers: Helpers | None = None) -> None:
        self.helpers = helpers
        self._free = np.empty(0, np.uint8)

    def pack(self, weight: Tensor) -> Tensor:
        """[out, in] -> [panel, in, WIDTH], padded with zeros."""
        (width, depth), dtype = weight.shape, weight.dtype if weight.itemsize == 2 else torch.float32
        weight, shape = weight.cpu(), (-(-width // WIDTH), depth, WIDTH)
        panels = torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)
        if dtype is torch.bfloat16:
            pack = kernel("matmul.pack_bfloat16")
            pack(self.helpers, panels.data_ptr(), weight.data_ptr(), width, depth, *weight.stride())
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


class Panels(Protocol):
    """A packed matrix or stack, which calls the kernels of its form. Integers that name tensors are their addresses."""

    width: int
    num_inputs: int
    num_panels: int  # of one matrix
    nbytes: int

    def multiply(self, helpers: Helpers | None, out: int, x: Tensor, bias: int, spans: int) -> None:
        """`out` and `bias` are padded to whole panels."""

    def multiply_by_member(self, helpers: Helpers | None, rows: tuple[int, ...], members: int, spans: int) -> None:
        """`rows` are the arguments of `experts.product_by_member` from `out` to `places`."""

    def look_up(self, helpers: Helpers | None, ids: Tensor) -> Tensor:
        """Some rows of the matrix."""


class FloatPanels:
    def __init__(self, packer: Packer, weight: Tensor) -> None:
        self.width, self.num_inputs = weight.shape[-2:]
        self.num_panels = -(-self.width // WIDTH)
        if weight.ndim == 3 and (padding := -self.width % WIDTH):
            weight = F.pad(weight, (0, 0, 0, padding))
        self._panels = packer.pack(weight.detach().cpu().flatten(0, -2))
        self._address, self.nbytes = self._panels.data_ptr(), self._panels.nbytes
        self._is_bfloat16 = self._panels.dtype is torch.bfloat16
        self._matmul = kernel(_MATMULS[self._panels.dtype])

    def multiply(self, helpers: Helpers | None, out: int, x: Tensor, bias: int, spans: int) -> None:
        tokens, depth = x.shape[0], self.num_inputs
        self._matmul(
            helpers, out, address(x, (tokens, depth)), self._address, bias, tokens, depth, self.num_panels, spans
        )

    def multiply_by_member(self, helpers: Helpers | None, rows: tuple[int, ...], members: int, spans: int) -> None:
        panels = self._address, self._address, self._is_bfloat16
        kernel("experts.product_by_member")(helpers, *rows, *panels, members, self.num_inputs, self.width, spans)

    def look_up(self, helpers: Helpers | None, ids: Tensor) -> Tensor:
        return rowwise.look_up(helpers, self._panels, self.width, ids)


class Float16Panels(FloatPanels):
    def multiply_by_member(self, helpers: Helpers | None, rows: tuple[int, ...], members: int, spans: int) -> None:
        kernel("float16.product_by_member")(helpers, *rows, self._address, members, self.num_inputs, self.width, spans)

    def look_up(self, helpers: Helpers | None, ids: Tensor) -> Tensor:
        ids, tokens = ids.contiguous(), len(ids)
        out = ids.new_empty(tokens, self.num_inputs, dtype=torch.float32)
        tensors = out.data_ptr(), address(ids, (tokens,), torch.int32), self._address
        kernel("float16.look_up")(rowwise.if_worthwhile(helpers, tokens), *tensors, self.width, tokens, self.num_inputs)
        return out


class PackedLinear:
    def __init__(self, panels: Panels, bias: Tensor | None, num_threads: int) -> None:
        self._helpers = helpers_for(num_threads)
        self._panels = panels
        self._bias = torch.zeros(panels.num_panels * WIDTH, dtype=torch.float32, device="cpu")
        if bias is not None:
            self._bias[: panels.width] = bias.detach()
        rounds = min(max(panels.nbytes // (num_threads * SPAN_BYTES), 1), SPANS_PER_THREAD)
        self._spans = min(panels.num_panels, num_threads * rounds)

    def __call__(self, x: Tensor) -> Tensor:
        x, width, padded_width = x.contiguous(), self._panels.width, self._panels.num_panels * WIDTH
        out = x.new_empty(x.shape[0], padded_width)
        self._panels.multiply(self._helpers, out.data_ptr(), x, self._bias.data_ptr(), self._spans)
        return out if width == padded_width else out[:, :width].contiguous()


def empty_weights(*shape: int) -> Tensor:
    return torch.from_numpy(Packer().take(4 * math.prod(shape)).view("float32")).view(shape)
