"""Quantises a matrix without calibration data, by rounding each weight to the nearest code.

Replicas share pages by the scheme's name, so a row must get the same codes on every device, at every TP size and in
every version of torch. So each step is an elementwise operation that IEEE 754 rounds exactly, a minimum or a maximum.
There is no sum, whose order may vary, and a tensor is never divided by a Python number, which CUDA makes a product.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.kernels.quantized import FP4_VALUES, MIDDLE_CODES, QuantizedWeight
from spillover.workers.quantization.scheme import LayerFormat

_BLOCK_WEIGHTS = {"cpu": 1 << 17, "cuda": 1 << 24}  # widened at a time: what fits in L2, or is worth a launch
_LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": 448.0, "fp4": 6.0}

_Rounded = tuple[Tensor, Tensor, Tensor | None]  # uint8 codes [rows, groups, size]; scales and zeros [rows, groups, 1]


def quantize(matrix: Tensor, target: LayerFormat, device: torch.device) -> QuantizedWeight:
    """The arithmetic runs on `device`, and the result is on the CPU. A NaN or an infinity makes its group NaN."""
    num_rows, num_inputs = matrix.shape
    group_size = min(target.group_size or num_inputs, num_inputs)
    by_group = num_rows, -(-num_inputs // group_size)
    codes = torch.empty(matrix.shape, dtype=torch.uint8)
    scales = torch.empty(by_group, dtype=torch.float32 if target.scale_bytes == 4 else torch.bfloat16)
    zeros = torch.empty(by_group, dtype=torch.uint8) if target.has_zeros else None
    round_groups = _round_to_range if target.has_zeros else _round_symmetric
    step = max(1, _BLOCK_WEIGHTS[device.type] // num_inputs)
    for start in range(0, num_rows, step):
        rows = slice(start, start + step)
        groups = F.pad(matrix[rows].to(device).float(), (0, -num_inputs % group_size)).unflatten(1, (-1, group_size))
        new_codes, new_scales, new_zeros = round_groups(groups, target.element, scales.dtype)
        codes[rows], scales[rows] = new_codes.flatten(1)[:, :num_inputs], new_scales.squeeze(2)
        if zeros is not None and new_zeros is not None:
            zeros[rows] = new_zeros.squeeze(2)
    return QuantizedWeight.of_codes(
        target.element, codes, scales, group_size, zeros=zeros, fp8_inputs=target.fp8_inputs
    )


def _round_symmetric(groups: Tensor, element: str, scale_dtype: torch.dtype) -> _Rounded:
    largest = _LARGEST[element]
    scales = (groups.abs().amax(2, keepdim=True) * (1 / largest)).to(scale_dtype).float()
    values = (groups / scales).nan_to_num_(0).clamp_(-largest, largest)
    if element == "fp8":
        return values.to(torch.float8_e4m3fn).view(torch.uint8), scales, None
    if element == "fp4":
        sizes = values.new_tensor(FP4_VALUES[:8])
        return (torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) * 0.5) + 8 * (values < 0)).byte(), scales, None
    return values.round_().add_(MIDDLE_CODES[element]).byte(), scales, None


def _round_to_range(groups: Tensor, element: str, scale_dtype: torch.dtype) -> _Rounded:
    """Spreads the codes over each group's range, which is widened to include zero."""
    top = 2 * MIDDLE_CODES[element] - 1
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) * (1 / top)).to(scale_dtype).float()
    zeros = (-low / scales).nan_to_num_(0).round_().clamp_(0, top)
    return (groups / scales).nan_to_num_(0).round_().add_(zeros).clamp_(0, top).byte(), scales, zeros
