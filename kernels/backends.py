"""Picks a rank's kernels. A backend that is asked for and cannot run is an error, never a fallback."""

import importlib.util
import logging
import os

import torch

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels

logger = logging.getLogger("spillover")


def select_kernels(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    kv_dtype: torch.dtype | None = None,
    is_batch_invariant: bool = False,
) -> TorchKernels:
    """With `is_batch_invariant`, a token's results are the same bits in any batch. The cpu backend's always are."""
    is_float32 = dtype == torch.float32 and kv_dtype in (None, dtype)
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu" if is_float32 else "torch"
        if name == "torch" and not is_batch_invariant:
            logger.warning("the cpu backend computes and caches only in float32, so the slower torch backend runs")
    if is_batch_invariant and name not in ("cpu", "triton"):
        remedy = "triton" if device.type == "cuda" else "cpu, with --dtype float32 and --kv-cache-dtype auto"
        raise ConfigError(
            f"--enable-deterministic-inference cannot use the {name} backend, whose results depend on the batch; "
            f"use --attention-backend {remedy}"
        )
    if name == "cpu":
        if device.type != "cpu" or not is_float32:
            raise ConfigError("--attention-backend cpu needs --device cpu, --dtype float32 and --kv-cache-dtype auto")
        from spillover.kernels.cpu.backend import CpuKernels

        return CpuKernels(device, dtype)
    if name == "triton":
        _require(name, device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1", "triton")
        from spillover.kernels.cuda.backend import TritonKernels

        return TritonKernels(device, dtype, is_batch_invariant)
    if name == "flashinfer":
        _require(name, device.type == "cuda", "triton", "flashinfer")
        from spillover.kernels.cuda.flashinfer_backend import FlashInferKernels

        return FlashInferKernels(device, dtype)
    return TorchKernels(device, dtype)


def _require(backend: str, has_device: bool, *modules: str) -> None:
    if not has_device:
        raise ConfigError(f"--attention-backend {backend} needs --device cuda")
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"{module} is not installed; in Spillover's folder run: pip install '.[cuda]'")
