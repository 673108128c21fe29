"""Small all-reduces between GPUs as one kernel, in which each rank reads all the others' memory over NVLink.

A decode's sum is a few kilobytes, so its cost is the hops of NCCL's ring. The kernel is torch's, on its symmetric
memory. That is not a stable API, so it is used only if every rank has set it up and has seen it agree with NCCL.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from itertools import combinations
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch._C._autograd import DeviceType

from spillover.workers.distributed.collectives import Collectives

logger = logging.getLogger("spillover")

MAX_BYTES = 256 << 10  # Every rank reads every other's whole tensor, so a larger one is left to NCCL.
_ALIGNMENT_BYTES = 16
_DTYPES = (torch.bfloat16, torch.float32)  # the kernel has no others
_GROUP = "spillover"
_SET_UP_TIMEOUT = timedelta(seconds=30)

_c10d: Any = torch.distributed.distributed_c10d  # torch's type stubs omit many of its names.
_native: Any = torch._C._distributed_c10d


class OneShotAllReduce:
    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self._store = _c10d.PrefixStore("one-shot", store)
        self._group = _c10d.ProcessGroup(self._store, rank, size)  # torch's registry does not keep it alive.
        self._device = device
        self._buffer = torch.empty(0)

    def takes(self, x: Tensor) -> bool:
        """It depends on nothing that differs between ranks."""
        is_aligned = x.nbytes % _ALIGNMENT_BYTES == 0 and x.storage_offset() == 0
        return x.dtype in _DTYPES and 0 < x.nbytes <= MAX_BYTES and is_aligned

    def __call__(self, x: Tensor) -> None:
        shared = self._buffer[: x.nbytes].view(x.dtype).view(x.shape)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", _GROUP, x)

    def open(self, nccl: Collectives) -> bool:
        """Whether it can be used, on which all ranks agree. Rank 0 logs the outcome."""
        devices = nccl.gather(torch.tensor(self._device.index or 0, device=self._device)).tolist()
        stages: list[Callable[[], object]] = [
            lambda: _require_nvlink(devices),
            self._allocate,
            lambda: _native._SymmetricMemory.rendezvous(self._buffer, _GROUP),
            *(self._trial(nccl, dtype) for dtype in _DTYPES),
        ]
        for stage in stages:  # A rank must not enter a stage that waits for one which has given up.
            reason = _attempt(stage)
            if nccl.gather(torch.tensor(int(bool(reason)), device=self._device)).any():
                self._log(f"all-reduces use NCCL at every size, since {reason or 'another rank has no other way'}")
                return False
        self._log(f"all-reduces of up to {MAX_BYTES >> 10} KiB use symmetric memory, and larger ones NCCL")
        return True

    def _allocate(self) -> None:
        try:
            # torch numbers a process's rendezvous, so one that has made any is out of step with new ranks. The name is
            # never unregistered, which refuses a second group here.
            _native._register_process_group(_GROUP, self._group)
        except RuntimeError:
            raise RuntimeError("an earlier replica in this process has had the symmetric memory") from None
        self._store.set_timeout(_SET_UP_TIMEOUT)
        memory = _native._SymmetricMemory
        memory.set_group_info(_GROUP, self._group.rank(), self._group.size(), self._store)
        self._buffer = memory.empty_strided_p2p((MAX_BYTES,), (1,), torch.uint8, self._device)

    def _trial(self, nccl: Collectives, dtype: torch.dtype) -> Callable[[], None]:
        """Small whole numbers add up exactly in any order."""
        noise = torch.Generator().manual_seed(self._group.rank())
        x = torch.randint(-4, 5, (MAX_BYTES // dtype.itemsize,), generator=noise).to(self._device, dtype)
        nccl.sum(expected := x.clone())

        def run() -> None:
            self(x)
            if not torch.equal(x, expected):
                raise RuntimeError("the sum through symmetric memory differs from NCCL's")

        return run

    def _log(self, outcome: str) -> None:
        if self._group.rank() == 0:
            logger.info(outcome)


def _require_nvlink(devices: list[int]) -> None:
    """The kernel signals by atomic operations on other GPUs' memory, which PCIe does not carry."""
    links = _native._detect_dma_connectivity(DeviceType.CUDA, "nvlink").matrix
    if not all(links[first][second] for first, second in combinations(devices, 2)):
        raise RuntimeError("NVLink does not join all the GPUs")


def _attempt(stage: Callable[[], object]) -> str:
    """Why the stage failed, or nothing. Another version of torch may lack a name or take other arguments."""
    try:
        stage()
    except (RuntimeError, AttributeError, TypeError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""
