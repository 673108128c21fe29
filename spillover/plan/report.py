"""A configuration's result, as a JSON object and as a row of the table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import asdict as tiers_of

from spillover.plan.costs import Costs
from spillover.plan.miniature import Deployment
from spillover.plan.outcome import Outcome
from spillover.plan.trace import Trace
from spillover.units import format_size

_PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
_POLICIES = {"eviction": "radix_eviction_policy", "write": "hicache_write_policy", "router": "router_policy"}


@dataclass(frozen=True)
class Result:
    trace: Trace
    deployment: Deployment
    outcome: Outcome
    clairvoyant_hit_rate: float  # at this capacity
    unbounded_hit_rate: float
    kv_bytes: int | None  # of a token, if the model is known
    costs: Costs | None  # if timed

    @property
    def hit_rate(self) -> float:
        return self.outcome.cached.total / self.trace.prompt_tokens

    @property
    def settings(self) -> dict[str, Any]:
        """The configuration, keyed by the names of its flags."""
        deployment = self.deployment
        return {
            "replicas": deployment.replicas,
            "device_tokens": deployment.device_tokens,
            "host_tokens": deployment.host_tokens,
            "store_tokens": deployment.store_tokens,
            "page_size": deployment.cache.page_size,
            "radix_eviction_policy": deployment.cache.eviction_policy,
            "hicache_write_policy": deployment.cache.write_policy,
            "router_policy": deployment.router_policy,
        }

    @property
    def first_token_s(self) -> dict[str, float] | None:
        if not (times := sorted(self.outcome.first_token_s)):
            return None
        return {"mean": fmean(times)} | {name: times[int(share * len(times))] for name, share in _PERCENTILES.items()}

    def as_json(self) -> dict[str, Any]:
        num_tokens = self.trace.prompt_tokens
        common = self.settings | {
            "capacity_tokens": self.deployment.capacity_tokens,
            "kv_bytes_per_token": self.kv_bytes,
            "requests": len(self.trace.requests),
            "refused_requests": self.outcome.num_refused,
            "prompt_tokens": num_tokens,
            "cached_tokens": self.outcome.cached.total,
            "hit_rate": self.hit_rate,
            "hit_rate_by_tier": {tier: num / num_tokens for tier, num in tiers_of(self.outcome.cached).items()},
            "clairvoyant_hit_rate": self.clairvoyant_hit_rate,
            "unbounded_hit_rate": self.unbounded_hit_rate,
        }
        timed = {"time_to_first_token_seconds": self.first_token_s, "costs": asdict(self.costs)} if self.costs else {}
        return common | timed


def table(results: Sequence[Result]) -> Iterator[str]:
    """Yields the lines of the report. A policy that all rows share is stated once, above the table."""
    first, trace = results[0], results[0].trace
    shared = {name: key for name, key in _POLICIES.items() if len({each.settings[key] for each in results}) == 1}
    yield (
        f"{len(trace.requests):,} requests in {format_seconds(trace.requests[-1].arrival_s)}, with "
        f"{format_tokens(trace.prompt_tokens)} prompt tokens, of which an unbounded cache hits "
        f"{first.unbounded_hit_rate:.1%}."
    )
    stated = [f"{name} policy {first.settings[key]}" for name, key in shared.items()]
    yield ", ".join([f"Simulated with pages of {first.deployment.cache.page_size} tokens", *stated]) + "."
    if costs := first.costs:
        yield (
            f"A replica prefills {1 / (costs.prefill_s or 1e-12):,.0f} tokens a second and decodes one request at "
            f"{1 / (costs.step_s + costs.decode_s or 1e-12):,.0f}, before attention."
        )
    rows = [_row(result) for result in results]
    columns = [name for name in rows[0] if name not in shared and any(row[name] for row in rows)]
    lines = [columns, *([row[name] or "-" for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield ""
    yield from ("  ".join(map(str.rjust, line, widths)) for line in lines)
    if "refused" in columns:
        yield "\nA request that is longer than the device pool is refused, and counts as a miss."


def _row(result: Result) -> dict[str, str]:
    def size(num_tokens: int) -> str:
        in_bytes = f" ({format_size(num_tokens * result.kv_bytes)})" if result.kv_bytes else ""
        return format_tokens(num_tokens) + in_bytes if num_tokens else ""

    def share(num_tokens: int, tier_tokens: int) -> str:
        return f"{num_tokens / result.trace.prompt_tokens:.1%}" if tier_tokens else ""

    deployment, cached, times = result.deployment, result.outcome.cached, result.first_token_s
    return {
        "replicas": str(deployment.replicas),
        "device": size(deployment.device_tokens),
        "host": size(deployment.host_tokens),
        "store": size(deployment.store_tokens),
        **{name: result.settings[key] for name, key in _POLICIES.items()},
        "hit rate": f"{result.hit_rate:.1%}",
        "on device": share(cached.device, deployment.host_tokens + deployment.store_tokens),
        "on host": share(cached.host, deployment.host_tokens),
        "in store": share(cached.storage, deployment.store_tokens),
        "clairvoyant": f"{result.clairvoyant_hit_rate:.1%}",
        "first token": format_seconds(times["median"]) if times else "",
        "p90": format_seconds(times["p90"]) if times else "",
        "refused": f"{result.outcome.num_refused:,}" if result.outcome.num_refused else "",
    }


def format_tokens(num_tokens: float) -> str:
    for suffix, unit in ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if num_tokens >= unit:
            return f"{num_tokens / unit:.4g}{suffix}"
    return f"{num_tokens:.0f}"


def format_seconds(seconds: float) -> str:
    for name, unit, least in ("h", 3600, 2), ("min", 60, 2), ("s", 1, 0.9995):
        if seconds >= least * unit:
            return f"{seconds / unit:,.3g} {name}"
    return f"{seconds * 1000:.3g} ms"
