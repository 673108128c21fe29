"""A step with a prefill or a load as a chain of graphs, the *pieces*, which are cut at each layer's attention.

A recurrent layer's kernels count as its attention here.

Only attention depends on how the step's tokens fall into sequences. So the pieces need a bucket for the number of
tokens alone, and attention runs eagerly between them, on the real tokens. A load's gate waits there too.

Steps with adapters or images are not covered. Each would need pieces of its own, for every bucket and layer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.types import Cut
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk, StepPlan
from spillover.workers.rank.graphs.capture import Capture, Replay
from spillover.workers.rank.graphs.sizes import bucket_for
from spillover.workers.rank.metadata import StepMetadata, has_adapters

_Attend = Callable[[Tensor, StepInput], Tensor]
_Gap = tuple[int, torch.Size]  # a layer, and the shape of one token's queries


class PiecewiseGraphs:
    def __init__(self, model: Decoder, metadata: StepMetadata, capture: Capture, sizes: list[int]) -> None:
        """Runs one token eagerly, to learn the shapes of attention's queries and results."""
        self.sizes = sizes
        self._capture = capture
        self._metadata = metadata
        self._model = model
        self._captured_plan = StepPlan(0, [Chunk(metadata.scratch_row, 0, [0], 0, [metadata.scratch_page], None)])
        self._gaps = _Gaps(_handovers(model, metadata.prepare(self._captured_plan), sizes[-1]))
        self._replays: dict[int, Replay] = {}

    def captured(self, size: int) -> Replay:
        """Captures the bucket if it is new, which overwrites the step's inputs."""
        if size not in self._replays:
            model, gaps = self._model, self._gaps
            step = self._metadata.prepare(self._captured_plan, padded_tokens=size)
            self._replays[size] = self._capture(
                lambda cut: model(replace(step, defer_attention=partial(gaps.defer, cut)))
            )
        return self._replays[size]

    def covers(self, plan: StepPlan) -> bool:
        has_images = any(chunk.images for chunk in plan.chunks)
        return plan.num_tokens <= self.sizes[-1] and not has_images and not has_adapters(plan)

    def run(self, plan: StepPlan, gate: LayerGate | None) -> tuple[StepInput, Tensor]:
        """The padded step and its hidden states, which the next replay of any graph may overwrite."""
        return self._run(plan, gate, bucket_for(plan.num_tokens, self.sizes))

    def replay(self, chunks: list[Chunk], size: int) -> Tensor:
        """The hidden states from one bucket. The start-up check compares them with those of `run_eagerly`."""
        return self._run(StepPlan(0, chunks), None, size)[1]

    def run_eagerly(self, chunks: list[Chunk], size: int) -> Tensor:
        """It is padded too, since a matmul of another size may round differently, and so choose other experts."""
        plan = StepPlan(0, chunks)
        step, num_tokens = self._metadata.prepare(plan, padded_tokens=size), plan.num_tokens

        def attend_at_once(attend: _Attend, layer: int, q: Tensor) -> Tensor:
            result = attend(q[:num_tokens], step)
            return torch.cat([result, result.new_zeros(size - num_tokens, *result.shape[1:])])

        return self._model(replace(step, defer_attention=attend_at_once))

    def _run(self, plan: StepPlan, gate: LayerGate | None, size: int) -> tuple[StepInput, Tensor]:
        replay = self.captured(size)
        step = self._metadata.prepare(plan, gate, padded_tokens=size)
        self._gaps.begin(step, plan.num_tokens)
        return step, replay()


class _Handover:
    """The two buffers in which all layers of one shape, in all buckets, hand over their queries and their results.

    Holding each piece's own tensors instead would keep the graphs' pool from reusing their memory.
    """

    def __init__(self, q: Tensor, result: Tensor, num_tokens: int) -> None:
        self.queries, self.results = (each.new_zeros(num_tokens, *each.shape[1:]) for each in (q, result))

    def begin(self, num_tokens: int, size: int) -> None:
        self.real_queries, self.real_results = self.queries[:num_tokens], self.results[:num_tokens]
        if num_tokens < size:  # All padding then computes one thing, and reads the weights of few experts.
            self.results[num_tokens:size].zero_()


class _Gaps:
    """What runs between the pieces."""

    def __init__(self, handovers: dict[_Gap, _Handover]) -> None:
        self._handovers = handovers
        self._distinct = [*dict.fromkeys(handovers.values())]
        self._layers = [*dict.fromkeys(layer for layer, _ in handovers)]
        self._next_layers = dict(pairwise(self._layers))

    def defer(self, cut: Cut, attend: _Attend, layer: int, q: Tensor) -> Tensor:
        """Stands for a layer's attention during a capture."""
        handover = self._handovers[layer, q.shape[1:]]
        handover.queries[: len(q)].copy_(q)
        cut(partial(self._attend, partial(_hand_over, attend, handover), layer))
        return handover.results[: len(q)]

    def begin(self, step: StepInput, num_tokens: int) -> None:
        """Call it before each replay."""
        self._step = step
        for handover in self._distinct:
            handover.begin(num_tokens, len(step.tokens))
        step.wait_for_load(self._layers[0])

    def _attend(self, attend: Callable[[StepInput], None], layer: int) -> None:
        attend(self._step)
        if layer in self._next_layers:  # The next piece ends by writing that layer's KV.
            self._step.wait_for_load(self._next_layers[layer])


def _hand_over(attend: _Attend, handover: _Handover, step: StepInput) -> None:
    handover.real_results.copy_(attend(handover.real_queries, step))


def _handovers(model: Decoder, step: StepInput, num_tokens: int) -> dict[_Gap, _Handover]:
    """Room for `num_tokens` at each gap, in the order of the gaps."""
    by_shape: dict[object, _Handover] = {}
    handovers = {}

    def attend_at_once(attend: _Attend, layer: int, q: Tensor) -> Tensor:
        result = attend(q, step)
        if (shapes := (q.shape, q.dtype, result.shape, result.dtype)) not in by_shape:
            by_shape[shapes] = _Handover(q, result, num_tokens)
        handovers[layer, q.shape[1:]] = by_shape[shapes]
        return result

    model(replace(step, defer_attention=attend_at_once))
    return handovers
