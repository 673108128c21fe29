"""Tensor parallelism: which part of each dimension a rank owns, and the collectives that join the parts.

Nothing needs to divide evenly. Query heads follow their KV head; with more ranks than KV heads, several ranks hold
one KV head and split its query heads.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from spillover.hicache.memory.layout import HeadShare
from spillover.workers.distributed.collectives import Collectives
from spillover.workers.distributed.nccl import NcclCollectives
from spillover.workers.distributed.one_shot import OneShotAllReduce
from spillover.workers.distributed.shared_memory import SharedMemoryCollectives

dist: Any = torch.distributed  # torch's type stubs omit many of its names.


def split(size: int, num_parts: int, index: int) -> range:
    """Part `index` of `range(size)`. If the split is uneven, the first parts have one element more."""
    base, extra = divmod(size, num_parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))


def split_heads(num_heads: int, num_kv_heads: int, num_ranks: int, rank: int) -> tuple[range, list[HeadShare]]:
    """A rank's query heads and KV heads. Groups of recurrent heads are split as query heads are."""
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        kv_heads = split(num_kv_heads, num_ranks, rank)
        return range(kv_heads.start * group, kv_heads.stop * group), [HeadShare(head) for head in kv_heads]
    head = next(head for head in range(num_kv_heads) if rank in split(num_ranks, num_kv_heads, head))
    holders = split(num_ranks, num_kv_heads, head)
    share = HeadShare(head, holders.index(rank), len(holders))
    queries = share.part_of(group)
    return range(head * group + queries.start, head * group + queries.stop), [share]


def meeting_point() -> str:
    """Creates the in-memory file behind the FileStore in which ranks exchange addresses, and returns its path.

    torch's TCPStore would listen on a port that any local user can reach, and would ask DNS for loopback's name. The
    file is never closed, because torch writes to the path when it frees a group, which can happen at any time.
    """
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('spillover-ranks')}"


@dataclass(frozen=True)
class TPGroup:
    """One replica's tensor-parallel group. It is not torch's default group, so a process can hold several."""

    rank: int = 0
    size: int = 1
    collectives: Collectives | None = None
    # False for shared memory, whose collectives run in Python. That turns off CUDA graphs, and a CPU's recordings too.
    can_be_graphed: bool = True

    @classmethod
    def join(cls, path: str, rank: int, size: int, uses_nccl: bool, is_batch_invariant: bool = False) -> "TPGroup":
        """`path` is the replica's `meeting_point`. Through shared memory, sums are always batch-invariant."""
        if size == 1:
            return cls()
        store = dist.FileStore(path)
        if not uses_nccl:
            return cls(rank, size, SharedMemoryCollectives(store, rank, size), can_be_graphed=False)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
        nccl = NcclCollectives(backend, is_batch_invariant)
        if not is_batch_invariant:
            device = torch.device("cuda", torch.cuda.current_device())
            one_shot = OneShotAllReduce(dist.FileStore(path), rank, size, device)
            nccl.one_shot = one_shot if one_shot.open(nccl) else None
        return cls(rank, size, nccl)

    def part(self, size: int) -> slice:
        part = split(size, self.size, self.rank)
        return slice(part.start, part.stop)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduces `x` in place."""
        if self.collectives is not None:
            self.collectives.sum(x)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites `x` with rank 0's value."""
        if self.collectives is not None:
            self.collectives.broadcast(x)
        return x

    def concatenate(self, x: Tensor, size: int) -> Tensor:
        """All-gathers [tokens, this rank's part of size] into [tokens, size]."""
        if self.collectives is None:
            return x
        widths = [len(split(size, self.size, rank)) for rank in range(self.size)]
        parts = self.collectives.gather(torch.nn.functional.pad(x, (0, widths[0] - x.shape[1])).contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def abort(self) -> None:
        """Frees a rank that waits in a collective for one that has died."""
        if self.collectives is not None:
            self.collectives.abort()
