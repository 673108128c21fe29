"""Pinning without a GPU. The stand-in for CUDA keeps the ranges that are registered, and fails on cue."""

import math
import mmap
import os
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch

from spillover.errors import ConfigError
from spillover.hicache.memory import pinning
from spillover.hicache.memory.layout import HeadShare, HostLayout
from spillover.hicache.memory.machine import HostMemory

GIB = 1 << 30
ADDRESS = 1 << 40
LAYOUT = HostLayout(root=b"", heads=[HeadShare(0), HeadShare(1)], num_pages=2000, payload_bytes=1 << 20)


class Cuda:
    def __init__(self):
        self.registered = {}
        self.max_bytes = math.inf
        self.free_bytes = 64 * GIB

    def cudaHostRegister(self, address, size_bytes, flags):
        if sum(self.registered.values()) + size_bytes > self.max_bytes:
            return 2
        self.registered[address] = size_bytes
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]

    def host_memory(self):
        return HostMemory(64 * GIB, self.free_bytes - sum(self.registered.values()), 64 * GIB)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(pinning, "host_memory", cuda.host_memory)
    monkeypatch.setattr(pinning, "_uses_host_addresses", lambda device: True)
    return cuda


def pin():
    with open(os.memfd_create("empty")) as pool:
        return pinning.pin(ADDRESS, pool.fileno(), LAYOUT, torch.device("cuda", 0))


def test_pieces_cover_the_pool_and_split_no_object_and_no_page_of_memory(cuda):
    pieces = pin()
    *starts, end = accumulate(cuda.registered.values(), initial=0)
    assert (pieces, end) == ([ADDRESS + start for start in starts], LAYOUT.size_bytes)
    assert GIB // 2 < max(cuda.registered.values()) <= GIB
    assert all(start % LAYOUT.object_bytes == 0 == start % mmap.PAGESIZE for start in starts)
    pinning.unpin(pieces, torch.device("cuda", 0))
    assert not cuda.registered


def test_a_card_that_would_map_the_pieces_apart_gets_one(cuda, monkeypatch):
    monkeypatch.setattr(pinning, "_uses_host_addresses", lambda device: False)
    pin()
    assert cuda.registered == {ADDRESS: LAYOUT.size_bytes}


@pytest.mark.parametrize(("limit", "cause"), [("max_bytes", "CUDA error 2"), ("free_bytes", "no more free memory")])
def test_a_failure_says_how_much_fitted_and_leaves_nothing_pinned(cuda, limit, cause):
    setattr(cuda, limit, 2.5 * GIB)
    with pytest.raises(ConfigError, match=rf"only 1\.9 GiB of a host pool of 3\.9 GiB .*{cause}.*--hicache-size"):
        pin()
    assert not cuda.registered
