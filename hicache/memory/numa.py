"""Places a rank's host pool on the NUMA node of its GPU, so that copies do not cross between sockets."""

import ctypes
import platform
from pathlib import Path

_MBIND = {"x86_64": 237, "aarch64": 235}  # glibc has no wrapper
_MPOL_PREFERRED = 1  # Unlike MPOL_BIND, a full node then spills over instead of killing the rank.


def prefer_node_of_gpu(
    pci_address: str, address: int, size_bytes: int, devices: Path = Path("/sys/bus/pci/devices")
) -> bool:
    """Call it before the memory is first touched. Returns False if the GPU has no node or the kernel declines."""
    try:
        node = int((devices / pci_address / "numa_node").read_text())
    except (OSError, ValueError):
        return False
    if node < 0 or platform.machine() not in _MBIND:
        return False
    mask = (ctypes.c_uint64 * (node // 64 + 1))()
    mask[-1] = 1 << node % 64
    call = (_MBIND[platform.machine()], address, size_bytes, _MPOL_PREFERRED, ctypes.addressof(mask), node + 2, 0)
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, call)) == 0)
