"""Collectives between GPUs. They run on the caller's stream, so a CUDA graph can hold them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from spillover.workers.distributed.collectives import LostRankError, add_in_order
from spillover.workers.distributed.one_shot import OneShotAllReduce

c10d: Any = torch.distributed.distributed_c10d  # torch's type stubs omit many of its names.

ORDERED_PIECE_BYTES = 16 << 20  # An ordered sum holds this much from every rank at once.
_ABORT_S = 2.0


class NcclCollectives:
    def __init__(self, backend: Any, is_batch_invariant: bool = False) -> None:
        """`backend` is torch's ProcessGroupNCCL."""
        self.one_shot: OneShotAllReduce | None = None  # takes the small sums
        self._backend = backend
        self._is_batch_invariant = is_batch_invariant

    def sum(self, x: Tensor) -> None:
        if self._is_batch_invariant:  # NCCL picks its algorithm, and so its order of additions, by the size.
            for piece in x.view(-1).split(ORDERED_PIECE_BYTES // x.element_size()):
                add_in_order(self.gather(piece).unbind(), piece)
        elif self.one_shot is not None and self.one_shot.takes(x):
            self.one_shot(x)
        else:
            _run(self._backend.allreduce, c10d.AllreduceOptions(), [x])

    def broadcast(self, x: Tensor) -> None:
        _run(self._backend.broadcast, c10d.BroadcastOptions(), [x])

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._backend.size(), *x.shape)
        _run(self._backend._allgather_base, c10d.AllgatherOptions(), gathered.view(-1), x.view(-1))
        return gathered

    def abort(self) -> None:
        """NCCL's abort blocks while a CUDA graph holds a collective, as a stuck step's does, so the wait is bounded."""
        aborting = threading.Thread(target=self._backend.abort, name="abort", daemon=True)
        aborting.start()
        aborting.join(_ABORT_S)


def _run(collective: Callable[..., Any], options: Any, *tensors: object) -> None:
    options.asyncOp = False  # On a stream of its own, NCCL would need two events a call.
    work = collective(*tensors, options)
    try:
        if work is not None:  # It is None when NCCL ran on the caller's stream, which already orders it.
            work.wait()
    except RuntimeError as error:
        raise LostRankError(str(error)) from error
