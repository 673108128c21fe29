"""Measures a device's peak memory bandwidth, matmul rate and host-to-device bandwidth, and times kernels on it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from spillover.kernels.backends import select_kernels

_MAX_RUNS = 100
_CACHE_FLUSH_BYTES = 256 << 20  # several times a card's L2, or the L3 that a CPU core sees
_GPU_FLUSH_PASSES = 4  # about 0.4 ms on an H100, which outlasts Python's part of a launch


@dataclass(frozen=True, slots=True)
class DeviceLimits:
    memory_bytes_per_s: float  # read and written together
    matmul_flops: float  # per second
    host_to_device_bytes_per_s: float  # from pinned memory; on a CPU, a plain copy


def measure_limits(device: torch.device, dtype: torch.dtype) -> DeviceLimits:
    """Takes about a second, and 1.5 GiB of a GPU's memory, which it gives back."""
    limits = DeviceLimits(_memory_rate(device), _matmul_rate(device, dtype), _host_to_device_rate(device))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return limits


def device_seconds(
    run: Callable[[], object], device: torch.device, *, is_cold: bool = False, budget_s: float = 0.1
) -> float:
    """The median time of `run` after a warm-up call, from as many calls as fit the budget, and at least three.

    `is_cold` empties the caches before each call, as a model's other layers would. That also keeps a GPU busy while
    `run` is being launched, so a short kernel is timed without Python.
    """
    is_cuda = device.type == "cuda"
    flush = torch.zeros(_CACHE_FLUSH_BYTES // 4 if is_cold else 0, device=device)
    num_passes = 0 if not is_cold else _GPU_FLUSH_PASSES if is_cuda else 1

    def once() -> float:
        for _ in range(num_passes):
            flush.sum()  # Flush by reading: a write would leave dirty lines for `run` to write back.
        if not is_cuda:
            began = time.perf_counter()
            run()
            return time.perf_counter() - began
        with torch.cuda.device(device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    once()
    deadline, times = time.perf_counter() + budget_s, [once() for _ in range(3)]
    while len(times) < _MAX_RUNS and time.perf_counter() < deadline:
        times.append(once())
    return statistics.median(times)


def _memory_rate(device: torch.device) -> float:
    """Takes the faster of a read and a copy, since which one wins depends on the machine."""
    source = torch.ones((1 << 30 if device.type == "cuda" else 1 << 28) // 4, device=device)
    first, second = source.chunk(2)
    read_s = device_seconds(source.sum, device, is_cold=True)
    copy_s = device_seconds(lambda: second.copy_(first), device, is_cold=True)
    return source.nbytes / min(read_s, copy_s)


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Uses random values, since a GPU clocks higher on zeros, and a small size where a CPU may emulate 16 bits."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    x, weight, out = torch.randn(3, size, size, dtype=dtype, device=device)
    products: list[Callable[[], object]] = [lambda: torch.mm(x, weight.T, out=out)]
    if device.type == "cpu" and dtype == torch.float32:
        # Try each library and keep the best, since torch's default leaves most of an AMD core idle.
        products.append(partial(select_kernels("cpu", device, dtype).linear(weight.bfloat16()), x))
        if torch.backends.mkldnn.is_available():
            products.append(partial(F.linear, x.to_mkldnn(), weight.to_mkldnn()))
    return 2 * size**3 / min(device_seconds(product, device) for product in products)


def _host_to_device_rate(device: torch.device) -> float:
    source = torch.ones(1 << 27, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty_like(source, device=device)
    return source.nbytes / device_seconds(lambda: target.copy_(source, non_blocking=True), device)
