import os
from contextlib import closing

import psutil
import torch

from spillover.hicache.memory import kv_memory
from spillover.hicache.memory.kv_memory import KVMemory, KVShape
from spillover.hicache.memory.layout import HeadShare
from spillover.hicache.memory.machine import HostMemory

SHAPE = KVShape(num_layers=4, num_planes=2, page_size=64, head_dim=64, dtype=torch.bfloat16)
PAGES = 512


def pools(shared_pool=None):
    memory = KVMemory(SHAPE, [HeadShare(0)], b"", torch.device("cpu"), PAGES, PAGES, shared_pool)
    memory.wait_until_resident()
    return closing(memory)


def test_both_pools_are_resident_before_their_first_use():
    before = psutil.Process().memory_info()
    with pools() as memory:
        after = psutil.Process().memory_info()
        assert os.fstat(memory.host_fd).st_blocks * 512 >= memory.layout.size_bytes
        assert (after.rss - after.shared) - (before.rss - before.shared) > 0.9 * memory.device_kv.nbytes


def test_pools_that_would_crowd_the_machine_are_left_to_fill_with_use(monkeypatch):
    monkeypatch.setattr(kv_memory, "host_memory", lambda: HostMemory(*[PAGES * SHAPE.size_bytes] * 3))
    with pools() as memory:
        assert os.fstat(memory.host_fd).st_blocks == 0


def test_joining_a_shared_host_pool_leaves_its_pages_as_they_are():
    with pools() as first:
        first.host_kv.fill_(3)
        with pools(f"/proc/self/fd/{first.host_fd}") as second:
            assert (second.host_kv == 3).all()
