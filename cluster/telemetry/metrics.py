"""Prometheus metrics. The router counts requests and tokens itself; the rest is read off each replica's status.

Tokens are counted once, when their request is answered, from the same numbers as its `usage`. Every series that an
alert reads starts at 0, because Prometheus's `increase` misses a series that first appears with a higher value.
"""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from spillover.cluster.buckets import LENGTH_BOUNDS, TOKEN_GAP_BOUNDS_S, WAIT_BOUNDS_S, Bounds, Buckets
from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.roster import Member
from spillover.cluster.telemetry.recent import RecentTraffic
from spillover.cluster.transport.link import Link
from spillover.hicache.status import TRANSFER_BUCKETS_S, CachedTokens, Counters, TransferTotals
from spillover.hicache.transfers import Failure
from spillover.workers.messages import ReplicaStatus

_LABELS = ("model_name", "replica")
_THROUGHPUT_WINDOW_S = 10.0
_HIT_RATE_WINDOW_REQUESTS = 256

_NO_ERRORS = dict.fromkeys(get_args(Failure), 0)
_NO_DROPS = {"queue_full": 0, "evicted": 0, "full": 0}
_NO_SKIPS = dict.fromkeys(("below_threshold", "slower", "deadline", "store_down", "host_full", "queue_full"), 0)
_NO_TRANSFERS = {direction: TransferTotals() for direction in ("offload", "load", "put", "fetch")}

_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of answered requests.",
    "generation_tokens_total": "Generated tokens of answered requests.",
    "num_requests_total": "Finished requests.",
    "num_aborted_requests_total": "Requests that were aborted or cancelled, or failed.",
    "num_migrated_requests_total": "Requests that left this replica for another.",
    "predicted_cached_tokens_total": "Tokens that the router expected to be cached, when it picked this replica.",
    "matched_cached_tokens_total": "Tokens that were, for the same requests.",
    "mispredicted_cached_tokens_total": "The differences between the two, request by request.",
    "resumed_cached_tokens_total": "Tokens that requests from another replica did not have to compute again.",
}
# Each gauge has a help text, and a function of the status and the page size that returns None for an unknown value.
_GAUGES: dict[str, tuple[str, Callable[[ReplicaStatus, int], float | None]]] = {
    "num_running_reqs": ("Requests being computed.", lambda status, _: status.running),
    "num_queue_reqs": ("Requests waiting.", lambda status, _: status.waiting),
    "num_used_tokens": ("Tokens of the device pool in use.", lambda status, page: status.cache.device.in_use * page),
    "token_usage": (
        "Share of the device pool in use.",
        lambda status, _: status.cache.device.in_use / status.cache.device.total,
    ),
    "kv_evictable_tokens": (
        "Tokens of the device pool that are cached and not in use.",
        lambda status, page: status.cache.device.cached * page,
    ),
    "max_total_num_tokens": (
        "Tokens that the device pool holds.",
        lambda status, page: status.cache.device.total * page,
    ),
    "hicache_host_used_tokens": (
        "Tokens of the host pool that are cached or in use.",
        lambda status, page: (status.cache.host.total - status.cache.host.free) * page,
    ),
    "hicache_host_total_tokens": (
        "Tokens that the host pool holds.",
        lambda status, page: status.cache.host.total * page,
    ),
    "storage_attached": ("1 if a store is attached.", lambda status, _: status.cache.store is not None),
    "storage_up": (
        "1 if a store is attached, and neither down nor degraded.",
        lambda status, _: (store := status.cache.store) is not None and store.health == "up",
    ),
    "storage_degraded": (
        "1 if the store answers, but its puts or its fetches fail.",
        lambda status, _: (store := status.cache.store) is not None and store.degraded,
    ),
    "storage_used_bytes": (
        "Bytes that the store holds, if it can tell.",
        lambda status, _: status.cache.store.size_bytes if status.cache.store else None,
    ),
}
_REPLICA_COUNTERS: dict[str, tuple[str, Callable[[ReplicaStatus], int]]] = {
    "num_retracted_requests_total": ("Preemptions.", lambda status: status.num_preemptions),
    "num_non_finite_requests_total": (
        "Requests that failed because the model computed NaN or infinity for them.",
        lambda status: status.num_non_finite,
    ),
    "num_healed_requests_total": (
        "Requests that were computed again without the cache, since the pages that they hit may have been spoilt.",
        lambda status: status.num_healed,
    ),
}
# Each counter has a help text, the name of an extra label, and a function that returns a count for each label value.
_CACHE_COUNTERS: dict[str, tuple[str, str, Callable[[Counters], dict[str, int]]]] = {
    "evicted_tokens_total": ("Tokens evicted.", "tier", lambda c: {"device": 0, "host": 0} | c.evicted_tokens),
    "storage_errors_total": (
        "Failed store calls and damaged objects.",
        "reason",
        lambda c: _NO_ERRORS | c.storage_errors,
    ),
    "dropped_writes_total": ("Pages that were not put in the store.", "reason", lambda c: _NO_DROPS | c.dropped_writes),
    "skipped_fetches_total": ("Requests that went without a fetch.", "reason", lambda c: _NO_SKIPS | c.skipped_fetches),
    "transfer_bytes_total": (
        "Bytes moved between tiers.",
        "direction",
        lambda c: {direction: totals.size_bytes for direction, totals in (_NO_TRANSFERS | c.transfers).items()},
    ),
}


