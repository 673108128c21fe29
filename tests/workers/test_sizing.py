from dataclasses import replace

import pytest
import torch

from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig
from spillover.hicache.groups import CacheLayout, State, Window
from spillover.hicache.memory.machine import HostMemory
from spillover.workers import setup
from spillover.workers.config import ReplicaConfig
from spillover.workers.sizing import PoolSizes, size_pools

MIB, GIB = 1 << 20, 1 << 30
ONE_GROUP = CacheLayout()
# A checkpoint has 2 x 2 + 10 pages, and a running request 3 x 2 + 2 x 10 beside its tokens'.
GROUPS = CacheLayout(bounded=(Window((), 128, 2), State((), 10)))


def sizes(gpu_pages=None, memory_bytes=64 * GIB, cache=None, now=None, layout=ONE_GROUP, **options):
    config = ReplicaConfig(model="m", cache=CacheConfig(**cache or {}), **options)
    return size_pools(
        config,
        device_page_bytes=4 * MIB,
        host_page_bytes=4 * MIB,
        weight_bytes=GIB,
        context_length=8192,
        gpu_pages=gpu_pages,
        memory=now or HostMemory.idle(memory_bytes),
        layout=layout,
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (256, 512)),
        ({"memory_bytes": 8 * GIB, "replicas_on_machine": 2}, (102, 204)),
        ({"gpu_pages": 5000}, (5000, 10000)),
        ({"max_total_tokens": 4100, "cache": {"host_ratio": 0.5}}, (64, 32)),
        ({"cache": {"host_size_bytes": GIB}}, (256, 256)),
        ({"cache": {"host_ratio": 0}}, (256, 64)),
        ({"cache": {"enabled": False}}, (256, 0)),
        ({"layout": GROUPS, "max_running_requests": 8}, (256 + 8 * 26, 928)),
        ({"layout": GROUPS, "memory_bytes": 3 * GIB, "cache": {"host_ratio": 0.01}}, (76, 15)),
        ({"layout": GROUPS, "memory_bytes": 2 * GIB, "cache": {"host_ratio": 0}}, (53, 60)),
        ({"layout": GROUPS, "max_total_tokens": 4100}, (64 + 26, 180)),
    ],
)
def test_pools_follow_the_options_and_the_machine(options, expected):
    assert sizes(**options) == PoolSizes(*expected)


@pytest.mark.parametrize(("replicas", "host_pages"), [(1, 21845), (4, 5461)])
def test_with_no_size_given_a_large_cards_host_pool_is_fitted_to_the_machine(caplog, replicas, host_pages):
    assert sizes(gpu_pages=17000, memory_bytes=128 * GIB, replicas_on_machine=replicas) == PoolSizes(17000, host_pages)
    assert "not 132.8 GiB" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"gpu_pages": 10, "replicas_on_machine": 4, "cache": {"host_size_bytes": 20 * GIB}},
            r"4 replicas x \(20.0 GiB host pool \+ 512.0 MiB for processes\) = 82.0 GiB, but .* allows 64.0 GiB",
        ),
        ({"max_total_tokens": 64 * 6000}, r"46.9 GiB host pool \+ 23.4 GiB device pool \+ 1.0 GiB weights.* = 71.8"),
        ({"replicas_on_machine": 50, "max_total_tokens": 64}, "50 replicas .* = 75.6 GiB"),
        ({"gpu_pages": 10, "max_total_tokens": 6400}, "6,400 tokens does not fit.*room for 640"),
        ({"layout": GROUPS, "gpu_pages": 100, "max_total_tokens": 6400}, "6,400 tokens does not fit.*room for 4,736"),
        ({"layout": GROUPS, "gpu_pages": 12}, "64 tokens does not fit.*room for 0"),
        ({"layout": GROUPS, "cache": {"host_size_bytes": 59 * MIB}}, "page with its checkpoint, which takes 60.0 MiB"),
        ({"gpu_pages": 8000, "cache": {"host_ratio": 3}}, "93.8 GiB host pool"),
        ({"gpu_pages": 9000, "max_total_tokens": 64 * 9000}, "70.3 GiB host pool"),
        ({"gpu_pages": -3}, "room for 0"),
        ({"max_total_tokens": 10}, "less than a page"),
        ({"cache": {"host_size_bytes": 1000}}, "less than one page"),
    ],
)
def test_pools_that_cannot_fit_are_refused_with_the_arithmetic(options, message):
    with pytest.raises(ConfigError, match=message):
        sizes(**options)


@pytest.mark.parametrize("num_started", [0, 1, 2.5, 3], ids=["first", "second", "beside one that fills", "replacement"])
def test_replicas_share_what_other_processes_leave_in_whatever_order_they_start(num_started):
    now = HostMemory(128 * GIB, int((60 - 12 * num_started) * GIB), 60 * GIB)
    assert sizes(17000, 128 * GIB, replicas_on_machine=4, now=now).host_pages * 4 * MIB == 12 * GIB


def test_shared_memory_that_is_not_a_replicas_is_not_taken_for_free():
    assert sizes(17000, 128 * GIB, now=HostMemory(128 * GIB, 10 * GIB, 100 * GIB)).host_pages * 4 * MIB == 8 * GIB


def test_a_pool_of_a_given_size_must_be_free_to_be_pinned():
    busy, cache = HostMemory(64 * GIB, 10 * GIB, 10 * GIB), {"host_size_bytes": 20 * GIB}
    with pytest.raises(ConfigError, match=r"1 x 20\.0 GiB of host pool .* leave 10\.0 GiB of this machine's 64\.0"):
        sizes(10, cache=cache, now=busy)
    assert sizes(None, cache=cache, now=busy).host_pages == 5120  # A CPU's pool fills with use.
    # The replica that this one replaces may still be giving up its pool.
    assert sizes(10, cache=cache, now=busy._replace(poolable_bytes=30 * GIB)).host_pages == 5120


@pytest.mark.parametrize(
    ("stored", "backend", "size"),
    [("bfloat16", "auto", 2), ("bfloat16", "torch", 4), ("float16", "auto", 2), ("float32", "auto", 4)],
)
def test_a_cpus_weights_count_as_widened_unless_the_kernels_read_them_as_stored(
    tiny, monkeypatch, stored, backend, size
):
    found = setup.Setup.resolve(ReplicaConfig(model=str(tiny), device="cpu", attention_backend=backend), 0)
    found = replace(found, spec=replace(found.spec, dtype=getattr(torch, stored)))
    monkeypatch.setattr(setup, "size_pools", lambda config, weight_bytes, **_: weight_bytes)
    assert found.pool_sizes(None) == size * found.spec.architecture.num_parameters
