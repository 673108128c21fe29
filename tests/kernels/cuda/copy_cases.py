"""Checks of the Triton backend's page copies against the reference, shared by the interpreter's tests and the GPU's."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tests.kernels.cuda.triton_cases import (
    REFERENCE,
    STEPS,
    assert_same_bits,
    check_step,
    ids,
    sparse_empty,
    triton_kernels,
)


@dataclass(frozen=True)
class Copy:
    num_copied: int = 3
    layers: tuple = (0, 3)  # the range, of 3, to which both pools are sliced
    kv_heads: int = 2
    page_size: int = 16
    dim: int = 64
    trailer_bytes: int = 64
    planes: int = 2


COPIES = {
    "all layers": Copy(),
    "one layer": Copy(layers=(1, 2)),
    "last layers": Copy(layers=(1, 3)),
    "no pages": Copy(num_copied=0),
    "tiny planes and an unaligned trailer": Copy(kv_heads=3, page_size=4, dim=6, trailer_bytes=12),
    "planes longer than a tile": Copy(num_copied=1, layers=(0, 2), page_size=128, dim=80, trailer_bytes=16),
    "more tiles than programs": Copy(num_copied=7, kv_heads=3, page_size=32),
    "one plane": Copy(layers=(1, 3), kv_heads=1, planes=1, dim=576),
}
MOVEMENTS = ["offload", "load", "clone"]


@contextmanager
def host_memory(shape, dtype, device):
    """Shared memory that `device` can address, as the host pool is."""
    memory = sparse_empty(shape, dtype, "cpu")
    if device == "cpu":
        yield memory
        return
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    try:
        yield memory
    finally:
        torch.cuda.synchronize()
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))


@contextmanager
def side_stream(device):
    if device == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def random_bits(shape, dtype):
    """Includes NaNs with payloads and denormals, which a copy must not normalise."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def move(kernels, movement, device_kv, host_kv, device_pages, other_pages):
    if movement == "clone":
        kernels.clone_pages(device_kv, device_pages, other_pages)
    else:
        getattr(kernels, f"{movement}_pages")(device_kv, host_kv, device_pages, other_pages)


def check_copy(device, dtype, copy, movement):
    torch.manual_seed(0)
    num_pages = 2 * copy.num_copied + 1
    page_shape = (3, copy.planes, copy.page_size, copy.dim)
    payload = math.prod(page_shape)
    layers = slice(*copy.layers)
    pages = torch.randperm(num_pages).tolist()

    def run(kernels, device_kv, host, pages_device):
        host_kv = host[..., :payload].unflatten(-1, page_shape)[:, :, layers]
        device_pages, other_pages = ids(pages[1::2], pages_device), ids(pages[2::2], pages_device)
        move(kernels, movement, device_kv[layers], host_kv, device_pages, other_pages)

    expected_kv = random_bits((3, num_pages, copy.planes, copy.kv_heads, copy.page_size, copy.dim), dtype)
    expected_host = random_bits((copy.kv_heads, num_pages + 2, payload + copy.trailer_bytes // dtype.itemsize), dtype)
    device_kv = expected_kv.to(device, copy=True)
    with host_memory(expected_host.shape, dtype, device) as host:
        host.copy_(expected_host)
        as_integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        run(REFERENCE, expected_kv.view(as_integers), expected_host.view(as_integers), "cpu")
        with side_stream(device):
            run(triton_kernels(device, torch.float32), device_kv, host, device)
        assert_same_bits(host, expected_host)
        assert_same_bits(device_kv, expected_kv)


def check_far_round_trip(device, num_layers, num_heads):
    """Sends the last page of pools of over 2**31 elements through a clone, an offload and a load."""
    dtype, plane_shape = torch.float16, (16, 64)
    kernels = triton_kernels(device, dtype)
    last = 2**31 // (num_layers * 2 * num_heads * math.prod(plane_shape)) * 8 // 5
    device_kv = sparse_empty((num_layers, last + 1, 2, num_heads, *plane_shape), dtype, device)
    page = random_bits(device_kv[:, last].shape, dtype)
    device_kv[:, last] = page
    # An odd trailer makes the kernel count strides in single elements, where they overflow soonest.
    with host_memory((num_heads, last + 1, page.numel() // num_heads + 1), dtype, device) as host:
        host_kv = host[..., :-1].unflatten(-1, (num_layers, 2, *plane_shape))
        with side_stream(device):
            kernels.clone_pages(device_kv, ids([last], device), ids([last - 1], device))
            kernels.offload_pages(device_kv, host_kv, ids([last - 1], device), ids([last], device))
            kernels.load_pages(device_kv, host_kv, ids([last - 2], device), ids([last], device))
        assert_same_bits(host_kv[:, last].permute(1, 2, 0, 3, 4), page)
        assert_same_bits(device_kv[:, last - 2], page)


def check_copies_beside_attention(device):
    """The engine's page copies come from threads other than the forward pass's."""
    with ThreadPoolExecutor(2) as threads:
        copies = [threads.submit(check_copy, device, torch.float32, Copy(), movement) for movement in MOVEMENTS]
        check_step(device, torch.float32, STEPS["mixed"])
        for copy in copies:
            copy.result()
