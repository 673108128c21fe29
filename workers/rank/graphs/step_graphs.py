"""All of one model's graphs on a rank, and the choice among them.

A GPU captures every bucket at the start, so that their memory is counted and no request waits. A CPU records a bucket
when a step first needs it, since that takes about as long as the step, and most buckets are never needed.
"""

import logging

import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.types import CannotRecordError
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import StepPlan
from spillover.workers.rank.graphs import capture
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from spillover.workers.rank.graphs.sizes import cpu_buckets, decode_buckets, piecewise_buckets
from spillover.workers.rank.metadata import StepMetadata, has_adapters

logger = logging.getLogger("spillover")


class StepGraphs:
    def __init__(self, decodes: DecodeGraphs, pieces: PiecewiseGraphs, device: torch.device, is_lazy: bool) -> None:
        self.decodes = decodes
        self.pieces = pieces
        self._adapter_decodes: DecodeGraphs | None = None
        self._device = device
        self.is_lazy = is_lazy
        self._unrecordable: set[DecodeGraphs | PiecewiseGraphs] = set()
        self._capture_all(pieces)  # They are the largest, and so go first.
        self._capture_all(decodes)

    @classmethod
    def of(cls, model: Decoder, metadata: StepMetadata) -> "StepGraphs | None":
        """None if the model's kernels have no way to be replayed."""
        kernels, limits = model.kernels, metadata.limits
        if kernels.can_be_graphed and (graph := capture.capturer(kernels.device)):
            decodes = DecodeGraphs(model, metadata, graph, decode_buckets(limits))
            pieces = PiecewiseGraphs(model, metadata, graph, piecewise_buckets(limits))
            return cls(decodes, pieces, kernels.device, is_lazy=False)
        if kernels.can_be_recorded:
            decodes = DecodeGraphs(model, metadata, kernels.record, cpu_buckets(limits.max_samples))
            pieces = PiecewiseGraphs(model, metadata, kernels.record, cpu_buckets(limits.step_tokens))
            return cls(decodes, pieces, kernels.device, is_lazy=True)
        return None

    def renew_for_adapters(self) -> None:
        """Call it between steps, on all ranks alike, whenever the slots have grown."""
        if self._device.type == "cuda":  # Earlier steps still need the old graphs, and their staging.
            torch.cuda.current_stream().synchronize()
        self._adapter_decodes = self.decodes.with_adapters()
        self._capture_all(self._adapter_decodes)

    def run(self, plan: StepPlan, gate: LayerGate | None) -> tuple[StepInput, Tensor] | None:
        """The padded step and its hidden states, or None if the step must run eagerly."""
        decodes = self._adapter_decodes if has_adapters(plan) else self.decodes
        for graphs in (decodes, self.pieces):
            if graphs is not None and graphs not in self._unrecordable and graphs.covers(plan):
                try:
                    return graphs.run(plan) if isinstance(graphs, DecodeGraphs) else graphs.run(plan, gate)
                except CannotRecordError as error:  # A recording runs no kernel, so the step has not begun.
                    self.give_up(graphs, error)
        return None

    def give_up(self, graphs: DecodeGraphs | PiecewiseGraphs, error: CannotRecordError) -> None:
        """No later step tries `graphs`, so this logs once for each set."""
        self._unrecordable.add(graphs)
        kinds = {self.decodes: "decodes", self._adapter_decodes: "decodes with adapters", self.pieces: "prefills"}
        logger.info("%s run eagerly, because the torch call `%s` cannot be recorded", kinds[graphs], error)

    def _capture_all(self, graphs: DecodeGraphs | PiecewiseGraphs) -> None:
        if not self.is_lazy:
            for size in reversed(graphs.sizes):  # The smaller graphs reuse the memory that the largest took.
                graphs.captured(size)
