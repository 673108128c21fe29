"""A step of decodes as one graph, attention included, on the eager steps' buffers.

A batch is padded to its bucket with one-token sequences on a scratch row. Steps with adapters have graphs of their own,
so that other steps launch no kernel for them.
"""

from torch import Tensor

from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import NO_ADAPTER, Chunk, StepPlan
from spillover.workers.rank.graphs.capture import Capture, Replay
from spillover.workers.rank.graphs.sizes import bucket_for
from spillover.workers.rank.metadata import StepMetadata


class DecodeGraphs:
    def __init__(
        self, model: Decoder, metadata: StepMetadata, capture: Capture, sizes: list[int], has_adapters: bool = False
    ) -> None:
        self.sizes = sizes
        self._capture = capture
        self._metadata = metadata
        self._model = model
        self._padding = Chunk(metadata.scratch_row, 0, [0], 0, [], None)
        self._captured_chunk = Chunk(metadata.scratch_row, 0, [0], 0, [metadata.scratch_page], None)
        self._captured_chunk.adapter_slot = 0 if has_adapters else NO_ADAPTER
        self._replays: dict[int, Replay] = {}

    def with_adapters(self) -> "DecodeGraphs":
        """Graphs of the same sizes and in the same memory, for steps with any adapters that the slots can now hold."""
        return DecodeGraphs(self._model, self._metadata, self._capture, self.sizes, has_adapters=True)

    def captured(self, size: int) -> Replay:
        """Captures the bucket if it is new, which overwrites the step's inputs."""
        if size not in self._replays:
            model, step = self._model, self._prepare([self._captured_chunk], size)
            self._replays[size] = self._capture(lambda cut: model(step))
        return self._replays[size]

    def covers(self, plan: StepPlan) -> bool:
        """One graph cannot wait for a load, so it takes no step that names one, even if this rank has finished it."""
        is_decode = all(len(chunk.tokens) == 1 and not chunk.images for chunk in plan.chunks)
        return is_decode and not plan.load_id and len(plan.chunks) <= self.sizes[-1]

    def run(self, plan: StepPlan) -> tuple[StepInput, Tensor]:
        """The padded step and its hidden states, which the next replay of any graph may overwrite."""
        return self._run(plan.chunks, bucket_for(len(plan.chunks), self.sizes))

    def replay(self, chunks: list[Chunk], size: int) -> Tensor:
        """The hidden states from one bucket. The start-up check compares them with those of `run_eagerly`."""
        return self._run(chunks, size)[1]

    def run_eagerly(self, chunks: list[Chunk], size: int) -> Tensor:
        return self._model(self._prepare(chunks, size))

    def _run(self, chunks: list[Chunk], size: int) -> tuple[StepInput, Tensor]:
        replay = self.captured(size)
        return self._prepare(chunks, size), replay()

    def _prepare(self, chunks: list[Chunk], size: int) -> StepInput:
        return self._metadata.prepare(StepPlan(0, chunks + [self._padding] * (size - len(chunks))), is_graphed=True)
