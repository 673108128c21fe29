"""The memory behind a rank's page ids: the device pool, and the host pool that its sidecar also maps.

Both are faulted in at start if the machine has memory to spare. A page fault takes longer than the copy that fills the
page, and the first hits after a restart would otherwise pay for one in each pool.
"""

import math
import mmap
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from spillover.hicache.memory.layout import HeadShare, HostLayout
from spillover.hicache.memory.machine import host_memory
from spillover.hicache.memory.numa import prefer_node_of_gpu
from spillover.hicache.memory.pinning import pin, unpin
from spillover.hicache.memory.resident import populate

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


@dataclass(frozen=True)
class KVShape:
    """The shape of one KV head of one page."""

    num_layers: int  # of the full group; the pool has a slot for each
    num_planes: int  # K and V, or MLA's one latent
    page_size: int
    head_dim: int
    dtype: torch.dtype

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return (self.num_layers, self.num_planes, self.page_size, self.head_dim)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.dims) * self.dtype.itemsize


def new_host_pool() -> int:
    """Returns an empty memfd. It needs no room in /dev/shm, and is freed with the last process that uses it."""
    return os.memfd_create("spillover-host-pool")


def new_device_pool(dims: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(dims, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(dims) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(dims)


def as_words(pool: torch.Tensor) -> torch.Tensor:
    """The pool's bits, as the widest integers that divide a head. torch takes as long over a byte as over a word."""
    return pool.view(_WORDS[math.gcd(8, pool.shape[-1] * pool.itemsize)])


def fault_in(pool: torch.Tensor) -> threading.Thread:
    """Starts to make a pool in host memory resident. It may be in use meanwhile."""
    is_affordable = pool.nbytes <= host_memory().free_bytes // 4  # Other replicas may be allocating at this moment.
    size_bytes = pool.nbytes if is_affordable else 0
    # The thread holds `pool`, and not only its address, so the memory stays mapped.
    thread = threading.Thread(target=lambda: populate(pool.data_ptr(), size_bytes), name="fault-in", daemon=True)
    thread.start()
    return thread


class KVMemory:
    def __init__(
        self,
        shape: KVShape,
        heads: list[HeadShare],
        root: bytes,
        device: torch.device,
        device_pages: int,
        host_pages: int,
        shared_pool: str | None = None,
    ) -> None:
        """When several ranks hold this rank's KV head, `shared_pool` is the path of the host pool that they share."""
        layers, planes, tokens, dim = shape.dims
        # [layer, page, K/V, head, token, dim]
        self.device_kv = new_device_pool((layers, device_pages, planes, len(heads), tokens, dim), shape.dtype, device)

        self.layout = HostLayout(
            root=root,
            heads=heads,
            num_pages=host_pages,
            payload_bytes=shape.size_bytes,
            page_size=tokens,
            num_runs=layers * planes,
        )
        self.host_fd = new_host_pool() if shared_pool is None else os.open(shared_pool, os.O_RDWR)
        os.ftruncate(self.host_fd, self.layout.size_bytes)
        flat = torch.frombuffer(mmap.mmap(self.host_fd, self.layout.size_bytes), dtype=shape.dtype)
        stride = self.layout.object_bytes // shape.dtype.itemsize
        # [head, page, layer, K/V, token, dim]
        self.host_kv = flat.as_strided(
            (len(heads), host_pages, *shape.dims),
            (host_pages * stride, stride, planes * tokens * dim, tokens * dim, dim, 1),
        )
        self._pinned: list[int] = []
        self._faulting: list[threading.Thread] = []
        if device.type != "cuda":
            self._faulting = [fault_in(self.device_kv), fault_in(flat)]
            return
        card: Any = torch.cuda.get_device_properties(device)
        pci_address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        prefer_node_of_gpu(pci_address, flat.data_ptr(), self.layout.size_bytes)
        try:
            self._pinned = pin(flat.data_ptr(), self.host_fd, self.layout, device)
        except BaseException:
            os.close(self.host_fd)
            raise

    def wait_until_resident(self) -> None:
        """The pools can be used before this. It returns at once if the machine could not spare their memory."""
        for thread in self._faulting:
            thread.join()

    def close(self) -> None:
        if self._pinned:
            unpin(self._pinned, self.device_kv.device)
        os.close(self.host_fd)
