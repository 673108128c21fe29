"""One reader for each layout of a quantised matrix. Each gives the rows that are wanted, with their stored values.

bytes     `weight` has an FP8 code in each byte
words     compressed-tensors' integers: `weight_packed` has a row's codes in int32 words, or `weight` one in each byte
nvfp4     `weight_packed` has two E2M1 codes in each byte, with FP8 scales that are divided by a global one
mxfp4     the same, or `_blocks`, with scales that are powers of two
gptq      `qweight` has a column of words for each row. Its zeros are stored less one, except in `gptq_v2`
awq       `qweight` has the codes of eight rows in each word, interleaved

Words fill from their low bits, so on a little-endian machine their bytes are already in the kernels' order.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.kernels.quantized import (
    COLUMN_UNIT,
    MIDDLE_CODES,
    QuantizedWeight,
    concatenate,
    pack_nibbles,
    unpack_nibbles,
)
from spillover.workers.loading.schemes.config import Layout
from spillover.workers.quantization.published.tensors import EXPONENTS, FLOATS, MatrixTensors

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word has each of its eight rows
_CODES_AT_ONCE = 1 << 21  # are unpacked, which takes several bytes for each


def _read_bytes(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    codes = matrix.read("weight", ["F8_E4M3"], matrix.shape, matrix.rows).view(torch.uint8)
    if codes.numel() and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise matrix.refusal("weight", "has a value that is NaN")
    # Despite its name, `weight_scale_inv` multiplies.
    is_inverse = matrix.has("weight_scale_inv") or (layout.block_rows > 1 and not matrix.has("weight_scale"))
    scales = _scales(matrix, layout, "weight_scale_inv" if is_inverse else "weight_scale", FLOATS + EXPONENTS)
    return _weight(matrix, layout, codes, scales)


def _read_words(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    num_rows, num_inputs = matrix.shape
    if matrix.has("weight_packed"):
        words = matrix.read("weight_packed", ["I32"], (num_rows, _num_words(num_inputs, layout)), matrix.rows)
        codes = words.view(torch.uint8)
    else:
        codes = _unsigned(matrix, layout, "weight", matrix.read("weight", ["I8"], matrix.shape, matrix.rows))
        codes = _pack(codes) if _is_4_bit(layout) else codes
    scales = _scales(matrix, layout, "weight_scale", FLOATS)
    zeros = _zero_points(matrix, layout) if layout.has_zeros else None
    return _weight(matrix, layout, codes, scales, zeros, _groups(matrix, layout, "weight_g_idx"))


def _read_nvfp4(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    codes = matrix.read("weight_packed", ["U8"], (matrix.shape[0], -(-matrix.shape[1] // 2)), matrix.rows)
    scales = _scales(matrix, layout, "weight_scale", ("F8_E4M3", *FLOATS))
    divisors = matrix.scales("weight_global_scale", FLOATS, _ungrouped_shape(matrix, "weight_global_scale"))
    row_scales = 1 / _for_each_row(matrix, divisors).float().flatten()
    if not row_scales.isfinite().all():
        raise matrix.refusal("weight_global_scale", "is zero, and the scales are divided by it")
    return replace(_weight(matrix, layout, codes, scales), row_scales=row_scales)


def _read_mxfp4(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    num_rows, num_inputs = matrix.shape
    if matrix.has("weight_packed"):
        codes = matrix.read("weight_packed", ["U8"], (num_rows, -(-num_inputs // 2)), matrix.rows)
        return _weight(matrix, layout, codes, _scales(matrix, layout, "weight_scale", EXPONENTS))
    shape = (num_rows, _num_groups(matrix, layout), layout.group_size // 2)
    codes = matrix.read("weight_blocks", ["U8"], shape, matrix.rows).flatten(1)[:, : -(-num_inputs // 2)]
    return _weight(matrix, layout, codes, _scales(matrix, layout, "weight_scales", EXPONENTS))


def _read_gptq(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    (num_rows, num_inputs), num_groups = matrix.shape, _num_groups(matrix, layout)
    shape = _num_words(num_inputs, layout), num_rows
    codes = _transposed(matrix.read("qweight", ["I32"], shape)[:, matrix.rows]).view(torch.uint8)
    words = matrix.read("qzeros", ["I32"], (num_groups, _num_words(num_rows, layout)))
    if layout.packing == "gptq":  # The ones were taken from whole words, so a zero of 0 borrowed from its neighbour.
        words = words + (0x11111111 if _is_4_bit(layout) else 0x01010101)
    zeros = _unpack(words, layout)[:, :num_rows].T
    scales = matrix.scales("scales", FLOATS, (num_groups, num_rows)).T[matrix.rows]
    groups = _groups(matrix, layout, "g_idx")
    return _weight(matrix, layout, codes, scales, _needed_zeros(matrix, layout, zeros), groups)


def _read_awq(matrix: MatrixTensors, layout: Layout) -> QuantizedWeight:
    (num_rows, num_inputs), num_groups = matrix.shape, _num_groups(matrix, layout)
    width, rows = _num_words(num_rows, layout), matrix.rows
    first, last = rows.start // 8, -(-rows.stop // 8)
    codes = _awq_rows(matrix.read("qweight", ["I32"], (num_inputs, width))[:, first:last])
    codes = codes[rows.start - 8 * first : rows.stop - 8 * first]
    zeros = unpack_nibbles(_awq_rows(matrix.read("qzeros", ["I32"], (num_groups, width))))[:num_rows, :num_groups]
    scales = matrix.scales("scales", FLOATS, (num_groups, num_rows)).T[rows]
    return _weight(matrix, layout, codes, scales, _needed_zeros(matrix, layout, zeros))


READERS: dict[str, Callable[[MatrixTensors, Layout], QuantizedWeight]] = {
    "bytes": _read_bytes,
    "words": _read_words,
    "nvfp4": _read_nvfp4,
    "mxfp4": _read_mxfp4,
    "gptq": _read_gptq,
    "gptq_v2": _read_gptq,
    "awq": _read_awq,
}


def _weight(
    matrix: MatrixTensors,
    layout: Layout,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
) -> QuantizedWeight:
    """`codes` are packed as the kernels take them. They are unpacked only if the columns must be sorted or padded."""
    element, fp8_inputs, num_inputs = layout.element, layout.fp8_inputs, matrix.shape[1]
    size = min(layout.group_size or num_inputs, num_inputs)
    if groups is None and num_inputs % COLUMN_UNIT == size % COLUMN_UNIT == 0:
        codes, scales, zeros = codes.contiguous(), scales.contiguous(), None if zeros is None else zeros.contiguous()
        return QuantizedWeight(element, codes, scales, size, num_inputs, zeros, fp8_inputs=fp8_inputs)

    def laid_out(rows: slice) -> QuantizedWeight:
        apart = (unpack_nibbles(codes[rows]) if _is_4_bit(layout) else codes[rows])[:, :num_inputs]
        by, some_zeros = size if groups is None else groups, None if zeros is None else zeros[rows]
        return QuantizedWeight.of_codes(element, apart, scales[rows], by, zeros=some_zeros, fp8_inputs=fp8_inputs)

    step = -(-_CODES_AT_ONCE // num_inputs)
    parts = [laid_out(slice(start, start + step)) for start in range(0, len(codes) or 1, step)]
    weight = parts[0] if len(parts) == 1 else concatenate(parts)
    assert isinstance(weight, QuantizedWeight)
    # An expert that calibration never chose keeps its columns in order, but must be of one kind with the others.
    if weight.order is None and layout.is_reordered and ".experts." in matrix.layer:
        return replace(weight, order=torch.arange(num_inputs, dtype=torch.int32))
    return weight


def _scales(matrix: MatrixTensors, layout: Layout, part: str, dtypes: tuple[str, ...]) -> Tensor:
    """[rows, groups], from scales for the whole tensor, for each row, for each group or for each block."""
    if not layout.group_size:
        return _for_each_row(matrix, matrix.scales(part, dtypes, _ungrouped_shape(matrix, part)))
    num_rows, height = matrix.shape[0], layout.block_rows
    shape = (-(-num_rows // height), _num_groups(matrix, layout))
    if height == 1:
        return matrix.scales(part, dtypes, shape, matrix.rows)
    if _has_halves(matrix) and (half := num_rows // 2) % height and shape[0] == 2 * -(-half // height):
        raise matrix.refusal(part, f"does not show whether a block of {height} rows may span both gate and up")
    return matrix.scales(part, dtypes, shape)[torch.arange(num_rows)[matrix.rows] // height]


def _ungrouped_shape(matrix: MatrixTensors, part: str) -> tuple[int, ...]:
    """Libraries spell one value, or one for each row, in several shapes. Any other shape is refused when it is read."""
    counts = [1, matrix.shape[0], *([2] if _has_halves(matrix) else [])]
    shapes = [(), *((count,) for count in counts), *((count, 1) for count in counts)]
    return shape if (shape := matrix.shape_of(part)) in shapes else (matrix.shape[0], 1)


def _for_each_row(matrix: MatrixTensors, values: Tensor) -> Tensor:
    return values.reshape(-1, 1).repeat_interleave(matrix.shape[0] // values.numel(), dim=0)[matrix.rows]


def _has_halves(matrix: MatrixTensors) -> bool:
    """A stack of experts may have been fused after its gates and its ups were quantised."""
    return matrix.expert is not None and matrix.layer.endswith(".gate_up_proj")


def _zero_points(matrix: MatrixTensors, layout: Layout) -> Tensor:
    """compressed-tensors packs them down the rows if it packs the codes, though its early versions did not."""
    part, num_rows, num_groups = "weight_zero_point", matrix.shape[0], _num_groups(matrix, layout)
    if matrix.dtype_of(part) == "I32":
        words = matrix.read(part, ["I32"], (_num_words(num_rows, layout), num_groups))
        return _unpack(_transposed(words), layout).T[matrix.rows]
    shape = (num_rows, num_groups) if layout.group_size else _ungrouped_shape(matrix, part)
    zeros = _unsigned(matrix, layout, part, matrix.read(part, ["I8"], shape))
    return zeros[matrix.rows] if layout.group_size else _for_each_row(matrix, zeros)


def _needed_zeros(matrix: MatrixTensors, layout: Layout, zeros: Tensor) -> Tensor | None:
    """Takes the zeros of all rows, so that all ranks agree. Some configs say `sym` wrongly; then the zeros count."""
    if layout.has_zeros or zeros.min() != zeros.max():
        return zeros[matrix.rows]
    if (zero := int(zeros.max())) != (middle := MIDDLE_CODES[layout.element]):
        cause = f"gives the zero point {zero}, but a symmetric one is {middle}; check the config's checkpoint_format"
        raise matrix.refusal("qzeros", cause)
    return None


def _groups(matrix: MatrixTensors, layout: Layout, part: str) -> Tensor | None:
    """Each input's group, or None if the groups are simply adjacent columns."""
    if not (layout.is_reordered or matrix.has(part)):
        return None
    num_inputs, num_groups = matrix.shape[1], _num_groups(matrix, layout)
    groups = matrix.read(part, ["I32", "I64"], (num_inputs,))
    is_adjacent = (groups == torch.arange(num_inputs) // (layout.group_size or num_inputs)).all()
    is_unset = layout.packing == "words" and (groups == -1).all()
    if not layout.is_reordered and (is_adjacent or is_unset):
        return None
    if groups.min() < 0 or groups.max() >= num_groups:
        raise matrix.refusal(part, f"names a group outside 0 to {num_groups - 1}")
    return groups


def _unsigned(matrix: MatrixTensors, layout: Layout, part: str, signed: Tensor) -> Tensor:
    codes = signed.view(torch.uint8).add_(MIDDLE_CODES[layout.element])
    if _is_4_bit(layout) and codes.numel() and codes.max() > 0xF:
        raise matrix.refusal(part, "has a value that does not fit in 4 bits")
    return codes


def _awq_rows(words: Tensor) -> Tensor:
    """From int32 [columns, rows / 8] to uint8 [rows, columns / 2], packed as the kernels take them."""
    by_word = _transposed(words).view(torch.uint8).unflatten(1, (len(words), 4))
    rows = torch.empty(len(by_word), 8, -(-len(words) // 2), dtype=torch.uint8)
    for row, nibble in enumerate(_AWQ_NIBBLES):
        rows[:, row] = _pack(by_word[..., nibble // 2] >> nibble % 2 * 4 & 0xF)
    return rows.flatten(0, 1)


def _transposed(words: Tensor) -> Tensor:
    """Unlike `contiguous`, this also gives a dimension of one the stride that a view as bytes needs."""
    return words.new_empty(words.shape[::-1]).copy_(words.T)


def _pack(codes: Tensor) -> Tensor:
    return pack_nibbles(F.pad(codes, (0, 1)) if codes.shape[1] % 2 else codes)


def _unpack(words: Tensor, layout: Layout) -> Tensor:
    return unpack_nibbles(words.view(torch.uint8)) if _is_4_bit(layout) else words.view(torch.uint8)


def _is_4_bit(layout: Layout) -> bool:
    return layout.element in ("int4", "fp4")


def _num_words(num_codes: int, layout: Layout) -> int:
    return -(-num_codes // (8 if _is_4_bit(layout) else 4))


def _num_groups(matrix: MatrixTensors, layout: Layout) -> int:
    return -(-matrix.shape[1] // layout.group_size) if layout.group_size else 1
