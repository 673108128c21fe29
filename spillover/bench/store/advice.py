"""Recommends a store's `batch_size`, `threads` and `timeout_s` from the measured cases."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from spillover.bench.store.sweep import StoreCase
from spillover.hicache.config import StoreTuning
from spillover.hicache.store.reader import BATCHES_PER_LOOKUP

_NEARLY = 0.9  # This share of the best speed counts as a tie, since runs vary by about that much.
_HEADROOM = 4  # `timeout_s` should be this many times the slowest call.
_MAX_TIMEOUT_S = 3600
_BUDGETS = ("--duration", "--max-bytes")

_Settings = dict[tuple[int, int], list[StoreCase]]  # by threads and batch size: a case for each object size


def recommend(cases: Sequence[StoreCase], current: StoreTuning) -> dict[str, int]:
    """Picks the fastest at fetches, which requests wait for, then at puts. Ties go to `current`, or the least load.

    A setting is judged at the object size where it falls furthest behind. `timeout_s` is returned only if it must rise,
    since a short run does not see a store's worst moment. The result is empty if the run's budget left `current`
    unmeasured, since that may be the best.
    """
    in_use = current.threads, current.batch_size
    if any(case.skipped in _BUDGETS and (case.threads, case.batch_size) == in_use for case in cases):
        return {}
    settings: _Settings = defaultdict(list)
    for case in (case for case in cases if not case.skipped):
        settings[case.threads, case.batch_size].append(case)
    most_sizes = max(map(len, settings.values()))
    settings = {setting: own for setting, own in settings.items() if len(own) == most_sizes}
    for kind in "fetch", "put":
        settings = _fastest(settings, kind)
    threads, batch_size = chosen = min(settings, key=lambda each: (each != in_use, each))
    tuning = {"batch_size": batch_size, "threads": threads}
    slowest_s = max(
        times * case.latency_s(kind, 1)
        for case in settings[chosen]
        for kind, times in (("put", 1), ("fetch", 1), ("lookup", BATCHES_PER_LOOKUP))
    )
    if _HEADROOM * slowest_s > current.timeout_s:
        tuning["timeout_s"] = min(math.ceil(_HEADROOM * slowest_s), _MAX_TIMEOUT_S)
    return tuning


def _fastest(settings: _Settings, kind: str) -> _Settings:
    """Drops the settings that are clearly slower: those whose best turn is well behind another's worst."""
    surely: dict[int, float] = defaultdict(float)  # by object size: the best speed that a setting kept in every turn
    for case in chain(*settings.values()):
        surely[case.payload_bytes] = max(surely[case.payload_bytes], min(case.speeds[kind]))
    shares = {
        setting: min(1, *(max(case.speeds[kind]) / surely[case.payload_bytes] for case in own))
        for setting, own in settings.items()
    }
    return {setting: own for setting, own in settings.items() if shares[setting] >= _NEARLY * max(shares.values())}
