"""The steps that a rank runs before it serves: to compile kernels, to capture graphs and to measure its peak memory.

These steps depend on the setup alone, so all ranks run the same ones. They all write to page 0, which is still unused.
"""

import gc
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle

import torch
from msgspec.structs import replace
from torch import Tensor

from spillover.kernels.reference import CannotRecordError
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.messages import Sampling
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.models.layers.torch_compile import TorchCompiler
from spillover.workers.plans import Chunk, LogitsProcessing, RowSetup, Scoring, StepPlan
from spillover.workers.rank import graphs
from spillover.workers.rank.graphs import DecodeGraphs
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.rank.runner import Runner
from spillover.workers.rank.warmup_image import warmup_image
from spillover.workers.setup import Setup

_PLAIN = Sampling(max_tokens=1, seed=0)
_NUM_TOP = 20
_COSTLIEST = replace(_PLAIN, top_p=0.5, min_p=0.1, repetition_penalty=2.0, logprobs=_NUM_TOP, embed=True)
_SAMPLINGS = (_PLAIN, replace(_PLAIN, temperature=0), replace(_PLAIN, top_k=5), _COSTLIEST)


def start_runner(setup: Setup, model: Decoder, device_kv: Tensor, group: TPGroup, compiler: TorchCompiler) -> Runner:
    """A warm runner, with graphs if they are wanted and possible. `device_kv` ends with a page that no plan names."""
    metadata = StepMetadata(setup.limits, setup.context_length, model.kernels, device_kv)
    runner = Runner(model, metadata, group)
    for num_tokens in (3, 1):
        runner.start(_plan(setup, 1, num_tokens, _COSTLIEST), None)()
    if setup.config.cuda_graphs and group.can_be_graphed:
        if model.kernels.can_be_graphed and (capture := graphs.capturer(setup.device)):
            runner.graphs = DecodeGraphs(model, metadata, capture, graphs.buckets(setup.limits))
        elif setup.device.type == "cpu":
            with suppress(CannotRecordError):
                runner.graphs = DecodeGraphs(model, metadata, model.kernels.record, graphs.cpu_buckets(setup.limits))
    if _has_slots(model):
        runner.capture_adapter_graphs()
    return runner


def measure_room(setup: Setup, model: Decoder, group: TPGroup, compiler: TorchCompiler) -> int:
    """How many pages fit this rank's GPU beside all else that serving needs. It rehearses on a pool of two pages."""
    layers, planes, tokens, dim = setup.kv_shape.dims
    shape = (layers, 2, planes, len(setup.kv_heads(group.rank)), tokens, dim)
    _release_memory()
    pool = torch.zeros(shape, dtype=setup.kv_shape.dtype, device=setup.device)
    runner = start_runner(setup, model, pool, group, compiler)
    for plan in rehearsal(setup):
        runner.start(plan, None)()
    if _has_slots(model):
        largest = next(rehearsal(setup))
        runner.start(StepPlan(0, [replace(chunk, adapter_slot=0) for chunk in largest.chunks]), None)()
    # torch's allocator keeps what it took, so this is the peak, with graphs, NCCL and fragmentation counted.
    free_bytes, total_bytes = torch.cuda.mem_get_info(setup.device)
    del runner
    _release_memory()
    room_bytes = free_bytes + pool.nbytes - (1 - setup.config.mem_fraction_static) * total_bytes
    return int(room_bytes // pool[:, 0].nbytes) - 1  # One page is kept for scratch.


def rehearsal(setup: Setup) -> Iterator[StepPlan]:
    """The largest step, then each size that kernels may be specialised for. Sizes descend, so that memory is reused."""
    limits = setup.limits
    largest = _plan(setup, limits.running_requests, limits.step_tokens, _COSTLIEST)
    for chunk in largest.chunks:
        chunk.processing = LogitsProcessing(RowSetup([0], [0], {0: 1.0}), is_biased=True, avoided=[0])
        chunk.scoring = Scoring(0, chunk.tokens, _NUM_TOP)
    yield largest
    if (image_format := setup.spec.image_format) is not None:
        with_image = _plan(setup, 1, limits.step_tokens, _PLAIN)
        with_image.chunks[0].images = [warmup_image(image_format, setup.context_length)]
        yield from (with_image, with_image)  # Twice, so that the peak counts what the encoder keeps between steps.
    samplings = cycle(_SAMPLINGS)
    for power in reversed(range(2, limits.step_tokens.bit_length())):
        yield _plan(setup, 1, 2**power, next(samplings))
        yield _plan(setup, 2, 2**power - 1, next(samplings))
    for size in reversed(graphs.buckets(limits)):
        yield _plan(setup, size, size, next(samplings))


def _plan(setup: Setup, num_rows: int, num_tokens: int, sampling: Sampling) -> StepPlan:
    """A plan of decodes, followed by the fewest prefills that hold the remaining tokens, within the limits."""
    num_tokens = min(num_tokens, setup.limits.step_tokens)
    chunks = []
    for row in reversed(range(min(num_rows, num_tokens, setup.limits.running_requests))):
        length = min(num_tokens - row, setup.context_length)
        chunks.append(Chunk(row, 0, [0] * length, 0, [0] * -(-length // setup.kv_shape.page_size), sampling))
        num_tokens -= length
    return StepPlan(0, chunks[::-1])


def _has_slots(model: Decoder) -> bool:
    """Whether slots for adapters were reserved at the start. They are still empty."""
    return any(layer.weights is not None for layer in model.adapters.layers)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
