import os
from contextlib import closing
from types import SimpleNamespace

import psutil
import torch

from spillover.hicache.memory.kv_memory import KVMemory, KVShape
from spillover.hicache.memory.layout import HeadShare

SHAPE = KVShape(num_layers=4, num_planes=2, page_size=64, head_dim=64, dtype=torch.bfloat16)
PAGES = 512


def pools(shared_pool=None):
    return closing(KVMemory(SHAPE, [HeadShare(0)], b"", torch.device("cpu"), PAGES, PAGES, shared_pool))


def test_both_pools_are_resident_before_their_first_use():
    before = psutil.Process().memory_info()
    with pools() as memory:
        after = psutil.Process().memory_info()
        assert os.fstat(memory.host_fd).st_blocks * 512 >= memory.layout.size_bytes
        assert (after.rss - after.shared) - (before.rss - before.shared) > 0.9 * memory.device_kv.nbytes


def test_pools_that_would_crowd_the_machine_are_left_to_fill_with_use(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=PAGES * SHAPE.size_bytes))
    with pools() as memory:
        assert os.fstat(memory.host_fd).st_blocks == 0


def test_joining_a_shared_host_pool_leaves_its_pages_as_they_are():
    with pools() as first:
        first.host_kv.fill_(3)
        with pools(f"/proc/self/fd/{first.host_fd}") as second:
            assert (second.host_kv == 3).all()
