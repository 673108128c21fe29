"""Prometheus metrics. The router counts requests and tokens itself; the rest is read off each replica's status.

Tokens are counted once, when their request is answered, from the same numbers as its `usage`. Every series that an
alert reads starts at 0, because Prometheus's `increase` misses a series that first appears with a higher value.

Only the router's event loop counts and scrapes, so the counts are plain numbers. prometheus-client's own metrics would
take two locks for every token.
"""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, get_args

from msgspec.structs import asdict
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from spillover.cluster.buckets import LENGTH_BOUNDS, TOKEN_GAP_BOUNDS_S, WAIT_BOUNDS_S, Bounds, Buckets
from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.roster import Member, UpdateState, UpdateStatus
from spillover.cluster.telemetry.recent import RecentTraffic
from spillover.cluster.telemetry.refusals import Refusals
from spillover.cluster.transport.link import Link
from spillover.hicache.status import TRANSFER_BUCKETS_S, CachedTokens, CacheMiss, MissReason, TransferTotals
from spillover.hicache.transfers import Failure
from spillover.workers.messages import ReplicaStatus

_THROUGHPUT_WINDOW_S = 10.0
_HIT_RATE_WINDOW_REQUESTS = 256

_CHECKPOINTS = "The room, in tokens, that cached windows and states take"

_NO_EVICTIONS = {"device": 0, "host": 0}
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


class _Histogram:
    def __init__(self, bounds: Bounds, counts: Sequence[int] = (), total: float = 0.0) -> None:
        self.bounds = bounds
        self.counts = list(counts) or [0] * (len(bounds) + 1)  # not cumulative; the last is beyond every bound
        self.total = total

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class _Exporter:
    """Adds one replica's series to `families`, which all replicas of a scrape share."""

    def __init__(self, families: dict[str, Any], config: ServerConfig, replica_id: int | None) -> None:
        self._families = families
        self._prefix = config.metrics_prefix
        self._values = [config.served_model_name, "none" if replica_id is None else str(replica_id)]  # of the labels

    def gauge(self, name: str, text: str, value: float | None, **labels: str) -> None:
        """An unknown value has no series."""
        family = self._family(GaugeMetricFamily, name, text, *labels)
        if value is not None:
            family.add_metric([*self._values, *labels.values()], value)

    def counter(self, name: str, text: str, count: int) -> None:
        self._family(CounterMetricFamily, name, text).add_metric(self._values, count)

    def counters(self, name: str, text: str, label: str, counts: Mapping[str, int]) -> None:
        """Adds one series for each value of `label`."""
        for value, count in counts.items():
            self._family(CounterMetricFamily, name, text, label).add_metric([*self._values, value], count)

    def histogram(self, name: str, text: str, histogram: _Histogram, **labels: str) -> None:
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family = self._family(HistogramMetricFamily, name, text, *labels)
        family.add_metric([*self._values, *labels.values()], buckets, histogram.total)

    def _family(self, kind: Callable[..., Metric], name: str, text: str, *labels: str) -> Any:
        if name not in self._families:
            self._families[name] = kind(f"{self._prefix}:{name}", text, labels=["model_name", "replica", *labels])
        return self._families[name]


