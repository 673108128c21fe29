"""Turns the flags' lists into configurations, each with its pools in tokens and the costs of its steps."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING

from msgspec import structs

from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig
from spillover.hicache.groups import CacheLayout
from spillover.hicache.memory.machine import HostMemory
from spillover.options.flags import as_flag
from spillover.plan.costs import DEFAULT_MEMORY_BYTES_PER_S, DEFAULT_TFLOPS, Costs, ModelWork, read_model_work
from spillover.plan.flags import POLICIES, SIZES
from spillover.plan.gpus import GPUS_IN_MACHINE
from spillover.plan.miniature import AMPLE_BYTES, Deployment
from spillover.units import format_size
from spillover.workers.config import ReplicaConfig

if TYPE_CHECKING:
    from spillover.plan.gpu_replica import GpuReplica

MAX_CONFIGURATIONS = 1000

_DEFAULT_DEVICE_TOKENS = 1_000_000
# The flags that set a field of `Costs`.
_COSTS = {
    "host_speed": "host_bytes_per_s",
    "store_speed": "store_bytes_per_s",
    "chunked_prefill_size": "step_tokens",
    "max_running_requests": "running_requests",
}


@dataclass(frozen=True)
class Configuration:
    deployment: Deployment
    costs: Costs
    replica: "GpuReplica | None"  # with --gpu


def configurations(arguments: Namespace, page_size: int, length: int) -> list[Configuration]:
    """In the order of a sweep's loops: policies, TP size, replicas, tiers. `length` is that of a typical prompt."""
    policies = [getattr(arguments, flag) or [default] for flag, (_, default) in POLICIES.items()]
    sizes = [getattr(arguments, in_tokens) or getattr(arguments, in_bytes) for in_tokens, in_bytes in SIZES.items()]
    replicas: list[GpuReplica | None] = [*_gpu_replicas(arguments)] if arguments.gpu else [None]
    lists = [*policies, replicas, arguments.replicas, *sizes]
    if (number := math.prod(len(each or [None]) for each in lists)) > MAX_CONFIGURATIONS:
        raise ConfigError(f"the lists make {number:,} configurations; the limit is {MAX_CONFIGURATIONS:,}")
    layouts = [each for replica in replicas for each in _layouts(arguments, replica, page_size, length)]
    return [
        replace(layout, deployment=replace(layout.deployment, **dict(zip(POLICIES, chosen, strict=True))))
        for chosen, layout in product(product(*policies), layouts)
    ]


def tp_sizes(arguments: Namespace) -> list[int]:
    """Those that were given or else, for a number of cards, each way to split them evenly within a machine."""
    number = arguments.gpu.number or 1
    return arguments.tp_size or [each for each in range(1, GPUS_IN_MACHINE + 1) if number % each == 0]


def _gpu_replicas(arguments: Namespace) -> list["GpuReplica"]:
    """One for each TP size. A size that the user chose must fit, and of the others at least one."""
    from spillover.plan.gpu_replica import GpuReplica

    flags = ("dtype", "quantization", "mem_fraction_static", "chunked_prefill_size", "max_running_requests")
    config = ReplicaConfig(
        model=arguments.model,
        kv_cache_dtype="fp8_e4m3" if _is_fp8(arguments) else "auto",
        cache=CacheConfig(page_size=arguments.page_size or CacheConfig().page_size),
        **{flag: value for flag in flags if (value := getattr(arguments, flag))},
    )
    base = GpuReplica.resolve(config, arguments.gpu.gpu)
    limit = base.setup.spec.architecture.max_tp_size
    replicas = [base.with_tp_size(each) for each in tp_sizes(arguments) if arguments.tp_size or each <= limit]
    too_small = [each for each in replicas if not each.room_tokens]
    if too_small and (arguments.tp_size or too_small == replicas):
        raise too_small[-1].refusal()
    return [each for each in replicas if each.room_tokens]


