"""The wrappers of the kernels for quantised weights. source/quantized/codes.py describes how those are packed."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address
from spillover.kernels.cpu.matmul import Packer
from spillover.kernels.cpu.rowwise import if_worthwhile
from spillover.kernels.cpu.runtime.launch import Helpers, Kernel, kernel
from spillover.kernels.cpu.sizes import BFLOAT16, FLOAT16, FLOAT32, WIDTH
from spillover.kernels.quantized import COLUMN_UNIT, PADDING, QuantizedWeight

_SCALE_TYPES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


class QuantizedPanels:
    """A packed matrix, or a stack of them. It takes about the weight's `nbytes`, and keeps none of its tensors."""

    def __init__(self, packer: Packer, weight: QuantizedWeight) -> None:
        weight = weight.to(torch.device("cpu"))
        _check(weight)
        self._element, self._depth = weight.element, weight.depth
        self._order = None if weight.order is None else weight.order.clone()
        self.width, self.num_inputs = weight.shape[-2:]
        self.num_panels = -(-self.width // WIDTH)

        has_zeros, has_row_scales = weight.zeros is not None, weight.element == "fp4"
        header_bytes = WIDTH * (weight.scales.itemsize + has_zeros)
        panel_bytes = WIDTH * (4 * has_row_scales + weight.codes.shape[-1]) + weight.scales.shape[-1] * header_bytes
        words = weight.depth, weight.group_size, _SCALE_TYPES[weight.scales.dtype], has_zeros, header_bytes, panel_bytes
        self._layout = torch.tensor(words, dtype=torch.int64, device="cpu")

        matrices = [weight] if weight.codes.ndim == 2 else [weight[member] for member in range(len(weight))]
        self.nbytes = len(matrices) * self.num_panels * panel_bytes
        self._panels = torch.from_numpy(packer.take(self.nbytes)).view(len(matrices), self.num_panels, panel_bytes)
        for panels, matrix in zip(self._panels, matrices, strict=True):
            self._pack(packer.helpers, panels, matrix)

    def _pack(self, helpers: Helpers | None, panels: Tensor, matrix: QuantizedWeight) -> None:
        by_group = self.width, -(-self._depth // matrix.group_size)
        row_scales = torch.ones(self.width, device="cpu") if matrix.row_scales is None else matrix.row_scales
        self._kernel("linear", "pack")(
            helpers,
            *(panels.data_ptr(), self._layout.data_ptr()),
            address(matrix.codes, (self.width, matrix.codes.shape[1]), torch.uint8),
            address(matrix.scales, by_group, matrix.scales.dtype),
            0 if matrix.zeros is None else address(matrix.zeros, by_group, torch.uint8),
            *(address(row_scales, (self.width,)), self.width),
        )

    def multiply(self, helpers: Helpers | None, out: int, x: Tensor, bias: int, spans: int) -> None:
        tokens = x.shape[0]
        source = address(x, (tokens, self.num_inputs))
        if self._order is not None:
            ordered = x.new_empty(tokens, self._depth)
            tensors, source = (ordered.data_ptr(), source, self._order.data_ptr()), ordered.data_ptr()
            reorder = self._kernel("linear", "reorder")
            reorder(if_worthwhile(helpers, tokens), *tensors, tokens, self.num_inputs, self._depth)
        sizes = tokens, self._layout.data_ptr(), self.num_panels, spans
        self._kernel("linear", "matmul")(helpers, out, source, self._panels.data_ptr(), bias, *sizes)

    def multiply_by_member(self, helpers: Helpers | None, rows: tuple[int, ...], members: int, spans: int) -> None:
        self._kernel("experts", "product_by_member")(helpers, *rows, *self._addresses(), members, self.width, spans)

    def look_up(self, helpers: Helpers | None, ids: Tensor) -> Tensor:
        ids, tokens = ids.contiguous(), len(ids)
        out = ids.new_empty(tokens, self.num_inputs, dtype=torch.float32)
        self._kernel("linear", "look_up")(
            if_worthwhile(helpers, tokens),
            *(out.data_ptr(), address(ids, (tokens,), torch.int32), *self._addresses()),
            *(self.width, tokens, self.num_inputs),
        )
        return out

    def _addresses(self) -> tuple[int, int, int, bool]:
        order = 0 if self._order is None else self._order.data_ptr()
        return self._panels.data_ptr(), self._layout.data_ptr(), order, self._order is not None

    def _kernel(self, file: str, name: str) -> Kernel:
        return kernel(f"quantized.{file}@{self._element}.{name}")


def _check(weight: QuantizedWeight) -> None:
    """Kernels follow these numbers unchecked, so a wrong one would read or write outside a tensor."""
    if weight.depth % COLUMN_UNIT or weight.group_size % COLUMN_UNIT or weight.group_size <= 0:
        raise ValueError(f"a depth of {weight.depth} in groups of {weight.group_size} is not in units of {COLUMN_UNIT}")
    if weight.scales.dtype not in _SCALE_TYPES:
        raise ValueError(f"scales cannot be {weight.scales.dtype}")
    if weight.zeros is not None and weight.element.startswith("fp"):
        raise ValueError(f"{weight.element} has no zeros")
    if weight.row_scales is not None and weight.element != "fp4":
        raise ValueError(f"{weight.element} has no row scales")
    columns = torch.arange(weight.depth, dtype=torch.int32, device="cpu")
    order = columns.expand(*weight.shape[:-2], -1) if weight.order is None else weight.order
    address(order.contiguous(), (*weight.shape[:-2], weight.depth), torch.int32)
    expected = (columns - (weight.depth - weight.num_inputs)).clamp(min=PADDING)
    if weight.depth < weight.num_inputs or (order.sort().values != expected).any():
        raise ValueError(f"the {weight.depth} columns must hold each of {weight.num_inputs} inputs once")
