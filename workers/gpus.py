"""Detects a usable GPU. A GPU that torch cannot use gives an error or a warning, never a silent run on the CPU."""

import logging
import os
import re
from functools import cache
from pathlib import Path

import torch

from spillover.errors import ConfigError

_DEVICES = Path("/dev")
_DRIVER = Path("/proc/driver/nvidia/version")

logger = logging.getLogger("spillover")


def has_gpu() -> bool:
    if torch.cuda.is_available():
        return True
    # Look for a card that CUDA cannot use: NVML counts cards under any driver, and /dev lists them even if NVML fails.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (any(_DEVICES.glob("nvidia[0-9]*")) or (torch.version.cuda and torch.cuda.device_count())):
        return False
    if not torch.version.cuda:
        _warn_of_cpu_build()
        return False
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise ConfigError(
            f"this machine has an NVIDIA GPU, but torch {torch.__version__}, built for CUDA {torch.version.cuda}, "
            f"cannot use it with {_driver()}; update the driver, install a build of torch for an older CUDA, or "
            f"pass --device cpu. torch says: {str(error).strip().splitlines()[0]}"
        ) from None
    return True


@cache
def _warn_of_cpu_build() -> None:
    logger.warning("this machine has an NVIDIA GPU, but torch %s was built without CUDA", torch.__version__)


def _driver() -> str:
    version = re.search(r"\d+(\.\d+)+", _DRIVER.read_text()) if _DRIVER.exists() else None
    return f"driver {version[0]}" if version else "its driver"
