"""What the kernels' tiles and grids depend on in a GPU."""

from typing import NamedTuple

import torch

KIB = 1024


class Card(NamedTuple):
    arch: int  # the compute capability, as in sm_90
    num_sms: int
    shared_bytes: int  # the most that one program may use

    @property
    def converts_fp8(self) -> bool:
        return self.arch >= 89

    def multiplies_fp8(self, dtype: torch.dtype) -> bool:
        """Whether weights with `fp8_inputs` get FP8 matmuls. Float32 is chosen for its accuracy, so it keeps that."""
        return self.converts_fp8 and dtype.itemsize == 2


A100 = Card(80, 108, 163 * KIB)
INTERPRETER = Card(80, 2, 99 * KIB)  # It has two SMs, so that a small batch is split as a real one is on a GPU.


def read_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(10 * found.major + found.minor, found.multi_processor_count, shared_bytes)
