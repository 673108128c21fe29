"""Draws when each request is due. That is done before the run, so that a slow server cannot lower the offered load."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spillover.bench.serving.traffic.workloads import BenchConversation


class Schedule(NamedTuple):
    is_timed: bool  # False if everything is due at once, and only the concurrency limit paces it
    starts_s: list[float]  # of each conversation
    pauses_s: list[list[float]]  # before each of its turns
    priorities: list[list[float]]  # of each turn; in an untimed run, the lowest one waiting gets a free slot


def draw_schedule(
    conversations: Sequence[BenchConversation], seed: int, rate: float | None, burstiness: float, think_time_s: float
) -> Schedule:
    """`rate` is in requests a second. None follows a trace's clock, and with no trace it means infinity."""
    rng, number = np.random.default_rng([seed, 3]), len(conversations)
    sizes = [len(each.turns) for each in conversations]
    # Rounds are shuffled: in a fixed order, round-robin routing would keep a conversation on one replica by luck.
    priorities = [[index / number, *(np.arange(1, size) + rng.random(size - 1))] for index, size in enumerate(sizes)]
    pauses_s = [[0.0, *(rng.exponential(size=size - 1) * think_time_s)] for size in sizes]
    if rate is None and conversations[0].arrival_s is not None:
        return Schedule(True, [each.arrival_s or 0.0 for each in conversations], pauses_s, priorities)
    if rate is None or rate == math.inf:
        return Schedule(False, [0.0] * number, pauses_s, priorities)
    gaps = np.ones(number - 1) if burstiness == math.inf else rng.gamma(burstiness, size=number - 1)
    # Scale the gaps to their expected sum, so that even a short run is offered exactly the requested rate.
    gaps = np.maximum(gaps, 1e-12)
    gaps_s = gaps / gaps.sum() * sum(sizes[:-1]) / rate
    return Schedule(True, [0.0, *np.cumsum(gaps_s).tolist()], pauses_s, priorities)
