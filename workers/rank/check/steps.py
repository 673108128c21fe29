"""Builds the steps that the check of the kernels runs, and runs them. `kernels.py` compares each call."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

import torch

from spillover.hicache.groups import Entry
from spillover.kernels.reference import TorchKernels
from spillover.workers.messages import Image
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.models.placement import CacheMap
from spillover.workers.plans import Chunk, StepPlan
from spillover.workers.rank.check.kernels import CheckedKernels
from spillover.workers.rank.check.layers import PREFILL_TOKENS
from spillover.workers.rank.check.sampling import check_sampler
from spillover.workers.rank.graphs.sizes import decode_buckets
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.rank.warmup_image import warmup_image
from spillover.workers.scheduler.step import SchedulerLimits
from spillover.workers.setup import Setup

# A GPU's kernels tile and split by size, so it gets larger steps.
_CACHED_TOKENS = {"cpu": 139, "cuda": 1500}
_MAX_DECODES = {"cpu": 2, "cuda": 96}
_MAX_WINDOW = 8192  # The cached tokens reach past a sliding window of up to this size.
_IMAGE_TOKENS = 6  # two rows of three, so that M-RoPE's axes all differ

_Span = tuple[int, int]  # a sequence's cached tokens and its new ones


def check_kernels(setup: Setup, model: Decoder, kernels: CheckedKernels, rank: int) -> None:
    """Runs one layer of each kind through each kind of step, on a pool of its own."""
    architecture = setup.spec.architecture
    windows = architecture.windows or [0] * architecture.num_layers
    with_experts = architecture.mixture.layers if architecture.mixture else ()
    sample = copy.copy(model)
    recurrent = architecture.recurrent.layers if architecture.recurrent else ()
    indexed = architecture.indexer.layers if architecture.indexer else ()
    kinds = [
        (
            window,
            layer in with_experts,
            layer in recurrent,
            layer in indexed,
            layer in architecture.mlp_only_layers,
            architecture.kv_source(layer) == layer,
        )
        for layer, window in enumerate(windows)
    ]
    sample.blocks = list(dict(zip(kinds, model.blocks, strict=True)).values())
    for case, spans, is_graphed in _cases(setup, max(windows)):
        kernels.case = case
        sample(_step(setup, kernels, rank, spans, is_graphed))
    if architecture.mrope_axes and (image_format := setup.spec.image_format):
        kernels.case = "a prefill with an image"
        spans = [(0, min(PREFILL_TOKENS[setup.device.type], setup.context_length))]
        sample(_step(setup, kernels, rank, spans, False, [warmup_image(image_format, _IMAGE_TOKENS)]))
    if cap := architecture.logit_soft_cap:
        kernels.case = "a decode"
        kernels.soft_cap(torch.empty(2, architecture.vocab_size, dtype=kernels.dtype, device=kernels.device), cap)
    kernels.case = None
    check_sampler(kernels.backend, architecture.vocab_size)


def _cases(setup: Setup, window: int) -> Iterator[tuple[str, list[_Span], bool]]:
    device, page_size = setup.device.type, setup.kv_shape.page_size
    new = min(PREFILL_TOKENS[device], setup.context_length)
    cached = _CACHED_TOKENS[device] + (window if device == "cuda" and window <= _MAX_WINDOW else 0)
    if indexer := setup.spec.architecture.indexer:  # It scores nothing until there are more tokens than it chooses.
        cached += min(indexer.top_k, _MAX_WINDOW)
    cached = min(cached, setup.context_length - new)
    num_decodes = max(size for size in decode_buckets(setup.limits) if size <= _MAX_DECODES[device])
    decodes = [(cached + new - 1, 1), *((index % min(page_size, new), 1) for index in range(1, num_decodes))]
    yield "a prefill", [(0, new)], False
    yield "a decode", decodes, setup.config.cuda_graphs and device == "cuda"
    mixed = [(min(page_size, cached), 1), (cached, new), (min(3, cached), min(2, new))]
    yield "a prefill after cached pages", mixed, False
    if device == "cuda":  # Its attention splits the keys of such a step.
        yield "a short prompt after a long hit", [(cached, min(PREFILL_TOKENS["cpu"], new))], False


def _step(
    setup: Setup, kernels: TorchKernels, rank: int, spans: list[_Span], is_graphed: bool, images: Sequence[Image] = ()
) -> StepInput:
    """A step on shuffled pages. Cached tokens and states hold noise, and all else holds NaN, as a recycled page may.

    A window's table points to page 0, which is all NaN, wherever the scheduler would have freed its entry.
    """
    cache_map, page_size = _in_one_slot(setup.cache_map), setup.kv_shape.page_size
    counts = [-(-(cached + new) // page_size) for cached, new in spans]
    free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    is_cached = torch.zeros(len(free) + 1, page_size, dtype=torch.bool)
    # The windows' pages follow the full group's, a run for each cut, and the states' follow those.
    num_cuts = cache_map.window_heads.num_cuts if cache_map.windows else 0
    ends = [len(is_cached), (1 + num_cuts) * len(is_cached)]
    state_pages = count(ends[1])
    chunks = []
    for row, ((cached, new), num_pages) in enumerate(zip(spans, counts, strict=True)):
        pages = [free.pop() for _ in range(num_pages)]
        is_cached[pages] = torch.arange(num_pages * page_size).view(num_pages, page_size) < cached
        entries = tuple(_entries(cache_map, cached, pages, len(is_cached), state_pages))
        chunks.append(Chunk(len(spans) - 1 - row, cached, [0] * new, 0, pages, None, images=[*images], entries=entries))
    pool = torch.empty(
        1, *setup.pool_shape(rank, next(state_pages))[1:], dtype=setup.kv_shape.dtype, device=setup.device
    )

    limits = SchedulerLimits(step_tokens=sum(new for _, new in spans), running_requests=len(spans), plans_in_flight=1)
    metadata = StepMetadata(limits, setup.context_length, kernels, pool, cache_map, setup.kv_heads(rank))
    step = metadata.prepare(StepPlan(0, chunks), is_graphed=is_graphed)  # It zeroes pages, so they are filled after it.
    generator, (full, windows, states) = torch.Generator(setup.device).manual_seed(0), pool[0].tensor_split(ends)
    _fill(full, is_cached, generator)
    if num_cuts:
        _fill(cache_map.window_heads.view(windows).flatten(2, 3), torch.cat(is_cached.chunk(num_cuts, 1)), generator)
    if cache_map.states:
        states.flatten().view(torch.float32).normal_(generator=generator)
        [arrays] = step.state_arrays.values()
        return replace(step, state_arrays=dict.fromkeys(step.placements, arrays))
    return step


def _fill(kv: torch.Tensor, is_cached: torch.Tensor, generator: torch.Generator) -> None:
    """`is_cached` is [page, token]."""
    noise = torch.randn(kv.shape, generator=generator, device=kv.device)
    kv.copy_(noise.where(is_cached.to(kv.device)[:, None, None, :, None], torch.nan))


def _in_one_slot(cache_map: CacheMap) -> CacheMap:
    """Puts all layers' KV in one slot, and keeps only one layer's state, so that the check's pool is small."""
    shape = replace(cache_map.kv_shape, num_layers=1)
    placements = {layer: place._replace(slot=0) for layer, place in cache_map.placements.items()}
    states = cache_map.states and replace(cache_map.states, shape=shape, layers=cache_map.states.layers[:1])
    return replace(cache_map, kv_shape=shape, placements=placements, states=states)


def _entries(cache_map: CacheMap, start: int, pages: list[int], run: int, state_pages: Iterator[int]) -> list[Entry]:
    """A window's tables all have the same pages, `run` apart by cut. A state is read and written in new pages."""
    entries, page_size = [], cache_map.kv_shape.page_size
    for group, window in enumerate(cache_map.windows):
        indexes = range(max(0, start + 1 - window.size) // page_size, len(pages))
        offsets = [run * (1 + part % cache_map.window_heads.num_cuts) for part in range(window.num_parts)]
        entries += [Entry(group, index, [pages[index] + offset for offset in offsets]) for index in indexes]
    if states := cache_map.states:
        for index in (start // page_size - 1, len(pages) - 1):
            entries.append(Entry(len(cache_map.windows), index, [*islice(state_pages, states.num_parts)]))
    return entries
