"""A start refuses kernels and graphs that are wrong, and no others."""

import math
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError
from spillover.hicache.memory.copier import Copier
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank import rank
from spillover.workers.rank.check.kernels import CheckedKernels
from tests.engines import start
from tests.models import FAMILIES, tiny_model
from tests.workers.rank import test_graphs, wrong_kernels
from tests.workers.rank.wrong_kernels import FAULTS, break_kernel

ranks_as_threads = test_graphs.ranks_as_threads
NARROW = [{"dtype": "bfloat16"}, {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3"}]


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    return cache(lambda family: tiny_model(tmp_path_factory.mktemp(family), family))


def assert_refused(folder, finding, **options):
    with pytest.raises(ConfigError, match=f"the start-up check failed: .*{finding}"):
        start(folder, skip_tokenizer_init=True, **options).close()


def assert_starts(folder, **options):
    with start(folder, skip_tokenizer_init=True, **options) as engine:
        assert engine.status().cache.device.cached == 0


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_refused_by_name(tiny_of, monkeypatch, name):
    family, kernel, fault, finding = FAULTS[name]
    break_kernel(monkeypatch, kernel, fault)
    assert_refused(tiny_of(family), f"{finding}.*--attention-backend")


@pytest.mark.parametrize("options", NARROW, ids=str)
@pytest.mark.parametrize("name", ["RoPE", "KV write", "decode", "after a hit", "soft cap", "recycled page"])
def test_a_narrow_dtypes_tolerance_hides_no_wrong_kernel(tiny_of, monkeypatch, name, options):
    family, kernel, fault, finding = FAULTS[name]
    break_kernel(monkeypatch, kernel, fault)
    assert_refused(tiny_of(family), finding, **options)


def test_the_check_of_a_kv_write_does_not_widen_the_pages_of_states(tiny_of, monkeypatch):
    """At a real model's size, their float32 copies would take gigabytes of a card that already holds the weights."""

    def recording(kernels, kernel, actual, *args):
        if kernel == "KV write":
            num_pages.append(len(actual))
        return compare(kernels, kernel, actual, *args)

    compare, num_pages = CheckedKernels.compare, []
    monkeypatch.setattr(CheckedKernels, "compare", recording)
    assert_starts(tiny_of("qwen3_next"))
    assert max(num_pages) <= 4  # No step of the check has new tokens in more pages.


def test_a_recording_that_keeps_what_it_first_computed_is_refused_unless_graphs_are_off(tiny, monkeypatch):
    wrong_kernels.freeze_replays(monkeypatch)
    assert_refused(tiny, "the recording for a batch of 1 .*--disable-cuda-graph")
    assert_starts(tiny, disable_cuda_graph=True)


@pytest.mark.usefixtures("ranks_as_threads")
def test_a_kernel_that_is_wrong_on_another_rank_alone_is_refused(tiny, monkeypatch):
    def on_rank_1(copy, device_kv, *args):
        if device_kv.shape[3] != 1:  # Rank 0 has two of the three KV heads.
            copy(device_kv, *args)

    break_kernel(monkeypatch, "load_pages", on_rank_1)
    assert_refused(tiny, "a load", tp_size=2)


@pytest.mark.usefixtures("ranks_as_threads")
def test_a_wrong_collective_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(TPGroup, "sum", lambda group, x: x)
    assert_refused(tiny, "all-reduce", tp_size=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_is_no_reason_to_refuse(tiny_of, family):
    for options in NARROW:
        assert_starts(tiny_of(family), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"context_length": 1},
        {"page_size": 4, "max_total_tokens": 4, "hicache_ratio": 1},
        {"max_running_requests": 1, "chunked_prefill_size": 1, "disable_radix_cache": True},
    ],
    ids=str,
)
def test_the_check_fits_the_smallest_limits(tiny, options):
    assert_starts(tiny, **options)


def test_nan_in_the_checkpoint_is_no_reason_to_refuse_and_hides_no_wrong_kernel(tiny_of, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_of("qwen3"), tmp_path / "model")  # Its head is tied to the embedding.
    tensors = load_file(tiny_of("qwen3") / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"].index_fill(0, torch.arange(0, 259, 2), math.nan)
    save_file(tensors | {"model.embed_tokens.weight": embedding}, folder / "model.safetensors")
    assert_starts(folder)
    break_kernel(monkeypatch, "attention", wrong_kernels.too_large)
    assert_refused(folder, "attention")


def test_the_check_leaves_nothing_in_the_pools(tiny, monkeypatch):
    """The warm-up, which does, keeps to page 0."""
    leftovers = []

    def inspected(memory, *args):
        leftovers.extend(int(pool.count_nonzero()) for pool in (memory.device_kv[:, 1:], memory.host_kv))
        return Copier(memory, *args)

    monkeypatch.setattr(rank, "Copier", inspected)
    assert_starts(tiny)
    assert leftovers == [0, 0]
