"""The one form in which kernels take quantised weights, whatever scheme stored them. It defines their values.

    weight[row, column] = (value(code[row, column]) - zero[row, group]) * (scale[row, group] * row_scale[row])

in float32, where a *group* is `group_size` adjacent columns. A scheme with a scale for a block of rows, or for a whole
tensor, repeats it for each row. So any rows can be taken apart or merged, and so can whole groups of columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Element = Literal["int8", "int4", "fp8", "fp4"]  # unsigned integers, float8_e4m3fn, and E2M1
Part: TypeAlias = slice | list[int]  # of rows or columns: adjacent ones, or any in a new order

COLUMN_UNIT = 16  # A weight's depth and its group size are multiples of this.
PADDING = -1  # in `order`, marks a column whose input is zero
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
MIDDLE_CODES = {"int8": 128, "int4": 8}  # the zero of a weight that has no `zeros`


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """A matrix [out, in], or a stack of them with one more leading dimension on every tensor, which is contiguous.

    Its *depth* is the number of columns that it stores. Without an `order`, those are its inputs. With one, they are
    its inputs sorted by group, and padded where a group does not fill its units. The last group may be short.
    """

    element: Element
    codes: Tensor  # uint8 [out, depth]; at 4 bits [out, depth / 2], with an even column in a byte's low half
    scales: Tensor  # float32, float16 or bfloat16 [out, groups]
    group_size: int  # the depth, if there is one group
    num_inputs: int
    zeros: Tensor | None = None  # for integers only: uint8 [out, groups]
    row_scales: Tensor | None = None  # for fp4 only: float32 [out]
    order: Tensor | None = None  # int32 [depth]: the input that each column multiplies, or PADDING
    fp8_inputs: bool = False  # for fp8 only: a card with FP8 matmuls rounds the inputs too, as the scheme intends

    @classmethod
    def of_codes(
        cls,
        element: Element,
        codes: Tensor,
        scales: Tensor,
        groups: int | Tensor,
        *,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
        fp8_inputs: bool = False,
    ) -> "QuantizedWeight":
        """From uint8 `codes` [out, in], one to a byte. `groups` is the size of a group, or each input's group."""
        num_inputs = codes.shape[1]
        by_input = torch.arange(num_inputs) // groups if isinstance(groups, int) else groups.long().cpu()
        order, kept_groups, group_size = _lay_out(by_input)
        if order is not None:
            order = order.to(codes.device)
            codes = codes[:, order].masked_fill_(order == PADDING, 0)
        codes = pack_nibbles(codes) if element in ("int4", "fp4") else codes
        scales, zeros = scales[:, kept_groups], None if zeros is None else zeros[:, kept_groups]
        weight = cls(element, codes, scales, group_size, num_inputs, zeros, row_scales, order, fp8_inputs)
        return weight._map(Tensor.contiguous)

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "fp4") else 8

    @property
    def depth(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.num_inputs)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.scales, self.zeros, self.row_scales, self.order) if each is not None]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)

    @property
    def kind(self) -> tuple[object, ...]:
        """All that decides which kernel multiplies it, but for its number of rows."""
        has = (each is not None for each in (self.zeros, self.row_scales, self.order))
        return self.element, self.depth, self.num_inputs, self.group_size, self.scales.dtype, self.fp8_inputs, *has

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | Part | Tensor) -> "QuantizedWeight":
        """Some rows of a matrix, or some members of a stack."""
        return self._map(lambda tensor: tensor[index].contiguous(), with_order=self.codes.ndim == 3)

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self._map(lambda tensor: tensor.to(device))

    def inputs_in(self, columns: slice) -> Part:
        """The inputs that these of a matrix's stored columns multiply."""
        if self.order is None:
            return slice(*columns.indices(self.num_inputs)[:2])
        return [index for index in self.order[columns].tolist() if index != PADDING]

    def columns(self, part: Part) -> "QuantizedWeight":
        """The matrix of these inputs. A part that cuts through groups gets smaller ones, with the same values."""
        if part == slice(0, self.num_inputs):
            return self
        places = torch.arange(self.depth) if self.order is None else self.order.cpu().argsort()[-self.num_inputs :]
        places = places[part]
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        codes = codes[:, part if self.order is None else places]
        extras = {"zeros": self.zeros, "row_scales": self.row_scales}
        groups = places // self.group_size
        return self.of_codes(self.element, codes, self.scales, groups, fp8_inputs=self.fp8_inputs, **extras)

    def dequantize(self) -> Tensor:
        """Float32 [out, in], or a stack of those."""
        scales = self.scales.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales.unsqueeze(-1)
        values = torch.unflatten(F.pad(self._values(), (0, -self.depth % self.group_size)), -1, (-1, self.group_size))
        if self.element in MIDDLE_CODES:
            values -= MIDDLE_CODES[self.element] if self.zeros is None else self.zeros.unsqueeze(-1)
        values = values.mul_(scales.unsqueeze(-1)).flatten(-2)[..., : self.depth]
        if self.order is None:
            return values
        places = self.order.argsort()[..., -self.num_inputs :]  # The padding sorts first.
        return values.gather(-1, places.unsqueeze(-2).expand(self.shape))

    def _values(self) -> Tensor:
        if self.element == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        return torch.tensor(FP4_VALUES, device=codes.device)[codes.int()] if self.element == "fp4" else codes.float()

    def _map(self, change: Callable[[Tensor], Tensor], with_order: bool = True) -> "QuantizedWeight":
        names = _BY_ROW + ("order",) * with_order
        changed = {name: change(tensor) for name in names if (tensor := getattr(self, name)) is not None}
        return replace(self, **changed)  # type: ignore[arg-type]