class RequestMetrics:
    """What the router counts of one replica's requests."""

    def __init__(self, buckets: Buckets, recent: RecentTraffic) -> None:
        self._recent = recent
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._cached = asdict(CachedTokens())  # by tier
        self._lost = dict.fromkeys(get_args(MissReason), 0)  # tokens, by reason
        self._first_token_s = _Histogram(buckets.time_to_first_token_s or WAIT_BOUNDS_S)
        self._latency_s = _Histogram(buckets.e2e_request_latency_s or WAIT_BOUNDS_S)
        self._queue_s = _Histogram(WAIT_BOUNDS_S)
        self._prompt_lengths = _Histogram(buckets.prompt_tokens or LENGTH_BOUNDS)
        self._output_lengths = _Histogram(buckets.generation_tokens or LENGTH_BOUNDS)
        self._gaps_s = _Histogram(buckets.inter_token_latency_s or TOKEN_GAP_BOUNDS_S)
        self._steps: deque[tuple[float, int]] = deque()  # time, tokens
        self._prompts: deque[tuple[int, int]] = deque(maxlen=_HIT_RATE_WINDOW_REQUESTS)  # cached tokens, all tokens

    def stepped(self, num_tokens: int, now: float) -> None:
        self._steps.append((now, num_tokens))
        while self._steps[0][0] < now - _THROUGHPUT_WINDOW_S:
            self._steps.popleft()

    def first_token(self, elapsed_s: float, queue_time_s: float) -> None:
        self._first_token_s.observe(elapsed_s)
        self._queue_s.observe(queue_time_s)
        self._recent.first_token(elapsed_s, time.time())

    def next_token(self, elapsed_s: float) -> None:
        self._gaps_s.observe(elapsed_s)

    def finished(self, elapsed_s: float) -> None:
        self._counts["num_requests_total"] += 1
        self._latency_s.observe(elapsed_s)

    def count_output(self, num_tokens: int) -> None:
        self._counts["generation_tokens_total"] += num_tokens
        self._output_lengths.observe(num_tokens)

    def count_prompt(self, num_tokens: int, cached: CachedTokens, miss: CacheMiss | None) -> None:
        self._counts["prompt_tokens_total"] += num_tokens
        for tier, num_cached in asdict(cached).items():
            self._cached[tier] += num_cached
        if miss:
            self._lost[miss.reason] += miss.lost_tokens
        self._prompt_lengths.observe(num_tokens)
        self._prompts.append((cached.total, num_tokens))
        self._recent.finished(num_tokens, cached, time.time())

    def matched(self, predicted: CachedTokens, actual: CachedTokens, is_resumed: bool) -> None:
        self._counts["predicted_cached_tokens_total"] += predicted.total
        self._counts["matched_cached_tokens_total"] += actual.total
        self._counts["mispredicted_cached_tokens_total"] += abs(predicted.total - actual.total)
        if is_resumed:
            self._counts["resumed_cached_tokens_total"] += actual.total

    def migrated(self) -> None:
        self._counts["num_migrated_requests_total"] += 1

    def aborted(self) -> None:
        self._counts["num_aborted_requests_total"] += 1

    def throughput(self) -> float:
        since = time.monotonic() - _THROUGHPUT_WINDOW_S
        return sum(num_tokens for at, num_tokens in self._steps if at >= since) / _THROUGHPUT_WINDOW_S

    def export_totals(self, out: _Exporter) -> None:
        for name, text in _COUNTERS.items():
            out.counter(name, text, self._counts[name])
        out.counters("cached_tokens_total", "Prompt tokens that a tier supplied.", "cache_source", self._cached)
        out.counters("cache_lost_tokens_total", "Prompt tokens that would otherwise have hit.", "reason", self._lost)
        out.histogram("time_to_first_token_seconds", "From admission to the first token.", self._first_token_s)
        out.histogram("inter_token_latency_seconds", "From one token of a request to the next.", self._gaps_s)
        out.histogram("e2e_request_latency_seconds", "From admission to the last token.", self._latency_s)
        out.histogram("queue_time_seconds", "Spent waiting in the replica before being scheduled.", self._queue_s)
        out.histogram("prompt_tokens_histogram", "Prompt tokens of each answered request.", self._prompt_lengths)
        out.histogram("generation_tokens_histogram", "Generated tokens of each answered request.", self._output_lengths)

    def export_rates(self, out: _Exporter) -> None:
        hit_rate = sum(cached for cached, _ in self._prompts) / max(1, sum(total for _, total in self._prompts))
        out.gauge("gen_throughput", f"Tokens a second over {_THROUGHPUT_WINDOW_S:g} s.", self.throughput())
        out.gauge("cache_hit_rate", f"Cached share of the last {_HIT_RATE_WINDOW_REQUESTS} prompts.", hit_rate)


class Metrics(Collector):
    def __init__(
        self,
        config: ServerConfig,
        members: Callable[[], Sequence[Member]],
        links: Mapping[int, Link],
        update: Callable[[], UpdateStatus] = UpdateStatus,
    ) -> None:
        """Each scrape reads the fleet's present `members` and `update`, and the router's open `links` by replica id."""
        self.recent = RecentTraffic()
        self.refusals = Refusals(self.recent)
        self.config = config
        self._members = members
        self._links = links
        self._update = update
        self._requests: dict[int | None, RequestMetrics] = {}

    def of_replica(self, replica_id: int | None) -> RequestMetrics:
        """The id None counts the requests that ended while they waited for a replica."""
        if replica_id not in self._requests:
            self._requests[replica_id] = RequestMetrics(self.config.buckets, self.recent)
        return self._requests[replica_id]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        """A series that a replica reports disappears when it stops, and its replacement starts at 0."""
        families: dict[str, Metric] = {}
        for member in self._members():
            self.of_replica(member.id)  # Its totals start at 0.
            out = _Exporter(families, self.config, member.id)
            is_up = member.id in self._links and self._links[member.id].state == "ready"
            out.gauge("replica_up", "1 if this router can send it requests.", is_up)
            out.counter("replica_failures_total", "Times it was replaced.", member.num_failures)
        for link in self._links.values():
            out = _Exporter(families, self.config, link.id)
            if link.is_serving:
                self.of_replica(link.id).export_rates(out)
                if link.status and link.info:
                    _export_gauges(out, link.status, link.info.page_size)
            if link.status:
                _export_counters(out, link.status)
        for replica_id, requests in self._requests.items():
            requests.export_totals(_Exporter(families, self.config, replica_id))
        out = _Exporter(families, self.config, None)
        out.counters("num_rejected_requests_total", "Requests answered with an error.", "reason", self.refusals.counts)
        for state in get_args(UpdateState):
            out.gauge("update_state", "1 for the last update's state.", state == self._update().state, state=state)
        return families.values()


