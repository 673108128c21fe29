"""One rank's shard of the draft model, which has a runner and a device pool of its own."""

from collections.abc import Callable

from msgspec.structs import replace

from spillover.hicache.memory.kv_memory import fault_in, new_device_pool
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import DraftPlan, StepDone, StepPlan
from spillover.workers.rank.check.replays import check_replays
from spillover.workers.rank.warmup import start_runner
from spillover.workers.setup import Setup


class DraftRunner:
    def __init__(self, setup: Setup, model: Decoder, num_pages: int, group: TPGroup) -> None:
        """`setup` is the served model's, and `model` is the draft model."""
        draft = setup.draft
        assert draft is not None
        pool = new_device_pool(draft.pool_shape(group.rank, num_pages), draft.kv_shape.dtype, draft.device)
        if pool.is_cpu:
            fault_in(pool)
        self.runner = start_runner(draft, model, pool, group)
        if self.runner.graphs is not None:
            check_replays(draft, model, self.runner.graphs, pool)
        # Models that share a tokenizer may pad their vocabularies differently.
        self._vocab_size = min(each.spec.architecture.vocab_size for each in setup.models)

    def start(self, plan: DraftPlan) -> Callable[[], StepDone]:
        chunks = [replace(chunk, tokens=[min(t, self._vocab_size - 1) for t in chunk.tokens]) for chunk in plan.chunks]
        wait = self.runner.start(StepPlan(plan.id, chunks), None)

        def result() -> StepDone:
            done = wait()
            rows = (chunk.row for chunk in chunks if chunk.sampling is not None)
            for row, tokens in zip(rows, done.committed, strict=False):  # Only rank 0 has any.
                if row in done.non_finite_rows or tokens[0] >= self._vocab_size:
                    tokens.clear()
            return done

        return result