def _histograms(buckets: Buckets) -> dict[str, tuple[str, Bounds]]:
    return {
        "time_to_first_token_seconds": (
            "From admission to the first token.",
            buckets.time_to_first_token_s or WAIT_BOUNDS_S,
        ),
        "e2e_request_latency_seconds": (
            "From admission to the last token.",
            buckets.e2e_request_latency_s or WAIT_BOUNDS_S,
        ),
        "queue_time_seconds": ("Spent waiting in the replica before being scheduled.", WAIT_BOUNDS_S),
        "prompt_tokens_histogram": ("Prompt tokens of each answered request.", buckets.prompt_tokens or LENGTH_BOUNDS),
        "generation_tokens_histogram": (
            "Generated tokens of each answered request.",
            buckets.generation_tokens or LENGTH_BOUNDS,
        ),
    }


class RequestMetrics:
    """The series of one replica's requests. Their labels are bound once, to save a lookup for every token."""

    def __init__(
        self,
        counters: dict[str, Counter],
        histograms: dict[str, Histogram],
        cached: dict[str, Counter],
        recent: RecentTraffic,
        gap_bounds_s: Bounds,
    ) -> None:
        # Inter-token latency is counted by hand, because `Histogram.observe` takes two locks for every token.
        self.gap_counts = [0] * (len(gap_bounds_s) + 1)
        self.gap_sum_s = 0.0
        self._gap_bounds_s = gap_bounds_s
        self._counters = counters
        self._histograms = histograms
        self._cached = cached
        self._recent = recent
        self._steps: deque[tuple[float, int]] = deque()  # time, tokens
        self._prompts: deque[tuple[int, int]] = deque(maxlen=_HIT_RATE_WINDOW_REQUESTS)  # cached tokens, all tokens

    def stepped(self, num_tokens: int, now: float) -> None:
        self._steps.append((now, num_tokens))
        while self._steps[0][0] < now - _THROUGHPUT_WINDOW_S:
            self._steps.popleft()

    def first_token(self, elapsed_s: float, queue_time_s: float) -> None:
        self._histograms["time_to_first_token_seconds"].observe(elapsed_s)
        self._histograms["queue_time_seconds"].observe(queue_time_s)
        self._recent.first_token(elapsed_s, time.monotonic())

    def next_token(self, elapsed_s: float) -> None:
        self.gap_counts[bisect_left(self._gap_bounds_s, elapsed_s)] += 1
        self.gap_sum_s += elapsed_s

    def finished(self, elapsed_s: float) -> None:
        self._counters["num_requests_total"].inc()
        self._histograms["e2e_request_latency_seconds"].observe(elapsed_s)

    def count_output(self, num_tokens: int) -> None:
        self._counters["generation_tokens_total"].inc(num_tokens)
        self._histograms["generation_tokens_histogram"].observe(num_tokens)

    def count_prompt(self, num_tokens: int, cached: CachedTokens) -> None:
        self._counters["prompt_tokens_total"].inc(num_tokens)
        for tier, num_cached in asdict(cached).items():
            self._cached[tier].inc(num_cached)
        self._histograms["prompt_tokens_histogram"].observe(num_tokens)
        self._prompts.append((cached.total, num_tokens))
        self._recent.finished(num_tokens, cached, time.monotonic())

    def matched(self, predicted: CachedTokens, actual: CachedTokens, is_resumed: bool) -> None:
        self._counters["predicted_cached_tokens_total"].inc(predicted.total)
        self._counters["matched_cached_tokens_total"].inc(actual.total)
        self._counters["mispredicted_cached_tokens_total"].inc(abs(predicted.total - actual.total))
        if is_resumed:
            self._counters["resumed_cached_tokens_total"].inc(actual.total)

    def migrated(self) -> None:
        self._counters["num_migrated_requests_total"].inc()

    def aborted(self) -> None:
        self._counters["num_aborted_requests_total"].inc()

    def throughput(self) -> float:
        since = time.monotonic() - _THROUGHPUT_WINDOW_S
        return sum(num_tokens for at, num_tokens in self._steps if at >= since) / _THROUGHPUT_WINDOW_S

    def hit_rate(self) -> float:
        return sum(cached for cached, _ in self._prompts) / max(1, sum(total for _, total in self._prompts))


