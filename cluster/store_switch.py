"""Which store the replicas use, and changing it under traffic: all of them change, or none does."""

import asyncio
from contextlib import suppress

from spillover.cluster.launch.interface import Launcher, OpenStore
from spillover.cluster.link import Link, NoAnswerError
from spillover.cluster.router import Router
from spillover.errors import ReplicaError, RequestError
from spillover.hicache.config import StoreConfig
from spillover.workers.messages import ClearStore, SetStore

_SET_TIMEOUT_S = 120.0
_CLEAR_TIMEOUT_S = 600.0
_RECONNECT_TIMEOUT_S = 10.0


class StoreSwitch:
    def __init__(self, router: Router, launcher: Launcher) -> None:
        self._router = router
        self._launcher = launcher
        self._open = launcher.store
        self._lock = asyncio.Lock()

    @property
    def config(self) -> StoreConfig | None:
        return self._open.config if self._open else None

    async def set(self, config: StoreConfig | None) -> None:
        """Attaches a store in place of the present one, or detaches with None."""
        async with self._lock:
            new = await self._launcher.open_store(config) if config else None
            unused = new
            try:
                await self._switch_all(new)
                self._open, unused = new, self._open
            finally:
                if unused:
                    await self._launcher.close_store(unused)

    async def clear(self) -> None:
        """Every replica is asked: each must forget what it had put, and a `file` store may be its machine's own."""
        async with self._lock:
            if self._open is None:
                raise RequestError("no store is attached")
            await asyncio.gather(*(link.call(ClearStore, _CLEAR_TIMEOUT_S) for link in self._router.ready_links()))

    async def _switch_all(self, new: OpenStore | None) -> None:
        links = self._router.ready_links()
        changed: list[Link] = []
        # One replica goes first, so that a store that does not work is refused without disturbing the others.
        for group in links[:1], links[1:]:
            errors = await asyncio.gather(*(_switch(link, new) for link in group))
            changed += [link for link, error in zip(group, errors, strict=True) if _may_have_switched(error)]
            if refusal := next(filter(None, errors), None):
                stuck = filter(None, await asyncio.gather(*(_switch(link, self._open) for link in changed)))
                await asyncio.gather(*map(_reconnected, links))
                warnings = "".join(f"; going back failed on {error}" for error in stuck)
                raise RequestError(f"the store was not changed: {refusal}{warnings}")


async def _switch(link: Link, store: OpenStore | None) -> ReplicaError | None:
    config = store.by_replica[link.id] if store else None
    try:
        await link.call(lambda call_id: SetStore(call_id, config), _SET_TIMEOUT_S)
    except ReplicaError as error:
        return error
    return None


async def _reconnected(link: Link) -> None:
    """A replica that tried another store connects to its old one anew. Whoever is told of that should find it up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RECONNECT_TIMEOUT_S):
            while await link.refresh(_RECONNECT_TIMEOUT_S) and link.status:
                if link.status.cache.store is None or link.status.cache.store.up:
                    return
                await asyncio.sleep(0.05)


def _may_have_switched(error: ReplicaError | None) -> bool:
    return error is None or isinstance(error, NoAnswerError)
