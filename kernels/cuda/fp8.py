"""Conversion to and from a pool's elements, which may be float8_e4m3fn: sign, 4 exponent bits biased by 7, mantissa.

Triton has no such type before sm_89, and its interpreter rounds it wrongly. In those cases a pool is passed as int8 and
decoded with bit operations. Writes always use bit operations, which are cheap and round alike on every card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def as_bits(pool: Tensor) -> Tensor:
    return pool.view(torch.int8) if pool.element_size() == 1 else pool


@triton.jit  # type: ignore[untyped-decorator]
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores as the pointers' type. To FP8 it rounds to nearest even and saturates. Infinity and NaN become NaN."""
    if pointers.dtype.element_ty == tl.int8:
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Floats near 2**14 are 2**-9 apart, as FP8's subnormals are, so the addition does the rounding.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 0x3C800000, subnormal, normal)  # 2**-6
        code = tl.where(bits & 0x7FFFFFFF >= 0x7F800000, 0x7F, code)
        values = (code | ((bits >> 24) & 0x80)).to(tl.int8)
    tl.store(pointers, values, mask=mask)


@triton.jit  # type: ignore[untyped-decorator]
def load_widened(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loads as `dtype`, exactly, with zeros where masked."""
    values = tl.load(pointers, mask=mask, other=0.0)
    if pointers.dtype.element_ty == tl.int8:
        # Shifted into a float16's fields, the value is right, subnormals too, except that it is 2**8 too small.
        fields = (values.to(tl.int16) << 7) & ~0x4000
        fields = tl.where(values & 0x7F == 0x7F, 0x7E00, fields).to(tl.int16)  # NaN would otherwise read as 480.
        values = fields.to(tl.float16, bitcast=True) * 256.0
    return values.to(dtype)
