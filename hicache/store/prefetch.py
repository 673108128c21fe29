"""Decides whether a request should use the store, and how long it may wait for it. The prefetch policies are:

best_effort    takes what arrived while the request was queued, and never waits
wait_complete  waits until the fetch ends or fails
timeout        waits for a fixed time, plus a time for each token
auto           fetches only what is quicker to fetch than to compute, by speeds measured as it runs
"""

import math

from spillover.clock import Clock
from spillover.hicache.config import CacheConfig
from spillover.hicache.store_connection import StoreConnection

_HALF_LIFE_S = 2.0
_SAMPLE_DECAY = 0.9
_NEGLIGIBLE_S = 0.02  # A wait this short is always accepted, since such small measurements are mostly noise.
_LOOKUP_SHARE = 0.05  # A request may spend this share of its prefill time on a lookup, even if lookups rarely hit.
_GRACE_S = 0.25
_TRIAL_INTERVAL_S = 10.0
_TRIAL_S = 0.25


class Average:
    """A ratio of two sums in which recent samples weigh most."""

    def __init__(self, clock: Clock) -> None:
        self.updated_at = -math.inf
        self._clock = clock
        self._total = self._weight = 0.0

    def add(self, total: float, weight: float = 1.0) -> None:
        kept = _SAMPLE_DECAY * 0.5 ** ((self._clock.now - self.updated_at) / _HALF_LIFE_S)
        self._total = kept * self._total + total
        self._weight = kept * self._weight + weight
        self.updated_at = self._clock.now

    def value(self, default: float) -> float:
        return self._total / self._weight if self._weight else default


class PrefetchAdvisor:
    def __init__(self, config: CacheConfig, store: StoreConnection, clock: Clock) -> None:
        self.prefill_s_per_token = Average(clock)
        self._policy = config.prefetch_policy
        self._page_size = config.page_size
        self._store = store
        self._clock = clock
        self.forget_store()

    def forget_store(self) -> None:
        self._fetch_s_per_page = Average(self._clock)
        self.lookup_s = Average(self._clock)
        self.lookup_hit_share = Average(self._clock)

    def time_fetch(self, seconds: float, num_pages: int) -> None:
        """Records a fetch's speed. A short fetch is mostly latency, so it counts only its share of a full batch's."""
        unshared_s = self.lookup_s.value(0.0) * max(0.0, 1 - num_pages / self._store.tuning.batch_size)
        self._fetch_s_per_page.add(max(seconds - unshared_s, seconds / self._store.tuning.batch_size), num_pages)

    def awaits_lookup(self, num_pages: int, num_saved: float) -> bool:
        """`num_saved` is the pages of prefill that they would save. For a checkpoint that is not `num_pages`."""
        compute_s = self._compute_s(num_saved)
        if self._policy != "auto" or compute_s == math.inf:
            return True
        fetch_s = 0.0 if self.num_trial_pages else self._fetch_s(num_pages)  # A trial fetch needs a lookup first.
        saving_s = self.lookup_hit_share.value(1.0) * max(0.0, compute_s - fetch_s)
        return self.lookup_s.value(0.0) <= _NEGLIGIBLE_S + _LOOKUP_SHARE * compute_s + saving_s

    def awaits_fetch(self, num_pages: int, num_saved: float, num_pages_ahead: int) -> bool:
        fetch_s = self._fetch_s(num_pages + num_pages_ahead)
        return self._policy != "auto" or fetch_s <= max(_NEGLIGIBLE_S, self._compute_s(num_saved))

    @property
    def fetch_s_per_token(self) -> float | None:
        return self._fetch_s(1) / self._page_size or None

    @property
    def reads_store(self) -> bool:
        """Whether a request with a batch of pages in the store would wait for them."""
        size = self._store.tuning.batch_size
        return self._store.up and self._policy != "best_effort" and self.awaits_fetch(size, size, 0)

    @property
    def num_trial_pages(self) -> int:
        """The size of the trial fetch that is due, or 0. A store that was slow is timed again now and then, on a short
        fetch that no request waits for.
        """
        if self._clock.now - self._fetch_s_per_page.updated_at < _TRIAL_INTERVAL_S:
            return 0
        return max(1, min(self._store.tuning.batch_size, int(_TRIAL_S / max(self._fetch_s(1), 1e-9))))

    def patience_s(self, num_pages: float) -> float:
        if self._policy == "best_effort":
            return 0.0
        if self._policy == "wait_complete":
            return math.inf
        if self._policy == "auto" and (compute_s := self._compute_s(num_pages)) < math.inf:
            return compute_s + _GRACE_S
        tuning = self._store.tuning
        return tuning.prefetch_timeout_base + tuning.prefetch_timeout_per_ki_token * num_pages * self._page_size / 1024

    def _compute_s(self, num_pages: float) -> float:
        return self.prefill_s_per_token.value(math.inf) * max(1, num_pages) * self._page_size

    def _fetch_s(self, num_pages: int) -> float:
        return self._fetch_s_per_page.value(0.0) * num_pages
