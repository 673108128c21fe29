"""Picks a rank's kernels. A backend that is asked for and cannot run is an error, never a fallback."""

import importlib.util
import os

import torch

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels


def select_kernels(name: str, device: torch.device, dtype: torch.dtype) -> TorchKernels:
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu" if dtype == torch.float32 else "torch"
    if name == "cpu":
        if device.type != "cpu" or dtype != torch.float32:
            raise ConfigError("--attention-backend cpu needs --device cpu and --dtype float32")
        from spillover.kernels.cpu.backend import CpuKernels

        return CpuKernels(device, dtype)
    if name == "triton":
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ConfigError("--attention-backend triton needs --device cuda")
        if importlib.util.find_spec("triton") is None:
            raise ConfigError("Triton is not installed; in Spillover's folder run: pip install '.[cuda]'")
        from spillover.kernels.cuda.backend import TritonKernels

        return TritonKernels(device, dtype)
    return TorchKernels(device, dtype)
