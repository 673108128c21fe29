import ctypes
import mmap
from pathlib import Path

import pytest

from spillover.hicache.memory.numa import prefer_node_of_gpu

CARD = "0000:3b:00.0"


@pytest.mark.parametrize("node", ["0", "-1", None])
def test_the_pool_prefers_its_gpus_node_where_it_has_one(tmp_path, node):
    if node:
        (tmp_path / CARD).mkdir()
        (tmp_path / CARD / "numa_node").write_text(f"{node}\n")
    pool = mmap.mmap(-1, 1 << 20)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pool))
    maps = Path("/proc/self/numa_maps")
    placed = prefer_node_of_gpu(CARD, address, len(pool), tmp_path)
    assert placed == (node == "0" and maps.exists())
    assert not placed or f"{address:x} prefer:0" in maps.read_text()
