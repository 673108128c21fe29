"""Times a decode's all-reduces between two ranks. The second rank is a child that makes the same calls.

python -m spillover.bench.kernels.all_reduce DEVICE DTYPE SHAPE MEETING_POINT MEETING_POINT
"""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from spillover.bench.kernels.case import Inputs, Work
from spillover.bench.kernels.shapes import SHAPES
from spillover.bench.limits import device_seconds
from spillover.errors import ConfigError
from spillover.process import children
from spillover.workers.distributed.nccl import NcclCollectives
from spillover.workers.distributed.parallel import TPGroup, meeting_point

_TOKEN_COUNTS = (1, 16, 256)
_SUMS_PER_RUN = 64  # as in a step of 32 layers

Times = list[tuple[str, Work, dict[str, float]]]  # a size, its work, and the seconds of each way to sum


def time_all_reduces(inputs: Inputs, shape_name: str) -> Times:
    if inputs.device.type == "cuda" and torch.cuda.device_count() < 2:
        raise ConfigError("NCCL needs two GPUs")
    arguments = [inputs.device.type, str(inputs.dtype).removeprefix("torch."), shape_name]
    arguments += [meeting_point(), meeting_point()]
    with ExitStack() as cleanup:
        cleanup.callback(children.stop, [children.spawn_module(__name__, *arguments)])
        return _run_rank(0, arguments, cleanup)


def _run_rank(rank: int, arguments: Sequence[str], cleanup: ExitStack) -> Times:
    device_type, dtype_name, shape_name, usual_path, ordered_path = arguments
    is_cuda = device_type == "cuda"
    if is_cuda:
        torch.cuda.set_device(rank)
    group = TPGroup.join(usual_path, rank, 2, is_cuda)
    cleanup.callback(group.abort)
    hidden_size, dtype = SHAPES[shape_name].hidden_size, getattr(torch, dtype_name)
    tensors = [torch.zeros(count, hidden_size, dtype=dtype, device=device_type) for count in _TOKEN_COUNTS]
    seconds = {"ours": [_seconds(group, x) for x in tensors]}
    if isinstance(group.collectives, NcclCollectives):
        group.collectives.one_shot, _kept_mapped = None, group.collectives.one_shot
        seconds["nccl"] = [_seconds(group, x) for x in tensors]
        ordered = TPGroup.join(ordered_path, rank, 2, is_cuda, is_batch_invariant=True)
        cleanup.callback(ordered.abort)
        seconds["deterministic"] = [_seconds(ordered, x) for x in tensors]
    return [
        (f"{len(x)} tokens, 2 ranks", Work(3 * x.nbytes), {name: each[index] for name, each in seconds.items()})
        for index, x in enumerate(tensors)
    ]


def _seconds(group: TPGroup, x: Tensor) -> float:
    """On a GPU the sums are replayed from a graph, as a decode's are."""

    def run() -> None:
        for _ in range(_SUMS_PER_RUN):
            group.sum(x)

    if not x.is_cuda:
        return device_seconds(run, x.device, budget_s=0) / _SUMS_PER_RUN  # With no budget, both ranks run it as often.
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        run()
    return device_seconds(graph.replay, x.device, budget_s=0) / _SUMS_PER_RUN


if __name__ == "__main__":
    _run_rank(1, sys.argv[1:], ExitStack())
    signal.pause()  # Rank 0 may still be reading this rank's memory, and ends it when it is done.
