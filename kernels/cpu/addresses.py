"""Kernels see only addresses, so a wrapper checks every dtype, shape and stride here first.

A step makes some 300 calls, each on a few kilobytes, so the checks only read attributes, and run no torch operation.
They turn off `__torch_function__`, or a recording would intercept every read, which would more than double its time.
"""

import torch
from torch import Tensor

from spillover.kernels.types import pool_strides


def mismatch(tensor: Tensor, layout: str, dtype: torch.dtype, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"expected {dtype} {list(shape)} on the CPU, {layout}; "
        f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device} with strides {tensor.stride()}"
    )


def address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    with torch._C.DisableTorchFunction():
        if tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous() and tensor.is_cpu:
            return tensor.data_ptr()
    raise mismatch(tensor, "contiguous", dtype, shape)


def address_and_stride(tensor: Tensor, shape: tuple[int, int, int]) -> tuple[int, int]:
    """Checks a [tokens, heads, dim] tensor, and returns its address and token stride."""
    with torch._C.DisableTorchFunction():
        if tensor.dtype is torch.float32 and tensor.shape == shape and tensor.is_cpu:
            token_stride, head_stride, dim_stride = tensor.stride()
            if dim_stride == 1 and (head_stride == shape[2] or shape[1] == 1):
                return tensor.data_ptr(), token_stride
    raise mismatch(tensor, "contiguous within a token", torch.float32, shape)


def pool_address(kv: Tensor, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Checks one layer of the pool, and returns its address, plane stride and head stride."""
    with torch._C.DisableTorchFunction():
        if kv.dtype is torch.float32 and kv.shape == shape and kv.is_cpu:
            return kv.data_ptr(), *pool_strides(kv)
    raise mismatch(kv, "as a layer of the pool", torch.float32, shape)
