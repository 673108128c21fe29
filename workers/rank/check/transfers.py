"""Checks what moves values without computing them: the page copies, on the real pools, and the collectives."""

import torch
from torch import Tensor

from spillover.hicache.memory.kv_memory import KVMemory, as_words
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank.check.compare import OTHER_BACKEND, check_failed

_VALUES = 1 << 16


def check_copies(memory: KVMemory, kernels: TorchKernels) -> None:
    """Runs each copy kernel, which also compiles it before a request needs it.

    It uses the pools' last pages, where an offset is likeliest to overflow, and leaves zeros in them.
    """
    device_kv, host_kv, share = memory.device_kv, memory.host_kv, memory.layout.heads[0]
    device_words, host_words = as_words(device_kv), as_words(host_kv)
    ours = [device_kv.shape[1] - 1, device_kv.shape[1] - 2]
    # Ranks that share a host pool each use pages of their own.
    theirs = [*range(host_kv.shape[1])[::-1][share.holder :: share.num_holders][:2]]
    noise = torch.Generator(device_kv.device).manual_seed(0)

    def ids(pages: list[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int32, device=device_kv.device)

    def fill(pages: list[int]) -> Tensor:
        """Fills the pages with random bytes, and returns those."""
        content = device_words.new_empty(device_words[:, : len(pages)].shape)
        content.random_(torch.iinfo(content.dtype).min, None, generator=noise)
        device_words[:, pages] = content
        return content

    def expect(copy: str, actual: Tensor, expected: Tensor) -> None:
        if not torch.equal(actual, expected):
            raise check_failed(f"a page's bytes changed in {copy}", OTHER_BACKEND)

    content = fill(ours)
    kernels.clone_pages(device_kv, ids(ours[:1]), ids(ours[1:]))
    expect("a copy within the device pool", device_words[:, ours], content[:, [0, 0]])
    if theirs:
        sources = ours[: len(theirs)]
        content = fill(sources)
        kernels.offload_pages(device_kv, host_kv, ids(sources), ids(theirs))
        in_host_order = content.permute(3, 1, 0, 2, 4, 5).cpu()  # On a GPU this also waits for the offload.
        expect("an offload to the host pool", host_words[:, theirs], in_host_order)
        fill(sources)
        for layers in [slice(1), slice(1, None)][: len(device_kv)]:  # A load moves a few layers at a time.
            kernels.load_pages(device_kv[layers], host_kv[:, :, layers], ids(sources[::-1]), ids(theirs))
        expect("a load from the host pool", device_words[:, sources[::-1]], content)
    device_words[:, ours] = host_words[:, theirs] = 0


def check_collectives(group: TPGroup, device: torch.device, dtype: torch.dtype) -> None:
    """Small whole numbers add up exactly in any dtype and order."""
    if group.size == 1:
        return
    noise = torch.Generator().manual_seed(0)
    large = torch.randint(-2, 3, (group.size, 4 * _VALUES), generator=noise).to(device, dtype)
    parts = large[:, :_VALUES]  # A small all-reduce may take another path than a large one.
    results = {
        "all-reduce": (group.sum(parts[group.rank].clone()), parts.sum(0)),
        "large all-reduce": (group.sum(large[group.rank].clone()), large.sum(0)),
        "all-gather": (group.concatenate(parts[:, group.part(_VALUES)], _VALUES), parts),
        "broadcast": (group.broadcast(parts[group.rank].clone()), parts[0]),
    }
    for name, (actual, expected) in results.items():
        if not torch.equal(actual, expected):
            raise check_failed(f"the {name} between ranks gave wrong values", "try NCCL_P2P_DISABLE=1 or --tp-size 1")
