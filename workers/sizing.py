"""Sizes a replica's device and host pools. If they do not fit in memory, the error shows the arithmetic."""

import logging
from dataclasses import dataclass

from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig
from spillover.hicache.groups import CacheLayout
from spillover.hicache.memory.machine import HostMemory
from spillover.units import format_size
from spillover.workers.config import DEFAULT_LIMITS, ReplicaConfig

_CPU_POOL_SHARE = 0.1  # of the machine's memory, for all replicas' device pools when no size is given
_CPU_POOL_CONTEXTS = 2
_PINNED_SHARE = 2 / 3  # of the machine's memory, for all GPU replicas' host pools when no size is given
_PINNED_SHARE_OF_FREE = 0.8
_STAGING_BYTES = 256 << 20
_MIN_HOST_PAGES = 4
_ONE_GROUP = CacheLayout()
_RANK_BYTES = 512 << 20  # about what a process with torch takes before it has a model

logger = logging.getLogger("spillover")


@dataclass(frozen=True)
class PoolSizes:
    device_pages: int
    host_pages: int


def size_pools(
    config: ReplicaConfig,
    *,
    device_page_bytes: int,
    host_page_bytes: int,
    weight_bytes: int,
    context_length: int,
    gpu_pages: int | None,
    memory: HostMemory,
    layout: CacheLayout = _ONE_GROUP,
) -> PoolSizes:
    """Byte sizes are summed over ranks. `gpu_pages` is how many pages fit on the fullest GPU, or None on a CPU."""
    page_size, replicas = config.cache.page_size, config.replicas_on_machine
    if config.max_total_tokens is not None:
        device_pages = layout.num_pages(config.max_total_tokens // page_size * page_size, page_size)
        if device_pages < 1:
            raise ConfigError(f"--max-total-tokens {config.max_total_tokens} is less than a page of {page_size} tokens")
    elif gpu_pages is None:
        affordable = int(_CPU_POOL_SHARE * memory.limit_bytes / replicas / device_page_bytes)
        device_pages = _cpu_pages(config, layout, context_length, affordable)
    else:
        device_pages = max(layout.num_pages(page_size, page_size), gpu_pages)
    if gpu_pages is not None and device_pages > gpu_pages:
        wanted, fitting = (layout.max_tokens(each, page_size) for each in (device_pages, gpu_pages))
        raise ConfigError(
            f"a device pool of {wanted:,} tokens does not fit: beside the weights and the largest "
            f"step, --mem-fraction-static {config.mem_fraction_static} leaves room for "
            f"{fitting:,}; raise it, or lower --chunked-prefill-size or --max-running-requests"
        )

    host_pages = _host_pages(config, layout, device_pages, host_page_bytes)
    if gpu_pages is not None and _is_all_fitted(config):
        host_pages = _fit_to_machine(host_pages, host_page_bytes, memory, replicas)
    needs = {"host pool": host_pages * host_page_bytes}
    if gpu_pages is None:
        needs |= {"device pool": device_pages * device_page_bytes, "weights": weight_bytes}
    check_memory(config, needs, memory.limit_bytes)
    if gpu_pages is not None:
        _check_pinned(needs["host pool"], memory, replicas)
    return PoolSizes(device_pages, host_pages)


def check_memory(config: ReplicaConfig, needs: dict[str, int], memory_bytes: int) -> None:
    """Raises unless all replicas fit. `needs` is one replica's bytes by use; if empty, only its processes count."""
    replicas, needs = config.replicas_on_machine, needs | {"for processes": config.tp_size * _RANK_BYTES}
    if (total_bytes := replicas * sum(needs.values())) > memory_bytes:
        terms = " + ".join(f"{format_size(size)} {name}" for name, size in needs.items())
        options = (
            "--hicache-size, --hicache-ratio or --max-total-tokens" if len(needs) > 1 else "--dp-size or --tp-size"
        )
        raise ConfigError(
            f"not enough memory: {replicas} replica{'s' * (replicas > 1)} x ({terms}) = {format_size(total_bytes)}, "
            f"but this machine allows {format_size(memory_bytes)}; lower {options}"
        )


def _cpu_pages(config: ReplicaConfig, layout: CacheLayout, context_length: int, affordable: int) -> int:
    """Room for a few whole contexts, and for the windows and state of every running request, however short it is."""
    page_size, num_requests = config.cache.page_size, config.max_running_requests or DEFAULT_LIMITS["cpu"][1]
    bounded = layout.num_bounded_pages(context_length, page_size)
    wanted = -(-_CPU_POOL_CONTEXTS * context_length // page_size) + max(num_requests, _CPU_POOL_CONTEXTS) * bounded
    return max(1 + 2 * bounded, min(affordable, wanted))


def _host_pages(config: ReplicaConfig, layout: CacheLayout, device_pages: int, page_bytes: int) -> int:
    """No hit can come through a host pool that is too small for a page and its checkpoint."""
    cache = config.cache
    least = 1 + sum(group.num_parts * group.reach(cache.page_size) for group in layout.bounded)
    if not cache.enabled:
        return 0
    if cache.host_is_staging:
        return max(_MIN_HOST_PAGES * least, min(device_pages, _STAGING_BYTES // page_bytes))
    if cache.host_size_bytes is None:
        return max(least, int(cache.host_ratio * device_pages))
    if cache.host_size_bytes < least * page_bytes:
        size, needed = format_size(cache.host_size_bytes), format_size(least * page_bytes)
        what = "one page with its checkpoint" if layout.bounded else "one page"
        raise ConfigError(f"--hicache-size {size} is less than {what}, which takes {needed}")
    return cache.host_size_bytes // page_bytes


def _is_all_fitted(config: ReplicaConfig) -> bool:
    cache = config.cache
    return (config.max_total_tokens, cache.host_size_bytes, cache.host_ratio) == (None, None, CacheConfig().host_ratio)


def _fit_to_machine(num_pages: int, page_bytes: int, memory: HostMemory, replicas: int) -> int:
    """Shrinks the default host pool to fit: twice a large GPU's pool is more memory than many machines have.

    A replica's share does not depend on which of the others have their pools yet. So replicas that start together get
    equal pools, and a replacement gets the pool of the one that it replaces.
    """
    free_bytes = min(memory.free_bytes, memory.poolable_bytes / replicas)
    share_bytes = min(_PINNED_SHARE * memory.limit_bytes / replicas, _PINNED_SHARE_OF_FREE * free_bytes)
    affordable = max(1, int(share_bytes / page_bytes))
    if affordable < num_pages:
        sizes = (format_size(each * page_bytes) for each in (affordable, num_pages))
        logger.warning("the host pool is %s, not %s, to fit this machine's memory; --hicache-size sets it", *sizes)
    return min(num_pages, affordable)


def _check_pinned(pool_bytes: int, memory: HostMemory, replicas: int) -> None:
    """Pinned memory is taken at once and cannot be swapped, so it must be free, and not only within the limit."""
    if replicas * pool_bytes > memory.poolable_bytes:
        raise ConfigError(
            f"not enough free memory: {replicas} x {format_size(pool_bytes)} of host pool must be pinned, but other "
            f"processes leave {format_size(memory.poolable_bytes)} of this machine's "
            f"{format_size(memory.limit_bytes)}; lower --hicache-size or --hicache-ratio"
        )
