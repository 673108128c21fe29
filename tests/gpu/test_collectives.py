"""Sums between ranks: over NCCL and symmetric memory with two cards or more, and through the host's memory with one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from spillover.workers.distributed.one_shot import MAX_BYTES
from spillover.workers.distributed.parallel import TPGroup, meeting_point

SIZES = [7, 4096, MAX_BYTES // 2, 4 * MAX_BYTES]  # of bfloat16: too odd for one shot, small, at its limit, and past it


def run_rank(paths, device, rank, size, uses_nccl):
    if device == "cuda":
        torch.cuda.set_device(rank if uses_nccl else 0)
    noise = torch.randn(size, SIZES[-1], generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    fast, ordered = (TPGroup.join(path, rank, size, uses_nccl, bool(index)) for index, path in enumerate(paths))
    for group, parts in [(fast, noise.round()), (ordered, noise)]:  # Whole numbers add up exactly in any order.
        expected = sum(parts[1:], parts[0])
        for count in SIZES:
            x = parts[rank, :count].clone()
            assert torch.equal(group.sum(x), expected[:count])
            if group.can_be_graphed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                    group.sum(x)
                x.copy_(parts[rank, :count])
                graph.replay()
                assert torch.equal(x, expected[:count])
                graph.reset()
    uses_one_shot = uses_nccl and fast.collectives.one_shot is not None
    fast.abort()
    ordered.abort()
    return uses_one_shot


def test_sums_are_right_at_every_size_in_graphs_too_and_ordered_when_asked(device, record_property):
    num_cards = torch.cuda.device_count() if device == "cuda" else 0
    size, paths = 4 if num_cards >= 4 else 2, [meeting_point(), meeting_point()]
    with ProcessPoolExecutor(size, multiprocessing.get_context("spawn")) as ranks:
        results = [ranks.submit(run_rank, paths, device, rank, size, num_cards > 1) for rank in range(size)]
        (uses_one_shot,) = {each.result() for each in results}
    record_property("uses_symmetric_memory", uses_one_shot)
