"""What the store has done since a router started, for the status page. Pure. A replica's own counts end with it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from spillover.hicache.status import CacheStatus


@dataclass(slots=True)
class _Life:
    name: Hashable
    counts: Counter[str] = field(default_factory=Counter)
    num_errors: int = 0


class StoreHistory:
    def __init__(self) -> None:
        self.totals = Counter[str]()  # `put_bytes`, `fetched_bytes`, `errors` and, of those, `damaged`
        self.last_error: tuple[str, float] | None = None  # and when it was first heard of
        self._lives: dict[int, _Life] = {}  # the latest of each replica

    def note(self, replica_id: int, life_name: Hashable, cache: CacheStatus, now: float) -> None:
        """`life_name` tells a replacement, which counts from zero, from a replica that was only out of touch."""
        life = self._lives.get(replica_id)
        if life is None or life.name != life_name:
            life = self._lives[replica_id] = _Life(life_name)
        counts = _counts(cache)
        self.totals += counts - life.counts
        life.counts = counts
        if cache.store and cache.store.num_errors != life.num_errors:
            life.num_errors = cache.store.num_errors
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
