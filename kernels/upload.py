"""Copies values from the host to a device without waiting for its stream, as a copy from pageable memory would."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Sequence[float], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """On a CPU the result may share an array's memory."""
    return staged(values, device, dtype).to(device, non_blocking=True)


def staged(values: np.ndarray | Sequence[float], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """For a GPU it is pinned memory, which torch's allocator reuses only after pending copies from it have run."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor
