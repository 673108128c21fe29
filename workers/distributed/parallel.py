"""Tensor parallelism: which part of each dimension a rank owns, and the collectives that join the parts.

Nothing needs to divide evenly. Query heads follow their KV head; with more ranks than KV heads, several ranks hold
one KV head and split its query heads.
"""

import os
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from spillover.hicache.memory.layout import HeadShare

dist: Any = torch.distributed  # torch's type stubs omit many of its names.

_ABORT_S = 2.0


class LostRankError(RuntimeError):
    """A collective failed because another rank died or hung. The rank that raises this is not at fault."""


def _on_this_stream(options: Any) -> Any:
    """Runs the collective on the caller's stream. On a stream of its own, NCCL would need two events a call."""
    options.asyncOp = False
    return options


_ALL_REDUCE = _on_this_stream(dist.distributed_c10d.AllreduceOptions())
_ALL_GATHER = _on_this_stream(dist.distributed_c10d.AllgatherOptions())
_BROADCAST = _on_this_stream(dist.distributed_c10d.BroadcastOptions())


def _wait(work: Any) -> None:
    """`work` is None when NCCL ran on the caller's stream, which already orders it."""
    try:
        if work is not None:
            work.wait()
    except RuntimeError as error:
        raise LostRankError(str(error)) from error


def split(size: int, num_parts: int, index: int) -> range:
    """Part `index` of `range(size)`. If the split is uneven, the first parts have one element more."""
    base, extra = divmod(size, num_parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))


def split_heads(num_heads: int, num_kv_heads: int, num_ranks: int, rank: int) -> tuple[range, list[HeadShare]]:
    """A rank's query heads and KV heads."""
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        kv_heads = split(num_kv_heads, num_ranks, rank)
        return range(kv_heads.start * group, kv_heads.stop * group), [HeadShare(head) for head in kv_heads]
    head = next(head for head in range(num_kv_heads) if rank in split(num_ranks, num_kv_heads, head))
    holders = split(num_ranks, num_kv_heads, head)
    share = HeadShare(head, holders.index(rank), len(holders))
    queries = split(group, share.num_holders, share.holder)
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
    backend: Any = None  # NCCL on CUDA, gloo on a CPU
    can_be_graphed: bool = True  # False for gloo, which runs on the host, outside any CUDA graph

    @classmethod
    def join(cls, path: str, rank: int, size: int, uses_nccl: bool) -> "TPGroup":
        """`path` is the replica's `meeting_point`."""
        if size == 1:
            return cls()
        store = dist.FileStore(path)
        if uses_nccl:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            return cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options()))
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._threads = 1
        return cls(rank, size, dist.ProcessGroupGloo(store, rank, size, options), can_be_graphed=False)

    def part(self, size: int) -> slice:
        part = split(size, self.size, self.rank)
        return slice(part.start, part.stop)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduces `x` in place."""
        if self.backend is not None:
            _wait(self.backend.allreduce([x], _ALL_REDUCE))
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites `x` with rank 0's value."""
        if self.backend is not None:
            _wait(self.backend.broadcast([x], _BROADCAST))
        return x

    def concatenate(self, x: Tensor, size: int) -> Tensor:
        """All-gathers [tokens, this rank's part of size] into [tokens, size]."""
        if self.backend is None:
            return x
        widths = [len(split(size, self.size, rank)) for rank in range(self.size)]
        padded = torch.nn.functional.pad(x, (0, widths[0] - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        _wait(self.backend.allgather([parts], [padded], _ALL_GATHER))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def abort(self) -> None:
        """Frees a rank that waits in a collective for one that has died.

        NCCL's abort blocks while any CUDA graph holds a collective, as a stuck step's does, so the wait is bounded.
        """
        if self.backend is not None:
            aborting = threading.Thread(target=self.backend.abort, name="abort", daemon=True)
            aborting.start()
            aborting.join(_ABORT_S)
