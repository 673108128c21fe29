"""From a store's measured cases to the tuning that suits it: `batch_size`, `threads` and `timeout_s`."""

import math
from collections import defaultdict
from collections.abc import Sequence

from spillover.bench.store_sweep import Case
from spillover.hicache.config import StoreTuning
from spillover.hicache.reader import BATCHES_PER_LOOKUP

_NEARLY = 0.9  # of the best speed counts as no slower: runs differ by about as much
_HEADROOM = 4  # `timeout_s` over the slowest call
_MAX_TIMEOUT_S = 3600
_BUDGETS = ("--duration", "--max-bytes")


def recommend(cases: Sequence[Case], current: StoreTuning) -> dict[str, int]:
    """Requests wait for fetches, so those decide first, and puts among equals. Then `current`, or the least load.

    A setting is judged at the object size where it falls furthest behind. `timeout_s` is given only if it must rise,
    since a short run does not see a store's worst moment. Nothing is given if the run's budget left `current`
    unmeasured, since it may be the best.
    """
    in_use = current.threads, current.batch_size
    if any(case.skipped in _BUDGETS and (case.threads, case.batch_size) == in_use for case in cases):
        return {}
    settings: dict[tuple[int, int], list[Case]] = defaultdict(list)
    for case in (case for case in cases if not case.skipped):
        settings[case.threads, case.batch_size].append(case)
    most_sizes = max(map(len, settings.values()))
    settings = {setting: own for setting, own in settings.items() if len(own) == most_sizes}
    for kind in "fetch", "put":
        best: dict[int, float] = defaultdict(float)
        for case in (case for own in settings.values() for case in own):
            best[case.payload_bytes] = max(best[case.payload_bytes], case.bytes_per_s(kind))
        shares = {
            setting: min(case.bytes_per_s(kind) / best[case.payload_bytes] for case in own)
            for setting, own in settings.items()
        }
        settings = {each: own for each, own in settings.items() if shares[each] >= _NEARLY * max(shares.values())}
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
