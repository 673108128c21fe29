"""The hit rates that no routing or eviction policy can be expected to beat."""

import math
from heapq import heapify, heappop, heappush

from spillover.plan.trace import Trace


def clairvoyant_hit_rate(trace: Trace, capacity_tokens: float = math.inf) -> float:
    """Of one cache that knows the future, and evicts the block that is needed latest, tails first (Belady's rule)."""
    size, capacity = trace.block_size, capacity_tokens / trace.block_size
    cached: dict[int, int] = {}  # each block's next use
    latest: list[tuple[int, int]] = []  # negated; a block's number is above its parent's
    num_hit = 0
    for request, next_uses in zip(trace.requests, _next_uses(trace), strict=True):
        num_blocks = next((i for i, block in enumerate(request.blocks) if block not in cached), len(request.blocks))
        num_hit += min(num_blocks * size, request.input_length - 1)
        for block, use in zip(request.blocks, next_uses, strict=True):
            if use is None:
                cached.pop(block, None)
            elif block in cached or not request.no_store:
                cached[block] = use
                heappush(latest, (-use, -block))
        while len(cached) > capacity:
            use, block = heappop(latest)
            if cached.get(-block) == -use:
                del cached[-block]
        if len(latest) > 4 * len(cached) + 1024:  # Most entries are of uses that have passed.
            heapify(latest := [(-use, -block) for block, use in cached.items()])
    return num_hit / trace.prompt_tokens


def _next_uses(trace: Trace) -> list[list[int | None]]:
    """For each block of each request, the next request whose prompt has it."""
    upcoming: dict[int, int] = {}
    uses = []
    for index, request in reversed(list(enumerate(trace.requests))):
        uses.append(list(map(upcoming.get, request.blocks)))
        upcoming.update(dict.fromkeys(request.blocks[: -(-request.input_length // trace.block_size)], index))
    return uses[::-1]
