"""LoRA's wrappers, and the packing of an adapter's pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.kernels.cpu.addresses import address, mismatch
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.cpu.sizes import LORA_ENTRY_SIZE, LORA_TASK_ROWS, WIDTH
from spillover.kernels.types import LoraWeights, RowGroups


def packed_size(rank: int, depth: int, width: int) -> int:
    return (-(-rank // WIDTH) * depth + -(-width // WIDTH) * rank) * WIDTH


def pack(a: Tensor, b: Tensor) -> Tensor:
    padded = (F.pad(matrix.float(), (0, 0, 0, -len(matrix) % WIDTH)) for matrix in (a, b))
    return torch.cat([each.unflatten(0, (len(each) // WIDTH, WIDTH)).mT.flatten() for each in padded])


def group_rows(groups: Tensor, num_groups: int) -> RowGroups:
    num_rows = len(groups)
    num_tiles = min(num_rows, num_rows // LORA_TASK_ROWS + num_groups)
    order, tiles, starts = groups.new_empty(num_rows), groups.new_empty(num_tiles, 3), groups.new_empty(num_groups)
    tensors = order.data_ptr(), tiles.data_ptr(), starts.data_ptr(), address(groups, (num_rows,), torch.int32)
    kernel("lora.group_rows")(None, *tensors, num_rows, num_groups, num_tiles)
    return RowGroups(order, tiles)


def add_lora(helpers: Helpers | None, out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights) -> None:
    x, (num_rows, width), is_lookup = x.contiguous(), out.shape, x.dtype is torch.int32
    source = address(x, (num_rows,), torch.int32) if is_lookup else address(x, (len(x), weights.depth))
    rows_per_input = num_rows // max(1, len(x))
    kernel("lora.add_lora")(
        helpers,
        *(address(out, (len(x) * rows_per_input, width)), width),
        *(source, source, is_lookup, weights.depth, rows_per_input),
        *_slot_arguments(num_rows, rows, weights),
    )


def _slot_arguments(num_rows: int, rows: RowGroups, weights: LoraWeights) -> tuple[int, ...]:
    """The kernel's last arguments."""
    index, num_tiles, capacity = weights.index, len(rows.tiles), weights.values.shape[1]
    num_slots, num_members, num_parts, _ = shape = index.shape
    slot_stride, *strides = index.stride()
    if index.dtype is not torch.int64 or strides != [num_parts * LORA_ENTRY_SIZE, LORA_ENTRY_SIZE, 1]:
        raise mismatch(index, "contiguous within a slot", torch.int64, shape)
    return (
        address(rows.order, (num_rows,), torch.int32),
        *(address(rows.tiles, (num_tiles, 3), torch.int32), num_tiles),
        *(address(weights.values, (num_slots, capacity)), num_slots, capacity),
        *(index.data_ptr(), slot_stride, num_members, num_parts, weights.max_rank),
    )
