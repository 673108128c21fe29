"""Builds the steps that the check of the kernels runs, and runs them. `kernels.py` compares each call."""

import copy
import random
from collections.abc import Iterator, Sequence

import torch

from spillover.kernels.reference import TorchKernels
from spillover.workers.messages import Image
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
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
    sample.blocks = list({(windows[i], i in with_experts): block for i, block in enumerate(model.blocks)}.values())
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
    """A step on shuffled pages. Cached tokens hold noise, and all other slots hold NaN, as a recycled page may."""
    page_size = setup.kv_shape.page_size
    counts = [-(-(cached + new) // page_size) for cached, new in spans]
    free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    is_cached = torch.zeros(len(free) + 1, page_size, dtype=torch.bool)
    chunks = []
    for row, ((cached, new), count) in enumerate(zip(spans, counts, strict=True)):
        pages = [free.pop() for _ in range(count)]
        is_cached[pages] = torch.arange(count * page_size).view(count, page_size) < cached
        chunks.append(Chunk(len(spans) - 1 - row, cached, [0] * new, 0, pages, None, images=[*images]))
    shape = setup.pool_shape(rank, len(is_cached))
    noise = torch.randn(shape[1:], generator=torch.Generator(setup.device).manual_seed(0), device=setup.device)
    pool = noise.where(is_cached.to(setup.device)[:, None, None, :, None], torch.nan).to(setup.kv_shape.dtype)

    limits = SchedulerLimits(step_tokens=sum(new for _, new in spans), running_requests=len(spans), plans_in_flight=1)
    metadata = StepMetadata(limits, setup.context_length, kernels, pool.expand(shape))
    return metadata.prepare(StepPlan(0, chunks), is_graphed=is_graphed)