Weight: TypeAlias = Tensor | QuantizedWeight
_BY_ROW = ("codes", "scales", "zeros", "row_scales")


def dequantized(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def split_unit(group_size: int, depth: int) -> int:
    """TP gives a rank a multiple of this many columns: whole groups, unless one group spans the whole row."""
    return group_size if 0 < group_size < depth else COLUMN_UNIT


def shifted(part: Part, offset: int) -> Part:
    return slice(part.start + offset, part.stop + offset) if isinstance(part, slice) else [i + offset for i in part]


def columns_of(weight: Weight, part: Part) -> Weight:
    """The matrix of some inputs. If there are none, it is a plain empty matrix, so that no kernel sees it."""
    if isinstance(weight, Tensor):
        return weight[:, part].contiguous()
    return weight.columns(part) if torch.arange(weight.num_inputs)[part].numel() else torch.empty(len(weight), 0)


def are_alike(weights: Sequence[Weight]) -> bool:
    """Whether one kernel can multiply them all, as `stack` needs."""
    return len({None if isinstance(each, Tensor) else each.kind for each in weights}) == 1


def can_concatenate(weights: Sequence[Weight]) -> bool:
    orders = [each.order for each in weights if isinstance(each, QuantizedWeight) and each.order is not None]
    return are_alike(weights) and all(torch.equal(order, orders[0]) for order in orders)


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Joins the rows of matrices that `can_concatenate`. With no rows, the result is plain, as in `columns_of`."""
    if not sum(map(len, weights)):
        return torch.empty(0, weights[0].shape[1])
    return weights[0] if len(weights) == 1 else _join(weights, torch.cat, _BY_ROW)


def stack(weights: Sequence[Weight]) -> Weight:
    """Stacks matrices of one shape that `are_alike`."""
    return _join(weights, torch.stack, (*_BY_ROW, "order"))


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)


def _join(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor], names: Sequence[str]) -> Weight:
    if isinstance(first := weights[0], Tensor):
        return join(list(map(dequantized, weights)))
    present = (name for name in names if getattr(first, name) is not None)
    joined = {name: join([getattr(each, name) for each in weights]) for name in present}
    return replace(first, **joined)  # type: ignore[arg-type]


def _lay_out(groups: Tensor) -> tuple[Tensor | None, Tensor, int]:
    """From each input's group: the columns' order, the old group that each new one is a part of, and their size."""
    sorted_groups, inputs = groups.sort(stable=True)
    present, counts = sorted_groups.unique_consecutive(return_counts=True)
    sizes = -(-counts // COLUMN_UNIT) * COLUMN_UNIT
    group_size = math.gcd(*sizes[:-1].tolist()) or int(sizes[0])
    shifts = (sizes - counts).cumsum(0) - (sizes - counts)
    order = torch.full((int(sizes.sum()),), PADDING, dtype=torch.int32)
    order[torch.arange(len(groups)) + shifts.repeat_interleave(counts)] = inputs.int()
    is_as_given = torch.equal(order, torch.arange(len(groups), dtype=torch.int32))
    return None if is_as_given else order, present.repeat_interleave(-(-sizes // group_size)), group_size
