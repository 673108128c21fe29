"""The hit rates that no routing or eviction policy can be expected to beat."""

import math
from collections import defaultdict
from heapq import heapify, heappop, heappush

from spillover.plan.trace import Trace


def clairvoyant_hit_rate(trace: Trace, capacity_tokens: float = math.inf, page_size: int | None = None) -> float:
    """The hit rate under Belady's rule: one cache that knows the future evicts what is needed latest, tails first."""
    page_size = min(page_size or trace.block_size, trace.block_size)
    sizes = _sizes(trace, page_size)
    room = capacity_tokens if capacity_tokens == math.inf else capacity_tokens // page_size * page_size
    cached: dict[int, int] = {}  # each block's next use
    held: dict[int, float] = defaultdict(int)  # how many of each block's leading tokens are cached
    latest: list[tuple[int, int]] = []  # a heap of (-next use, -block); a child's number is above its parent's
    num_hit = 0.0
    for request, next_uses in zip(trace.requests, _next_uses(trace), strict=True):
        num_hit += min(_leading_tokens(request.blocks, held, trace.block_size), request.input_length - 1)
        for block, use in zip(request.blocks, next_uses, strict=True):
            if use is None:
                cached.pop(block, None)
                room += held.pop(block, 0)
            elif block in cached or not request.no_store:
                cached[block] = use
                heappush(latest, (-use, -block))
                if not request.no_store:
                    room -= sizes[block] - held[block]
                    held[block] = sizes[block]
        while room < 0:
            use, block = -latest[0][0], -latest[0][1]
            if cached.get(block) != use:
                heappop(latest)
            elif held[block] > -room:
                held[block], room = held[block] + room, 0
            else:
                room += held.pop(block)
                del cached[block]
        if len(latest) > 4 * len(cached) + 1024:  # Most of the heap is stale, so rebuild it.
            heapify(latest := [(-use, -block) for block, use in cached.items()])
    return num_hit / trace.prompt_tokens


def _leading_tokens(blocks: list[int], held: dict[int, float], block_size: int) -> float:
    num_whole = next((index for index, block in enumerate(blocks) if held.get(block, 0) < block_size), len(blocks))
    return sum(held.get(block, 0) for block in blocks[: num_whole + 1])


def _sizes(trace: Trace, page_size: int) -> dict[int, int]:
    """The room that each block of a prompt needs: a short one takes only the pages that it fills."""
    sizes: dict[int, int] = defaultdict(int)
    for request in trace.requests:
        padded = -(-request.input_length // page_size) * page_size
        for block, start in zip(request.blocks, range(0, request.input_length, trace.block_size), strict=False):
            sizes[block] = max(sizes[block], min(trace.block_size, padded - start))
    return sizes


def _next_uses(trace: Trace) -> list[list[int | None]]:
    """For each block of each request, the next request whose prompt has it."""
    upcoming: dict[int, int] = {}
    uses = []
    for index, request in reversed(list(enumerate(trace.requests))):
        uses.append(list(map(upcoming.get, request.blocks)))
        upcoming.update(dict.fromkeys(request.blocks[: -(-request.input_length // trace.block_size)], index))
    return uses[::-1]
