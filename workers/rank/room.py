"""Keeps a rank within --mem-fraction-static of its GPU: measures the room for the pools, and then verifies it.

torch's allocator keeps what it has taken, so the card's free memory after the largest steps shows their peak, with
graphs, NCCL and fragmentation counted. Those steps are also the last before serving, and what they took is left to the
allocator as one block, in which every later step's large tensors fit.
"""

import gc
from collections.abc import Sequence

import torch

from spillover.errors import ConfigError
from spillover.units import format_size
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.rank.graphs.capture import CAPTURING
from spillover.workers.rank.runner import Runner
from spillover.workers.rank.warmup import run_largest_steps, start_runner
from spillover.workers.setup import Setup

# Of the card, for what comes only with the real pools: the copy kernels, and the GPU's page tables for the host pool.
SPARE_SHARE = 0.01


def page_bytes(setup: Setup, rank: int) -> int:
    """What a page id takes on this rank, in the model's pool and the draft model's."""
    return sum(each.kv_shape.size_bytes * len(each.kv_heads(rank)) for each in setup.models)


def measure_room(setup: Setup, models: Sequence[Decoder], group: TPGroup) -> int:
    """How many pages fit beside all else that serving needs. `models` are the model, and the draft model if any."""
    release_memory(setup.device)
    runners = []
    for each, model in zip(setup.models, models, strict=True):
        pool = torch.zeros(each.pool_shape(group.rank, 2), dtype=each.kv_shape.dtype, device=each.device)
        runners.append(start_runner(each, model, pool, group, is_rehearsal=True))
    spare_bytes, total_bytes = _spare_at_peak(setup, runners)
    del runners
    release_memory(setup.device)
    num_more_pages = int((spare_bytes - SPARE_SHARE * total_bytes) // page_bytes(setup, group.rank))
    return num_more_pages + 1  # The rehearsal had one page, and the scratch page.


def verify_room(setup: Setup, runners: Sequence[Runner], rank: int, num_pages: int) -> None:
    """Call it last, once the pools of `num_pages` are in place."""
    spare_bytes, _ = _spare_at_peak(setup, runners)
    if spare_bytes < 0:
        fitting_pages = int(num_pages + spare_bytes // page_bytes(setup, rank))
        fitting_tokens = setup.layout.max_tokens(fitting_pages, setup.kv_shape.page_size)
        raise ConfigError(
            f"with its pool in place, the largest step passes --mem-fraction-static {setup.config.mem_fraction_static} "
            f"by {format_size(int(-spare_bytes))}. Another process may have taken memory on the GPU; if not, pass a "
            f"--max-total-tokens below {fitting_tokens:,}"
        )


def _spare_at_peak(setup: Setup, runners: Sequence[Runner]) -> tuple[float, int]:
    """The bytes of the fraction that the largest steps leave unused, and the bytes of the card."""
    release_memory(setup.device)
    for each, runner in zip(setup.models, runners, strict=True):
        run_largest_steps(each, runner)
    _join_cached_blocks(setup.device)
    free_bytes, total_bytes = torch.cuda.mem_get_info(setup.device)
    return free_bytes - (1 - setup.config.mem_fraction_static) * total_bytes, total_bytes


def _join_cached_blocks(device: torch.device) -> None:
    """Replaces the allocator's cached blocks with one of the same total size.

    Separate blocks never merge. If a small tensor landed in the largest, the next large tensor would need a new one.
    """
    peak_bytes = torch.cuda.memory_reserved(device)
    release_memory(device)
    torch.empty(max(0, peak_bytes - torch.cuda.memory_reserved(device)), dtype=torch.uint8, device=device)


def release_memory(device: torch.device) -> None:
    """Gives the card back all that no tensor uses. Reference cycles may hold a closed runner's pool and graphs."""
    gc.collect()
    with CAPTURING, torch.cuda.device(device):  # Another replica of this process may be capturing a graph.
        torch.cuda.empty_cache()
