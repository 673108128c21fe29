"""Replays requests one at a time through the real routing and cache. Nothing takes time, so only capacity counts."""

from collections.abc import Callable

from msgspec.structs import replace

from spillover.clock import Clock
from spillover.hicache.cache import Cache, MatchStatus
from spillover.hicache.config import Ending
from spillover.hicache.groups import CacheLayout
from spillover.hicache.status import CachedTokens
from spillover.plan.miniature import Deployment, Miniature, Outcome, pick_scale
from spillover.plan.trace import Trace
from spillover.workers.config import DEFAULT_LIMITS
from spillover.workers.messages import Generate

_STEP_TOKENS = DEFAULT_LIMITS["cuda"][0]


class _Replica:
    def __init__(self, replica_id: int, miniature: Miniature, clock: Clock) -> None:
        info, size = miniature.info, miniature.info.page_size
        config = replace(miniature.cache, prefetch_policy="wait_complete")
        self._id = replica_id
        self._miniature = miniature
        self._cache = Cache(
            config,
            info.root,
            clock,
            device_pages=info.device_tokens // size,
            host_pages=info.host_tokens // size,
            page_bytes=info.bytes_per_token * size,
            layout=info.layout,
        )
        if miniature.routing.wants_pages:
            self._cache.watch_pages()
        self.settle()

    def serve(self, index: int, command: Generate, ending: Ending | None) -> CachedTokens:
        cache, tokens = self._cache, list(command.prompt)
        lease = cache.open(tokens, command.namespace, command.no_store)
        while cache.match(lease) is not MatchStatus.DONE:
            self._await_transfers()
        num_computed = len(command.prompt) + max(0, command.sampling.max_tokens - 1)  # The last token has no KV.
        tokens[:] = self._miniature.tokens(index, num_computed)
        end = lease.cached.total
        while end < num_computed:
            self._transfer()
            end = cache.fit(lease, end, min(self._chunk_end(end, len(command.prompt)), num_computed))
            while not cache.grow(lease, end):
                self._await_transfers()
            cache.confirm(lease, end)
        cache.await_ending(command.request_id, lease)
        cache.close(lease)
        if ending:
            cache.note_ending(command.request_id, ending)
        return lease.cached

    def settle(self) -> None:
        self._transfer()
        for events in self._cache.take_page_events():
            self._miniature.routing.apply(self._id, events)

    def _chunk_end(self, start: int, num_prompt: int) -> int:
        """Only windows and states depend on how a request is cut. A page of decodes is then one chunk."""
        info = self._miniature.info
        if not info.layout.bounded:
            return info.context_length
        if start >= num_prompt:
            return (start // info.page_size + 1) * info.page_size
        return min(num_prompt, start + max(1, _STEP_TOKENS // self._miniature.scale))

    def _await_transfers(self) -> None:
        has_moved = self._transfer()
        assert has_moved, "a request that is alone waits only for transfers"

    def _transfer(self) -> bool:
        """Completes all that is due, and says whether anything was."""
        has_moved = False
        while transfers := self._cache.take_transfers():
            has_moved = True
            for transfer in transfers:
                self._cache.report(self._miniature.store.answer(transfer))
        return has_moved


def replay(
    trace: Trace,
    deployment: Deployment,
    kv_bytes: int,
    scale: int | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
    layout: CacheLayout | None = None,
) -> Outcome:
    """`on_progress` hears how many requests are done."""
    scale = scale or pick_scale(trace, deployment)
    miniature = Miniature(trace, deployment, kv_bytes, layout or CacheLayout(), scale)
    clock, outcome = Clock(), Outcome()
    replicas = [_Replica(replica_id, miniature, clock) for replica_id in miniature.replica_ids]
    for index, request in enumerate(trace.requests):
        on_progress(index)
        if not miniature.fits(request):
            outcome.num_refused += 1
            continue
        clock.set(request.arrival_s)  # Policies still see how long ago a page was used.
        command = miniature.command(index)
        booking = miniature.routing.book(command, miniature.replica_ids, clock.now)
        replica = replicas[booking.replica_id]
        outcome.count(replica.serve(index, command, request.ending), miniature.scale)
        replica.settle()
        miniature.routing.finish(booking)
    return outcome
