"""A configuration's result, as a JSON object and as a row of the table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from msgspec.structs import asdict as tiers_of

from spillover.plan.costs import Costs
from spillover.plan.miniature import Deployment, Outcome
from spillover.plan.trace import Trace
from spillover.terminal import table
from spillover.units import format_seconds, format_size, format_tokens

Result = dict[str, Any]  # what `--json` prints

FIRST_TOKEN = "time_to_first_token_seconds"

_PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
_POLICIES = {"eviction": "radix_eviction_policy", "write": "hicache_write_policy", "router": "router_policy"}


def summarise(trace: Trace, deployment: Deployment, outcome: Outcome, costs: Costs | None) -> Result:
    """`costs` are those of a timed replay."""
    result = asdict(deployment) | {
        "capacity_tokens": deployment.capacity_tokens,
        "requests": len(trace.requests),
        "refused_requests": outcome.num_refused,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": outcome.cached.total,
        "hit_rate": outcome.cached.total / trace.prompt_tokens,
        "hit_rate_by_tier": {tier: num / trace.prompt_tokens for tier, num in tiers_of(outcome.cached).items()},
    }
    if costs:
        times = sorted(outcome.first_token_s)
        result |= {FIRST_TOKEN: _distribution(times) if times else None, "costs": asdict(costs)}
    return result


def _distribution(times: list[float]) -> dict[str, float]:
    return {"mean": fmean(times)} | {name: times[int(share * len(times))] for name, share in _PERCENTILES.items()}


def describe(trace: Trace, results: Sequence[Result]) -> Iterator[str]:
    """Yields the lines of the report. A policy that all rows share is stated once, above the table."""
    first = results[0]
    shared = {name: key for name, key in _POLICIES.items() if len({each[key] for each in results}) == 1}
    yield (
        f"{len(trace.requests):,} requests in {format_seconds(trace.requests[-1].arrival_s)}, with "
        f"{format_tokens(trace.prompt_tokens)} prompt tokens, of which an unbounded cache hits "
        f"{first['unbounded_hit_rate']:.1%}."
    )
    stated = [f"{name} policy {first[key]}" for name, key in shared.items()]
    yield ", ".join([f"Simulated with pages of {first['page_size']} tokens", *stated]) + "."
    if costs := first.get("costs"):
        yield (
            f"A replica prefills {1 / (costs['prefill_s'] or 1e-12):,.0f} tokens a second and decodes one request at "
            f"{1 / (costs['step_s'] + costs['decode_s'] or 1e-12):,.0f}, before attention."
        )
    yield ""
    yield from table([{name: cell for name, cell in _row(each).items() if name not in shared} for each in results])
    if any(each["refused_requests"] for each in results):
        yield "\nA request that is longer than the device pool is refused, and counts as a miss."


def _row(result: Result) -> dict[str, object]:
    def size(num_tokens: int) -> str:
        in_bytes = f" ({format_size(num_tokens * kv_bytes)})" if (kv_bytes := result["kv_bytes_per_token"]) else ""
        return format_tokens(num_tokens) + in_bytes if num_tokens else ""

    host, store = result["host_tokens"], result["store_tokens"]
    rates, times = result["hit_rate_by_tier"], result.get(FIRST_TOKEN)
    return {
        "replicas": result["replicas"],
        "device": size(result["device_tokens"]),
        "host": size(host),
        "store": size(store),
        **{name: result[key] for name, key in _POLICIES.items()},
        "hit rate": f"{result['hit_rate']:.1%}",
        "on device": f"{rates['device']:.1%}" if host or store else "",
        "on host": f"{rates['host']:.1%}" if host else "",
        "in store": f"{rates['storage']:.1%}" if store else "",
        "clairvoyant": f"{result['clairvoyant_hit_rate']:.1%}",
        "first token": format_seconds(times["median"]) if times else "",
        "p90": format_seconds(times["p90"]) if times else "",
        "refused": f"{result['refused_requests']:,}" if result["refused_requests"] else "",
    }
