"""Runs step plans on one rank's model shard. On CUDA a step is only issued here, and nothing waits for the device.

A step with masked chunks does wait for its masks, once its forward pass has been issued.

To find NaN, each token's hidden state and largest logit are summed into one number, which is finite only if they are.
Those numbers are copied to the host with the sampled tokens, so the check adds no wait.
"""

import queue
from collections.abc import Callable, Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.upload import upload
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.logprobs import keep_top
from spillover.workers.messages import Sampling
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk, StepDone, StepMasks, StepPlan
from spillover.workers.rank.drafts import Draw, commit, split_drafts
from spillover.workers.rank.graphs.step_graphs import StepGraphs
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.rank.pooling import Pooler
from spillover.workers.sampling.logits import LogitsProcessor, apply_masks
from spillover.workers.sampling.sampler import Sampler, read_logprobs

_SCORED_AT_ONCE = 128  # prompt tokens; the logits of a whole step would take gigabytes
_SUPPRESSED_LOGIT = -6e4  # Every dtype holds it, and no bias or temperature brings it back.


class Runner:
    def __init__(self, model: Decoder, metadata: StepMetadata, group: TPGroup, suppressed: Sequence[int] = ()) -> None:
        """`suppressed` are the tokens that are never drawn."""
        self.model = model
        self.graphs: StepGraphs | None = None
        self.masks: queue.SimpleQueue[StepMasks] = queue.SimpleQueue()  # Any thread may put; only rank 0 reads.
        self._processor = LogitsProcessor(metadata.limits.running_requests)
        self._pooler = Pooler()
        self._sampler = Sampler(model.kernels)
        self._suppressed = torch.tensor(suppressed, device=model.kernels.device) if suppressed else None
        self._metadata = metadata
        self._group = group

    def start_graphs(self) -> None:
        self.graphs = StepGraphs.of(self.model, self._metadata)

    def capture_adapter_graphs(self) -> None:
        """Call it between steps, on all ranks alike, whenever the slots have grown."""
        if self.graphs is not None:
            self.graphs.renew_for_adapters()

    def start(self, plan: StepPlan, gate: LayerGate | None) -> Callable[[], StepDone]:
        """Returns a function that waits for the step to finish, and gives its result."""
        proposed, plan = plan.chunks, split_drafts(plan)
        step, hidden = self._forward(plan, gate)
        is_first_rank = self._group.rank == 0
        checks = hidden.sum(-1, dtype=torch.float32)
        prompt_scores = self._score_prompts(plan, step, hidden, checks)
        embeddings = self._pooler.pool(plan.chunks, hidden) if is_first_rank else {}
        chunks = [chunk for chunk in plan.chunks if chunk.sampling is not None]
        params = [chunk.sampling for chunk in chunks if chunk.sampling is not None]
        sampled = scores = None
        missed_mask: set[int] = set()
        if params:
            logits = self._logits(step, hidden, step.sampled_tokens, checks)
            if is_first_rank:
                tokens, missed_mask = self._sample(logits, chunks, params)
                sampled = tokens.to("cpu", non_blocking=True)
                if asked := [p.logprobs for p in params if p.logprobs is not None]:
                    # These are the model's logits, before any processing.
                    scores = self._sampler.score(logits, tokens, max(asked))
            else:
                tokens = torch.empty_like(step.sampled_rows)
            self._metadata.last_sampled[step.sampled_rows] = self._group.broadcast(tokens.int())
        checks = checks.to("cpu", non_blocking=True)
        finished = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def result() -> StepDone:
            if finished is not None:
                finished.synchronize()
            done = StepDone(plan.id, prompt_logprobs=_read_scores(plan, prompt_scores))
            non_finite = _non_finite_chunks(plan, checks) if is_first_rank else set()
            done.non_finite_rows = [chunk.row for chunk in proposed if (chunk.row, chunk.start) in non_finite]
            if sampled is not None:
                logprobs = [None] * len(params) if scores is None else read_logprobs(scores, params)
                draws = (
                    Draw(token, entry, index not in missed_mask, (chunk.row, chunk.start) not in non_finite)
                    for index, (chunk, token, entry) in enumerate(zip(chunks, sampled.tolist(), logprobs, strict=True))
                )
                commit((chunk for chunk in proposed if chunk.sampling is not None), draws, done)
            done.embeddings = {row: vector.numpy().tobytes() for row, vector in embeddings.items()}
            return done

        return result

    def _logits(self, step: StepInput, hidden: Tensor, indexes: Tensor, checks: Tensor) -> Tensor:
        """The logits of the tokens at `indexes`. Adds each token's largest to its entry in `checks`."""
        slots = None if step.adapter_slots is None else step.adapter_slots.index_select(0, indexes)
        with self.model.adapters.using(slots):
            logits = self.model.embedding.logits(hidden.index_select(0, indexes))
        checks.index_add_(0, indexes, logits.amax(-1).float())
        return logits

    def _sample(self, logits: Tensor, chunks: list[Chunk], params: list[Sampling]) -> tuple[Tensor, set[int]]:
        """Also returns the indexes of the chunks whose masks did not come. Their tokens must not be committed."""
        positions = [chunk.start + len(chunk.tokens) for chunk in chunks]
        if self._suppressed is not None:
            logits = logits.index_fill(1, self._suppressed, _SUPPRESSED_LOGIT)
        if all(chunk.processing is None for chunk in chunks):
            return self._sampler.sample(logits, params, positions), set()
        processed = self._processor.apply(logits, chunks)
        masks = self.masks.get().bits if any(chunk.is_masked for chunk in chunks) else {}
        missed_mask = apply_masks(processed, chunks, masks)
        tokens = self._sampler.sample(processed, params, positions)
        self._processor.count(tokens, chunks, missed_mask)
        return tokens, missed_mask

    def _score_prompts(self, plan: StepPlan, step: StepInput, hidden: Tensor, checks: Tensor) -> list[Tensor]:
        """Scores the step's prompt tokens, in order. Every rank computes a part of the logits; rank 0 keeps them."""
        sources: list[int] = []
        targets: list[int] = []
        start = num_top = 0
        for chunk in plan.chunks:
            if (scoring := chunk.scoring) is not None:
                sources += range(start + scoring.offset, start + scoring.offset + len(scoring.targets))
                targets += scoring.targets
                num_top = max(num_top, scoring.num_top)
            start += len(chunk.tokens)
        if not targets:
            return []
        scores = []
        for part in upload(sources + targets, hidden.device, torch.int64).view(2, -1).split(_SCORED_AT_ONCE, dim=1):
            logits = self._logits(step, hidden, part[0], checks)
            if self._group.rank == 0:
                scores.append(self._sampler.score(logits, part[1], num_top))
        return scores

    def _forward(self, plan: StepPlan, gate: LayerGate | None) -> tuple[StepInput, Tensor]:
        if self.graphs is not None and (replayed := self.graphs.run(plan, gate)):
            return replayed
        step = self._metadata.prepare(plan, gate)
        return step, self.model(step)


def _non_finite_chunks(plan: StepPlan, checks: Tensor) -> set[tuple[int, int]]:
    """The row and the start of each. `checks` is [tokens], and may end in a graph's padding, whose state is garbage."""
    if (is_finite := np.isfinite(checks.numpy())).all() or is_finite[: plan.num_tokens].all():
        return set()
    parts = np.split(is_finite, np.cumsum([len(chunk.tokens) for chunk in plan.chunks]))
    return {(chunk.row, chunk.start) for chunk, part in zip(plan.chunks, parts, strict=False) if not part.all()}


def _read_scores(plan: StepPlan, scores: list[Tensor]) -> dict[int, list[bytes]]:
    if not scores:
        return {}
    entries = chain.from_iterable(part.numpy() for part in scores)
    return {
        chunk.row: [keep_top(entry.tobytes(), asked.num_top) for entry in islice(entries, len(asked.targets))]
        for chunk in plan.chunks
        if (asked := chunk.scoring) is not None
    }