def _layouts(
    arguments: Namespace, replica: "GpuReplica | None", page_size: int, length: int
) -> Iterator[Configuration]:
    """Every combination of replicas and tiers, with the default policies."""
    costs = replica.costs(length, page_size) if replica else _stated_costs(arguments, length, page_size)
    costs = replace(costs, **{field: value for flag, field in _COSTS.items() if (value := getattr(arguments, flag))})
    if arguments.checkpoint_interval and not costs.groups:
        raise ConfigError("--checkpoint-interval needs a --model, or a server to --calibrate, with windows or a state")
    tp_size = replica.tp_size if replica else 1
    counts = [arguments.gpu.number // tp_size] if replica and arguments.gpu.number else arguments.replicas or [1]
    token_bytes = (replica.device_token_bytes if replica else costs.kv_bytes), costs.kv_bytes, costs.kv_bytes
    tiers = (_in_tokens(arguments, flag, each, page_size) for flag, each in zip(SIZES, token_bytes, strict=True))
    for count, device, host, store in product(counts, *tiers):
        if replica:
            device, host = _servers_pools(replica, count, device, host, arguments.host_memory)
        deployment = Deployment(
            tp_size=tp_size,
            replicas=count,
            device_tokens=device or _DEFAULT_DEVICE_TOKENS,
            host_tokens=host or 0,
            store_tokens=store or 0,
            page_size=page_size,
            checkpoint_interval=arguments.checkpoint_interval or CacheConfig().checkpoint_interval,
            radix_eviction_policy=CacheConfig().eviction_policy,
            hicache_write_policy=CacheConfig().write_policy,
        )
        if any(0 < each < page_size for each in (deployment.device_tokens, deployment.host_tokens)):
            raise ConfigError(f"at --tp-size {tp_size}, a pool is less than a page of {page_size}; lower --page-size")
        _check_room(costs.layout, deployment.device_tokens, page_size)
        yield Configuration(deployment, costs, replica)


def _check_room(layout: CacheLayout, device_tokens: int, page_size: int) -> None:
    if layout.bounded and not layout.max_tokens(device_tokens // page_size, page_size):
        least = layout.num_pages(page_size, page_size) * page_size
        raise ConfigError(
            f"a device pool of {device_tokens:,} tokens has no room for a request: "
            f"with its windows or state, the shortest takes the room of {least:,}"
        )


def _in_tokens(arguments: Namespace, flag: str, token_bytes: int, page_size: int) -> list[int | None]:
    """A tier's sizes, whichever of its flags gave them. None stands for the default."""
    given = [(f"{as_flag(flag)} {each}", each) for each in getattr(arguments, flag) or ()]
    for each in getattr(arguments, SIZES[flag]) or ():
        given.append((f"{as_flag(SIZES[flag])} {format_size(each)}", each and max(1, each // token_bytes)))
    for text, num_tokens in given:
        if num_tokens < page_size and (num_tokens or flag == "device_tokens"):
            raise ConfigError(f"{text} is less than a page of {page_size} tokens")
    return [num_tokens for _, num_tokens in given] or [None]


def _servers_pools(
    replica: "GpuReplica", count: int, device: int | None, host: int | None, memory_bytes: int | None
) -> tuple[int, int]:
    """The tokens in the device and host pools that `spillover serve` would make, if it were given these sizes."""
    config, layout, page_size = replica.setup.config, replica.setup.layout, replica.setup.kv_shape.page_size
    # A server adds room for one request's windows and state to the size that it is given.
    if device and layout.bounded:
        _check_room(layout, device, page_size)
        device = layout.max_tokens(device // page_size, page_size)
    cache = structs.replace(config.cache, host_size_bytes=host and host * replica.host_token_bytes)
    on_machine = min(count, max(1, GPUS_IN_MACHINE // replica.tp_size))
    config = structs.replace(config, max_total_tokens=device, replicas_on_machine=on_machine, cache=cache)
    try:
        pools = replica.pools(config, HostMemory.idle(AMPLE_BYTES if memory_bytes is None else memory_bytes))
    except ConfigError as error:
        raise ConfigError(f"at --tp-size {replica.tp_size}, serve would refuse this: {error}") from None
    return pools.device_pages * cache.page_size, 0 if cache.host_is_staging else pools.host_pages * cache.page_size


def _stated_costs(arguments: Namespace, length: int, page_size: int) -> Costs:
    if arguments.calibrate:
        from spillover.plan.calibrate import calibrate

        return calibrate(arguments.calibrate, arguments.admin_api_key, length, page_size)
    formats = _is_fp8(arguments), arguments.quantization
    work = read_model_work(arguments.model, length, *formats, page_size) if arguments.model else ModelWork()
    return work.costs((arguments.tflops or DEFAULT_TFLOPS) * 1e12, arguments.memory_speed or DEFAULT_MEMORY_BYTES_PER_S)


def _is_fp8(arguments: Namespace) -> bool:
    return arguments.kv_cache_dtype in ("fp8", "fp8_e4m3")