class Metrics(Collector):
    def __init__(
        self, config: ServerConfig, members: Callable[[], Sequence[Member]], links: Mapping[int, Link]
    ) -> None:
        """Each scrape reads the fleet's present `members`, and the router's open `links` by replica id."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.recent = RecentTraffic()
        self._prefix = f"{config.metrics_prefix}:"
        self._model_name = config.served_model_name
        self._members = members
        self._links = links
        self._gap_bounds_s = config.buckets.inter_token_latency_s or TOKEN_GAP_BOUNDS_S
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._counters = {
            name: Counter(self._prefix + name, text, _LABELS, registry=self._registry)
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(self._prefix + name, text, _LABELS, registry=self._registry, buckets=bounds)
            for name, (text, bounds) in _histograms(config.buckets).items()
        }
        self._cached = Counter(
            self._prefix + "cached_tokens_total",
            "Prompt tokens of answered requests that a tier supplied.",
            (*_LABELS, "cache_source"),
            registry=self._registry,
        )
        self._requests: dict[int | None, RequestMetrics] = {}

    def of_replica(self, replica_id: int | None) -> RequestMetrics:
        """The id None counts the requests that ended while they waited for a replica."""
        if replica_id not in self._requests:
            self._requests[replica_id] = self._bind(self._labels(replica_id))
        return self._requests[replica_id]

    def render(self) -> bytes:
        for member in self._members():
            self.of_replica(member.id)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A series that a replica reports disappears when it stops, and its replacement starts at 0."""
        known = [(self._labels(link.id), link.status) for link in self._links.values() if link.status]
        yield from self._collect_members()
        yield from self._collect_gauges()
        yield from self._collect_counters(known)
        yield self._collect_transfer_times(known)
        yield self._collect_token_gaps()

    def _collect_members(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(self._prefix + "replica_up", "1 if this router can send it requests.", labels=_LABELS)
        failures = CounterMetricFamily(
            self._prefix + "replica_failures_total", "Times it was replaced.", labels=_LABELS
        )
        for member in self._members():
            link = self._links.get(member.id)
            up.add_metric(self._labels(member.id), link is not None and link.state == "ready")
            failures.add_metric(self._labels(member.id), member.num_failures)
        yield from (up, failures)

    def _collect_gauges(self) -> Iterator[Metric]:
        ready = [link for link in self._links.values() if link.is_serving]
        for name, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(self._prefix + name, text, labels=_LABELS)
            for link in ready:
                if link.status and link.info and (value := read(link.status, link.info.page_size)) is not None:
                    gauge.add_metric(self._labels(link.id), value)
            yield gauge
        for name, text, measure in (
            ("gen_throughput", f"Tokens a second over {_THROUGHPUT_WINDOW_S:g} s.", RequestMetrics.throughput),
            (
                "cache_hit_rate",
                f"Cached share of the last {_HIT_RATE_WINDOW_REQUESTS} prompts.",
                RequestMetrics.hit_rate,
            ),
        ):
            gauge = GaugeMetricFamily(self._prefix + name, text, labels=_LABELS)
            for link in ready:
                gauge.add_metric(self._labels(link.id), measure(self.of_replica(link.id)))
            yield gauge

    def _collect_counters(self, known: list[tuple[list[str], ReplicaStatus]]) -> Iterator[Metric]:
        for name, (text, read_count) in _REPLICA_COUNTERS.items():
            counter = CounterMetricFamily(self._prefix + name, text, labels=_LABELS)
            for labels, status in known:
                counter.add_metric(labels, read_count(status))
            yield counter
        for name, (text, label, read) in _CACHE_COUNTERS.items():
            counter = CounterMetricFamily(self._prefix + name, text, labels=(*_LABELS, label))
            for labels, status in known:
                for value, count in read(status.cache.counters).items():
                    counter.add_metric([*labels, value], count)
            yield counter

    def _collect_transfer_times(self, known: list[tuple[list[str], ReplicaStatus]]) -> Metric:
        histogram = HistogramMetricFamily(
            self._prefix + "transfer_seconds", "Duration of each transfer.", labels=(*_LABELS, "direction")
        )
        bounds = [*map(str, TRANSFER_BUCKETS_S), "+Inf"]
        for labels, status in known:
            for direction, totals in (_NO_TRANSFERS | status.cache.counters.transfers).items():
                counts = accumulate(totals.buckets or [0] * len(bounds))
                histogram.add_metric([*labels, direction], list(zip(bounds, counts, strict=True)), totals.seconds)
        return histogram

    def _collect_token_gaps(self) -> Metric:
        histogram = HistogramMetricFamily(
            self._prefix + "inter_token_latency_seconds", "From one token of a request to the next.", labels=_LABELS
        )
        bounds = [*map(floatToGoString, self._gap_bounds_s), "+Inf"]
        for replica_id, series in self._requests.items():
            buckets = list(zip(bounds, accumulate(series.gap_counts), strict=True))
            histogram.add_metric(self._labels(replica_id), buckets, series.gap_sum_s)
        return histogram

    def _bind(self, labels: list[str]) -> RequestMetrics:
        return RequestMetrics(
            {name: counter.labels(*labels) for name, counter in self._counters.items()},
            {name: histogram.labels(*labels) for name, histogram in self._histograms.items()},
            {tier: self._cached.labels(*labels, tier) for tier in CachedTokens.__struct_fields__},
            self.recent,
            self._gap_bounds_s,
        )

    def _labels(self, replica_id: int | None) -> list[str]:
        return [self._model_name, "none" if replica_id is None else str(replica_id)]
