"""Decode steps as CUDA graphs or CPU recordings: one for each bucket of batch sizes, using the eager steps' buffers.

A batch is padded to its bucket with one-token sequences on a scratch row and a scratch page, neither of which the
scheduler knows. Padding changes the size of every collective, so all ranks must agree on whether to replay a step. That
therefore depends on the plan alone.

Steps with adapters have graphs of their own, so that other steps launch no kernel for them.
"""

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import NO_ADAPTER, Chunk, StepPlan
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.scheduler.scheduler import SchedulerLimits

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]  # The returned function replays the kernels into the same output tensor.

_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MAX_CPU_BUCKET = 8
_CAPTURING = threading.Lock()  # torch allows one capture in a process, which may hold several replicas.


def buckets(limits: SchedulerLimits) -> list[int]:
    largest = min(limits.max_samples, _BUCKETS[-1])
    return [*(size for size in _BUCKETS if size < largest), largest]


def cpu_buckets(limits: SchedulerLimits) -> list[int]:
    """A bucket for every small size. On a CPU padding costs arithmetic, and a large batch gains little from replay."""
    return list(range(1, min(limits.max_samples, _MAX_CPU_BUCKET) + 1))


class DecodeGraphs:
    def __init__(
        self, model: Decoder, metadata: StepMetadata, capture: Capture, sizes: list[int], has_adapters: bool = False
    ) -> None:
        """The model must have run an eager step."""
        self._capture = capture
        self._metadata = metadata
        self._model = model
        self._padding = Chunk(metadata.scratch_row, 0, [0], 0, [], None)
        self.sizes = sizes
        self._replays: dict[int, Forward] = {}
        first = Chunk(metadata.scratch_row, 0, [0], 0, [metadata.scratch_page], None)
        first.adapter_slot = 0 if has_adapters else NO_ADAPTER
        for size in reversed(sizes):  # The smaller graphs reuse the memory that the largest took.
            self._replays[size] = capture(partial(lambda step, cut=None: model(step), self._prepare([first], size)))

    def with_adapters(self) -> "DecodeGraphs":
        """Graphs of the same sizes and in the same memory, for steps with any adapters that the slots can now hold."""
        return DecodeGraphs(self._model, self._metadata, self._capture, self.sizes, has_adapters=True)

    def covers(self, plan: StepPlan) -> bool:
        """A graph cannot wait for a load, so a step that names one is eager, even if this rank has finished it."""
        is_decode = all(len(chunk.tokens) == 1 and not chunk.images for chunk in plan.chunks)
        return is_decode and not plan.load_id and len(plan.chunks) <= self.sizes[-1]

    def run(self, plan: StepPlan) -> tuple[StepInput, Tensor]:
        """The padded step and its hidden states, which the next replay of any bucket may overwrite."""
        size = self.sizes[bisect_left(self.sizes, len(plan.chunks))]
        return self._prepare(plan.chunks, size), self._replays[size]()

    def replay(self, chunks: list[Chunk], size: int) -> Tensor:
        """The hidden states from one bucket. The start-up check compares them with those of `run_eagerly`."""
        self._prepare(chunks, size)
        return self._replays[size]()

    def run_eagerly(self, chunks: list[Chunk], size: int) -> Tensor:
        return self._model(self._prepare(chunks, size))

    def _prepare(self, chunks: list[Chunk], size: int) -> StepInput:
        return self._metadata.prepare(StepPlan(0, chunks + [self._padding] * (size - len(chunks))), is_graphed=True)


def capturer(device: torch.device) -> Capture | None:
    """A function that captures graphs into one shared memory pool, or None if the device has no graphs."""
    if device.type != "cuda":
        return None
    return partial(_capture, pool=torch.cuda.graph_pool_handle(), stream=torch.cuda.Stream(device))


def _capture(forward: Forward, pool: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream) -> Forward:
    """Avoids `torch.cuda.graph`, which waits for the whole device and empties the allocator's cache for each graph."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with _CAPTURING, torch.cuda.stream(stream):
        forward()  # One-time work cannot be captured, such as compiling a kernel or making cuBLAS's workspace.
        stream.synchronize()
        was_collecting = gc.isenabled()
        gc.disable()  # Collecting some other graph on this thread would end the capture.
        try:
            # `capture_begin` makes tensors for the random generator, which later captures must be able to write.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="thread_local")  # Other threads may go on calling CUDA.
            try:
                output = forward()
            finally:
                graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
