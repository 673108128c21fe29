import re
from functools import partial

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest

from spillover.cluster.buckets import Buckets
from spillover.cluster.config import ServerConfig
from spillover.cluster.telemetry.metrics import Metrics
from spillover.workers.config import ReplicaConfig
from tests.cluster.server import MODEL, PAGE

NAMES = """
kv_checkpoint_tokens hicache_host_checkpoint_tokens evicted_checkpoint_pages_total unresumed_tokens_total
num_lora_adapters lora_slot_fills_total spec_drafted_tokens_total spec_accepted_tokens_total
prompt_tokens_total generation_tokens_total num_requests_total num_aborted_requests_total cached_tokens_total
evicted_tokens_total num_retracted_requests_total num_migrated_requests_total storage_errors_total transfer_bytes_total
dropped_writes_total skipped_fetches_total num_running_reqs num_queue_reqs num_used_tokens token_usage gen_throughput
cache_hit_rate hicache_host_used_tokens hicache_host_total_tokens storage_up time_to_first_token_seconds
inter_token_latency_seconds e2e_request_latency_seconds queue_time_seconds prompt_tokens_histogram
generation_tokens_histogram transfer_seconds replica_up replica_failures_total predicted_cached_tokens_total
matched_cached_tokens_total mispredicted_cached_tokens_total resumed_cached_tokens_total storage_attached
kv_evictable_tokens max_total_num_tokens storage_degraded storage_used_bytes num_non_finite_requests_total
num_healed_requests_total cache_lost_tokens_total kv_held_tokens hicache_host_held_tokens num_rejected_requests_total
update_state
"""


def test_the_documented_metrics_are_exported_with_their_labels(server):
    text = server.http.get("/metrics").text
    assert set(re.findall(r"^# TYPE spillover:(\S+)", text, re.MULTILINE)) == set(NAMES.split())
    for line in text.splitlines():
        assert line.startswith("#") or (f'model_name="{MODEL}"' in line and "replica=" in line)


def test_token_counters_equal_the_sums_of_usage(server, prompt):
    def counters():
        names = "prompt_tokens_total", "generation_tokens_total", "inter_token_latency_seconds_count"
        cached = [server.metric("cached_tokens_total", cache_source=tier) for tier in ("device", "host", "storage")]
        return [*map(server.metric, names), *cached]

    def counts(usage):
        cached = usage["prompt_tokens_details"]["cached_tokens_details"].values()
        return [usage["prompt_tokens"], usage["completion_tokens"], usage["completion_tokens"] - 1, *cached]

    before = counters()
    complete = partial(server.complete, prompt, cache_salt="counted")  # Another test's prompt may begin alike.
    replies = [complete(5), complete(500, stop=list("aeiou"))]
    for params in {"tier": "device"}, {}:
        server.flush(**params)
        replies.append(complete(3))
    expected = [sum(column) for column in zip(*(counts(reply["usage"]) for reply in replies), strict=True)]

    assert [after - start for start, after in zip(before, counters(), strict=True)] == expected
    assert expected[3:] == [3 * PAGE] * 3
    for direction in "offload", "load", "put", "fetch":
        assert server.metric("transfer_bytes_total", direction=direction) > 0
        assert server.metric("transfer_seconds_count", direction=direction) > 0


def test_inter_token_latency_is_exported_as_the_librarys_histogram_would_be():
    bounds, name, registry = (0.125, 2, 1e7), "spillover:inter_token_latency_seconds", CollectorRegistry()
    buckets = Buckets(inter_token_latency_s=bounds)
    metrics = Metrics(ServerConfig(replica=ReplicaConfig(model=""), served_model_name="m", buckets=buckets), list, {})
    disable_created_metrics()
    reference = Histogram(name, "", ["model_name", "replica"], registry=registry, buckets=bounds)
    for replica_id, gap_s in (0, 0.0), (0, 0.125), (0, 0.126), (1, 2.0), (1, 1e8):
        metrics.of_replica(replica_id).next_token(gap_s)
        reference.labels("m", replica_id).observe(gap_s)
    ours, theirs = (
        re.findall(f"(?m)^{name}.*", text.decode()) for text in (metrics.render(), generate_latest(registry))
    )
    assert ours == theirs != []


def test_gauges_are_read_at_each_scrape(server, prompt):
    body = {"prompt": prompt, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        assert server.metric("num_running_reqs") == 1
        assert server.metric("num_used_tokens") > len(prompt)
    server.assert_clean()
    assert server.metric("num_running_reqs") == server.metric("token_usage") == 0
    assert server.metric("storage_up") == 2
