"""Totals of the store's traffic and errors since the router started, for the status page.

A replica's counters restart at 0 when it is replaced, so the router adds up their increases.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from spillover.hicache.status import CacheStatus


@dataclass(slots=True)
class _LastReport:
    process: Hashable
    counts: Counter[str] = field(default_factory=Counter)
    num_errors: int = 0


class StoreHistory:
    def __init__(self) -> None:
        self.totals = Counter[str]()  # `put_bytes`, `fetched_bytes`, `errors` and, of those, `damaged`
        self.last_error: tuple[str, float] | None = None  # with the time of its first report
        self._reports: dict[int, _LastReport] = {}  # by replica id

    def note(self, replica_id: int, process: Hashable, cache: CacheStatus, now: float) -> None:
        """`process` identifies the replica's process: a replacement counts from 0, but one that reconnects does not."""
        last = self._reports.get(replica_id)
        if last is None or last.process != process:
            last = self._reports[replica_id] = _LastReport(process)
        counts = _counts(cache)
        self.totals += counts - last.counts
        last.counts = counts
        if cache.store and cache.store.num_errors != last.num_errors:
            last.num_errors = cache.store.num_errors
            if cache.store.last_error:
                self.last_error = cache.store.last_error, now


def _counts(cache: CacheStatus) -> Counter[str]:
    moved = {direction: totals.size_bytes for direction, totals in cache.counters.transfers.items()}
    errors = cache.counters.storage_errors
    return Counter(
        put_bytes=moved.get("put", 0),
        fetched_bytes=moved.get("fetch", 0),
        errors=sum(errors.values()),
        damaged=errors.get("damaged", 0),
    )
