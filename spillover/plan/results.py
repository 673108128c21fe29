"""A configuration's result, as the JSON object that `--json` prints. The tables and the chart are drawn from it."""

from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins
from msgspec.structs import asdict as tiers_of

from spillover.plan.costs import Costs
from spillover.plan.miniature import Deployment, Outcome
from spillover.plan.sweep import Configuration
from spillover.plan.trace import Trace

if TYPE_CHECKING:
    from spillover.plan.gpu_replica import GpuReplica

Result = dict[str, Any]

FIRST_TOKEN = "time_to_first_token_seconds"
PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}


def of_configuration(configuration: Configuration, length: int, knows_model: bool) -> Result:
    """Speeds are estimated for prompts of `length` tokens."""
    deployment, costs, replica = configuration.deployment, configuration.costs, configuration.replica
    kv_bytes = costs.kv_bytes if knows_model else None
    result = asdict(deployment) | {
        "capacity_tokens": deployment.capacity_tokens,
        "kv_bytes_per_token": kv_bytes,
        "device_bytes_per_token": replica.device_token_bytes if replica else kv_bytes,
    }
    if replica:
        result |= {"gpu": replica.gpu.name, "estimate": _estimate(replica, deployment, costs, length)}
    return result


def _estimate(replica: "GpuReplica", deployment: Deployment, costs: Costs, length: int) -> Result:
    """A GPU's memory, and the speeds for prompts of `length` tokens, or for the longest that could be served."""
    layout, page_size = replica.setup.layout, replica.setup.kv_shape.page_size
    longest = min(replica.setup.context_length, layout.max_tokens(deployment.device_tokens // page_size, page_size))
    length = min(length, longest)
    room = length + page_size * layout.num_bounded_pages(length, page_size)  # that a request takes, in tokens
    loaded = length + page_size * layout.num_checkpoint_pages(length, page_size)
    batch_size = min(costs.running_requests, costs.step_tokens, deployment.device_tokens // room)
    load_s = max(loaded * costs.kv_bytes / costs.host_bytes_per_s, costs.decodes_s(1, length))
    return {
        "weight_bytes_per_gpu": replica.weight_bytes(replica.fullest_rank),
        "working_bytes_per_gpu": replica.working_bytes(replica.fullest_rank),
        "longest_request_tokens": longest,
        "prompt_tokens": length,
        "first_token_seconds": costs.request_s + costs.prompt_s(length),
        "first_token_from_host_seconds": costs.request_s + load_s if deployment.host_tokens else None,
        "next_token_seconds": costs.decodes_s(1, length),
        "full_batch_requests": batch_size,
        "full_batch_next_token_seconds": costs.decodes_s(batch_size, length),
        "prefill_tokens_per_second": deployment.replicas * length / costs.prompt_s(length),
        "decode_tokens_per_second": deployment.replicas * batch_size / costs.decodes_s(batch_size, length),
    }


def of_replay(trace: Trace, outcome: Outcome, costs: Costs | None) -> Result:
    """`costs` are those of a timed replay."""
    result: Result = {
        "requests": len(trace.requests),
        "refused_requests": outcome.num_refused,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": outcome.cached.total,
        "hit_rate": outcome.cached.total / trace.prompt_tokens,
        "hit_rate_by_tier": {tier: num / trace.prompt_tokens for tier, num in tiers_of(outcome.cached).items()},
    }
    if costs:
        times = sorted(outcome.first_token_s)
        result |= {FIRST_TOKEN: _distribution(times) if times else None, "costs": to_builtins(costs)}
    return result


def _distribution(times: list[float]) -> dict[str, float]:
    return {"mean": fmean(times)} | {name: times[int(share * len(times))] for name, share in PERCENTILES.items()}
