"""One rank's shard of the draft model, which has a runner and a device pool of its own."""

from collections.abc import Callable
from itertools import takewhile

from msgspec.structs import replace

from spillover.hicache.memory.kv_memory import fault_in, new_device_pool
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import LAST_SAMPLED, Chunk, DraftPlan, StepDone, StepPlan
from spillover.workers.rank.check.replays import check_replays
from spillover.workers.rank.warmup import start_runner
from spillover.workers.setup import Setup


class DraftRunner:
    def __init__(self, setup: Setup, model: Decoder, num_pages: int, group: TPGroup) -> None:
        """`setup` is the served model's, and `model` is the draft model."""
        draft = setup.draft
        assert draft is not None
        layers, planes, tokens, dim = draft.kv_shape.dims
        shape = (layers, num_pages, planes, len(draft.kv_heads(group.rank)), tokens, dim)
        pool = new_device_pool(shape, draft.kv_shape.dtype, draft.device)
        if pool.is_cpu:
            fault_in(pool)
        self.runner = start_runner(draft, model, pool, group)
        if self.runner.graphs is not None:
            check_replays(draft, model, self.runner.graphs, pool)
        self._max_passes = draft.limits.plans_in_flight
        # Models that share a tokenizer may pad their vocabularies differently.
        self._vocab_size = min(each.spec.architecture.vocab_size for each in (setup, draft))

    def start(self, plan: DraftPlan) -> Callable[[], StepDone]:
        """Issues one step for each drafted token, each fed by the last, with no wait in between.

        On a GPU each step in flight needs a staging buffer of its own. There is one for each token of the longest
        draft, and the scheduler sends no other `DraftPlan` before this one's result. All other buffers are on the
        device, where the stream orders their uses.
        """
        assert max(plan.sizes, default=0) <= self._max_passes
        chunks = [replace(chunk, tokens=[min(t, self._vocab_size - 1) for t in chunk.tokens]) for chunk in plan.chunks]
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        passes = [(drawing, self.runner.start(StepPlan(plan.id, chunks), None))]
        for depth in range(1, max(plan.sizes, default=0)):
            decodes = [_decode(chunk, depth) for chunk, size in zip(drawing, plan.sizes, strict=True) if size > depth]
            passes.append((decodes, self.runner.start(StepPlan(plan.id, decodes), None)))

        def result() -> StepDone:
            drafts: dict[int, list[int]] = {}
            for drawn, wait in passes:
                for chunk, tokens in zip(drawn, wait().committed, strict=False):  # Only rank 0 has any.
                    drafts.setdefault(chunk.row, []).extend(tokens)
            known = [list(takewhile(lambda token: token < self._vocab_size, draft)) for draft in drafts.values()]
            return StepDone(plan.id, known)

        return result


def _decode(chunk: Chunk, depth: int) -> Chunk:
    return Chunk(chunk.row, chunk.start + len(chunk.tokens) + depth - 1, [LAST_SAMPLED], 0, [], chunk.sampling)
