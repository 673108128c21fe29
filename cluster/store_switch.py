"""Which store the replicas use, and changing it under traffic: all of them change, or none does."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from spillover.cluster.launch.interface import Launcher, Placement
from spillover.cluster.link import Link, NoAnswerError
from spillover.errors import ReplicaError, RequestError, SpilloverError
from spillover.hicache.config import StoreConfig
from spillover.workers.messages import ClearStore, SetStore

_SET_TIMEOUT_S = 120.0
_CLEAR_TIMEOUT_S = 600.0
_RECONNECT_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Store:
    config: StoreConfig | None  # as the user gave it
    handle: str = field(default_factory=lambda: secrets.token_hex(8))  # of its services on each machine

    async def open_on(self, placement: Placement) -> StoreConfig | None:
        return await placement.open_store(self.handle, self.config) if self.config else None


class StoreSwitch:
    def __init__(self, launcher: Launcher, config: StoreConfig | None) -> None:
        self._launcher = launcher
        self._store = Store(config)
        self._users: dict[Link, Placement] = {}
        self._lock = asyncio.Lock()

    @property
    def config(self) -> StoreConfig | None:
        return self._store.config

    async def open_on(self, placement: Placement) -> tuple[Store, StoreConfig | None]:
        """The store that a new replica starts with, and how it reaches it."""
        store = self._store
        return store, await store.open_on(placement)

    async def enlist(self, link: Link, placement: Placement, started_with: Store) -> None:
        """A replica has loaded. If the store has changed meanwhile, it follows."""
        async with self._lock:
            self._users = {each: self._users[each] for each in self._links()} | {link: placement}
            if started_with is not self._store:
                if error := await self._switch(link, self._store):
                    raise error
                await self._launcher.close_store(started_with.handle)  # Its start may have opened it again.

    async def set(self, config: StoreConfig | None) -> None:
        async with self._lock:
            unused = new = Store(config)
            try:
                await self._switch_all(new)
                self._store, unused = new, self._store
            finally:
                await self._launcher.close_store(unused.handle)

    async def clear(self) -> None:
        """Every replica is asked: each must forget what it had put, and a `file` store may be its machine's own."""
        async with self._lock:
            if self.config is None:
                raise RequestError("no store is attached")
            await asyncio.gather(*(link.call(ClearStore, _CLEAR_TIMEOUT_S) for link in self._ready_links()))

    def _links(self) -> list[Link]:
        return [link for link in self._users if link.state == "ready"]

    def _ready_links(self) -> list[Link]:
        if not (links := self._links()):
            raise ReplicaError("no replica is ready")
        return links

    async def _switch_all(self, new: Store) -> None:
        links = self._ready_links()
        changed: list[Link] = []
        # One replica goes first, so that a store that does not work is refused without disturbing the others.
        for group in links[:1], links[1:]:
            errors = await asyncio.gather(*(self._switch(link, new) for link in group))
            changed += [link for link, error in zip(group, errors, strict=True) if _may_have_switched(error)]
            if refusal := next(filter(None, errors), None):
                stuck = filter(None, await asyncio.gather(*(self._switch(link, self._store) for link in changed)))
                await asyncio.gather(*map(_reconnected, links))
                warnings = "".join(f"; going back failed on {error}" for error in stuck)
                raise RequestError(f"the store was not changed: {refusal}{warnings}")

    async def _switch(self, link: Link, store: Store) -> SpilloverError | None:
        try:
            config = await store.open_on(self._users[link])
            await link.call(lambda call_id: SetStore(call_id, config), _SET_TIMEOUT_S)
        except SpilloverError as error:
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


def _may_have_switched(error: SpilloverError | None) -> bool:
    return error is None or isinstance(error, NoAnswerError)
