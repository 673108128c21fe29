"""Runs step plans on one rank's model shard. On CUDA a step is only issued here; nothing in it waits for the device."""

from collections.abc import Callable

import torch

from spillover.hicache.copier import LayerGate
from spillover.workers.fusion import Fuser
from spillover.workers.graphs import DecodeGraphs
from spillover.workers.metadata import StepMetadata, StepTensors
from spillover.workers.models.decoder import Decoder
from spillover.workers.models.layers import StepInput
from spillover.workers.parallel import Group
from spillover.workers.plans import StepDone, StepPlan
from spillover.workers.sampler import Samples, gumbel_noise, sample


class Runner:
    def __init__(
        self, model: Decoder, metadata: StepMetadata, device_kv: torch.Tensor, group: Group, fuse: Fuser | None = None
    ) -> None:
        self.graphs: DecodeGraphs | None = None
        self._noise = gumbel_noise if fuse is None else fuse(gumbel_noise)
        self._model = model
        self._metadata = metadata
        self._kv = device_kv.unbind()
        self._is_cuda = device_kv.is_cuda
        self._group = group

    def start(self, plan: StepPlan, gate: LayerGate | None) -> Callable[[], StepDone]:
        """Returns a function that waits for the step to finish, and gives its result."""
        step, hidden = self._forward(plan, gate)
        params = [chunk.sampling for chunk in plan.chunks if chunk.sampling is not None]
        samples: Samples | None = None
        embeddings: torch.Tensor | None = None
        if params:
            hidden = hidden.index_select(0, step.sampled_tokens)
            logits = self._model.embedding.logits(hidden)
            if self._group.rank == 0:
                positions = [chunk.start + len(chunk.tokens) for chunk in plan.chunks if chunk.sampling is not None]
                samples = sample(logits, params, positions, self._noise)
                tokens = samples.tokens.int()
                samples = samples.start_copy_to_host()
                if any(each.embed for each in params):
                    embeddings = torch.nn.functional.normalize(hidden.float()).to("cpu", non_blocking=True)
            else:
                tokens = torch.empty_like(step.sampled_rows)
            self._metadata.last_sampled[step.sampled_rows] = self._group.broadcast(tokens)
        finished = torch.cuda.current_stream().record_event() if self._is_cuda else None

        def result() -> StepDone:
            if finished is not None:
                finished.synchronize()
            if samples is None:
                return StepDone(plan.id)
            done = StepDone(plan.id, samples.tokens.tolist(), samples.read_logprobs(params))
            if embeddings is not None:
                rows = [chunk.row for chunk in plan.chunks if chunk.sampling is not None]
                vectors = zip(rows, params, embeddings.numpy(), strict=True)
                done.embeddings = {row: vector.tobytes() for row, each, vector in vectors if each.embed}
            return done

        return result

    def _forward(self, plan: StepPlan, gate: LayerGate | None) -> tuple[StepTensors, torch.Tensor]:
        if self.graphs is not None and self.graphs.covers(plan):
            return self.graphs.run(plan)
        step = self._metadata.prepare(plan)
        self._model.kernels.plan_attention(step.batch)
        return step, self._model(StepInput(step.tokens, step.positions, step.batch, self._kv, gate))
