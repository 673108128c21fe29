"""The buckets: the numbers of tokens for which graphs are captured."""

from bisect import bisect_left
from collections.abc import Sequence

from spillover.workers.scheduler.step import SchedulerLimits

_DECODE_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
# A bucket of pieces costs a graph for each layer, so there are fewer. Past the last, a GPU computes a step for longer
# than its launches take, and padding would only add to that.
_PIECEWISE_BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))
_MAX_CPU_BUCKET = 32


def decode_buckets(limits: SchedulerLimits) -> list[int]:
    return _up_to(limits.max_samples, _DECODE_BUCKETS)


def piecewise_buckets(limits: SchedulerLimits) -> list[int]:
    return _up_to(limits.step_tokens, _PIECEWISE_BUCKETS)


def cpu_buckets(max_tokens: int) -> list[int]:
    """A bucket for every small size. On a CPU padding costs arithmetic, and a large step gains little from replay."""
    return list(range(1, min(max_tokens, _MAX_CPU_BUCKET) + 1))


def bucket_for(num_tokens: int, sizes: Sequence[int]) -> int:
    return sizes[bisect_left(sizes, num_tokens)]


def _up_to(max_tokens: int, sizes: Sequence[int]) -> list[int]:
    largest = min(max_tokens, sizes[-1])
    return [*(size for size in sizes if size < largest), largest]