def _export_gauges(out: _Exporter, status: ReplicaStatus, page_size: int) -> None:
    device, host, store = status.cache.device, status.cache.host, status.cache.store
    out.gauge("num_running_reqs", "Requests being computed.", status.running)
    out.gauge("num_queue_reqs", "Requests waiting.", status.waiting)
    out.gauge("num_used_tokens", "Tokens of the device pool in use.", device.in_use * page_size)
    out.gauge("token_usage", "Share of the device pool in use.", device.in_use / device.total)
    out.gauge("kv_evictable_tokens", "Tokens of the device pool cached and not in use.", device.cached * page_size)
    out.gauge("kv_held_tokens", "Tokens of the device pool that holds keep.", device.held * page_size)
    out.gauge("kv_checkpoint_tokens", f"{_CHECKPOINTS} in the device pool.", device.checkpoints * page_size)
    out.gauge("max_total_num_tokens", "Tokens that the device pool holds.", device.total * page_size)
    out.gauge("hicache_host_used_tokens", "Tokens in the host pool.", (host.total - host.free) * page_size)
    out.gauge("hicache_host_held_tokens", "Tokens of the host pool that holds keep.", host.held * page_size)
    out.gauge("hicache_host_checkpoint_tokens", f"{_CHECKPOINTS} in the host pool.", host.checkpoints * page_size)
    out.gauge("hicache_host_total_tokens", "Tokens that the host pool holds.", host.total * page_size)
    out.gauge("num_lora_adapters", "Adapters in host memory.", status.num_adapters)
    health = store.health if store else None
    out.gauge("storage_attached", "1 if a store is attached.", store is not None)
    out.gauge("storage_up", "1 if a store is attached, and neither down nor degraded.", health == "up")
    out.gauge("storage_degraded", "1 if the store is up, but puts or fetches fail.", bool(store and store.degraded))
    out.gauge("storage_used_bytes", "Bytes that the store holds, if it can tell.", store.size_bytes if store else None)


def _export_counters(out: _Exporter, status: ReplicaStatus) -> None:
    out.counter("num_retracted_requests_total", "Preemptions.", status.num_preemptions)
    out.counter("num_non_finite_requests_total", "Requests that failed on NaN or infinity.", status.num_non_finite)
    out.counter("num_healed_requests_total", "Requests recomputed because a hit may be spoilt.", status.num_healed)
    out.counter("lora_slot_fills_total", "Adapters copied into a slot on the device.", status.num_slot_fills)
    out.counter("spec_drafted_tokens_total", "Drafted tokens that the model verified.", status.num_drafted_tokens)
    out.counter("spec_accepted_tokens_total", "Drafted tokens that were accepted.", status.num_accepted_tokens)
    cache = status.cache.counters
    out.counters("evicted_tokens_total", "Tokens evicted.", "tier", _NO_EVICTIONS | cache.evicted_tokens)
    evicted = _NO_EVICTIONS | cache.evicted_checkpoint_pages
    out.counters("evicted_checkpoint_pages_total", "Pages of windows and states evicted.", "tier", evicted)
    out.counter("unresumed_tokens_total", "Cached tokens computed for want of a checkpoint.", cache.unresumed_tokens)
    out.counters("storage_errors_total", "Failed calls, damaged objects.", "reason", _NO_ERRORS | cache.storage_errors)
    out.counters("dropped_writes_total", "Pages that were not put.", "reason", _NO_DROPS | cache.dropped_writes)
    out.counters("skipped_fetches_total", "Requests without their fetch.", "reason", _NO_SKIPS | cache.skipped_fetches)
    for direction, totals in (_NO_TRANSFERS | cache.transfers).items():
        out.counters("transfer_bytes_total", "Bytes moved between tiers.", "direction", {direction: totals.size_bytes})
        seconds = _Histogram(TRANSFER_BUCKETS_S, totals.buckets, totals.seconds)
        out.histogram("transfer_seconds", "Duration of each transfer.", seconds, direction=direction)
