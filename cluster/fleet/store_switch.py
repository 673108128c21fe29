"""Owns which store the replicas use, and changes or clears it while they serve.

Either all replicas change store or none does. A clear succeeds only when no replica could still put an old page back.
"""

import asyncio
import logging
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from spillover.cluster.fleet.launcher import Launcher, Placement
from spillover.cluster.fleet.roster import Cleared
from spillover.cluster.transport.link import Link, NoAnswerError
from spillover.errors import ReplicaError, RequestError, SpilloverError
from spillover.hicache.config import StoreConfig
from spillover.workers.messages import ClearStore, Reply, SetStore

_SET_TIMEOUT_S = 120.0
_CLEAR_TIMEOUT_S = 600.0
_RECONNECT_TIMEOUT_S = 10.0

logger = logging.getLogger("spillover")


@dataclass(frozen=True)
class Store:
    config: StoreConfig | None  # as the user gave it
    handle: str = field(default_factory=lambda: secrets.token_hex(8))  # names its services on each machine

    async def open_on(self, placement: Placement) -> StoreConfig | None:
        """Returns the config with which a replica on `placement` reaches the store."""
        return await placement.open_store(self.handle, self.config) if self.config else None


@dataclass(frozen=True)
class _Replica:
    placement: Placement
    gone: asyncio.Event = field(default_factory=asyncio.Event)  # set once its processes can put no more


class StoreSwitch:
    def __init__(self, launcher: Launcher, config: StoreConfig | None) -> None:
        self._launcher = launcher
        self.current = Store(config)
        self._replicas: dict[Link, _Replica] = {}
        self._nodes = set[str]()  # the machines whose replicas have used this store
        self._lock = asyncio.Lock()

    async def register(self, link: Link, placement: Placement, started_with: Store) -> None:
        """Adds a replica that has loaded, and switches it if the store changed while it was loading."""
        async with self._lock:
            self._replicas[link] = _Replica(placement)
            self._nodes.add(link.address.node)
            if started_with is not self.current:
                if error := await self._switch(link, self.current):
                    raise error
                await self._launcher.close_store(started_with.handle)  # The replica may have reopened the old one.

    def unregister(self, link: Link) -> None:
        """Removes a replica whose processes have ended."""
        if replica := self._replicas.pop(link, None):
            replica.gone.set()

    async def set(self, config: StoreConfig | None) -> None:
        async with self._lock:
            # A replica that is draining cannot change, and is still putting its pages in the old store.
            await asyncio.gather(*(each.gone.wait() for link, each in self._replicas.items() if link.state != "ready"))
            unused = new = Store(config)
            try:
                await self._switch_all(new)
                self.current, unused = new, self.current
                logger.debug("%d replicas use the store %s", len(self._replicas), config.backend if config else "none")
                self._nodes = {link.address.node for link in self._replicas}
            finally:
                await self._launcher.close_store(unused.handle)

    async def clear(self, tenant: str | None, every_model: bool, live_nodes: Collection[str]) -> Cleared:
        """`live_nodes` are the machines that have a replica, in any state.

        Every replica clears: each must forget what it has put, and a `file` store may be local to its machine.
        """
        async with self._lock:
            if self.current.config is None and tenant is None:
                raise RequestError("no store is attached")
            # One replica may still put or fetch a page after another has cleared. Once all have answered, none holds
            # an old page that it could put, so a second round leaves none anywhere.
            rounds = [await self._clear_all(tenant, every_model) for _ in range(2 if len(self._replicas) > 1 else 1)]
            replies = [reply for each in rounds for reply in each.values()]
            notes = [*sorted({reply.note for reply in replies} - {""}), *self._missed(rounds[-1], live_nodes)]
            num_erased = sum(reply.num_erased for reply in replies)
            if tenant is not None and not num_erased:
                notes.append("no page of this tenant was in any pool; if you expected some, check its spelling")
            return Cleared(num_erased, notes)

    def _missed(self, answered: Iterable[Link], live_nodes: Collection[str]) -> Iterator[str]:
        """Yields a note for each store that the clear did not reach. Raises if a retry could reach it."""
        if (config := self.current.config) is None:
            yield "no store is attached, so only the pools were erased"
        elif config.is_local:
            for node in sorted(self._nodes - {link.address.node for link in answered}):
                missed = f"the {config.backend} store on {node} was not cleared"
                if node in live_nodes:
                    raise ReplicaError(f"{missed}, since no replica there is ready; try again")
                yield f"{missed}, since that machine no longer runs a replica"

    async def _clear_all(self, tenant: str | None, every_model: bool) -> dict[Link, Reply]:
        """Raises only once every replica has done what it can."""

        async def clear(link: Link, replica: _Replica) -> Reply | None:
            try:
                return await link.ask(lambda call_id: ClearStore(call_id, tenant, every_model), _CLEAR_TIMEOUT_S)
            except ReplicaError:
                if not (link.stopped and link.stopped.is_drained):
                    raise
            await replica.gone.wait()  # It finished its drain first, and its pools end with it.
            return None

        replicas, replies = dict(self._replicas), {}
        answers = await asyncio.gather(*map(clear, replicas, replicas.values()), return_exceptions=True)
        for link, answer in zip(replicas, answers, strict=True):
            if isinstance(answer, BaseException):
                raise ReplicaError(f"the clear is incomplete, so try again: {answer}") from answer
            if answer is not None:
                replies[link] = answer
        if not replies:
            raise ReplicaError("no replica is ready")
        return replies

    async def _switch_all(self, new: Store) -> None:
        if not (links := [link for link in self._replicas if link.state == "ready"]):
            raise ReplicaError("no replica is ready")
        changed: list[Link] = []
        # One replica goes first, so that a store that does not work is refused without disturbing the others.
        for group in links[:1], links[1:]:
            errors = await asyncio.gather(*(self._switch(link, new) for link in group))
            changed += [link for link, error in zip(group, errors, strict=True) if _may_have_switched(error)]
            if refusal := next(filter(None, errors), None):
                stuck = filter(None, await asyncio.gather(*(self._switch(link, self.current) for link in changed)))
                await asyncio.gather(*map(_reconnected, links))
                warnings = "".join(f"; going back failed on {error}" for error in stuck)
                raise RequestError(f"the store was not changed: {refusal}{warnings}")

    async def _switch(self, link: Link, store: Store) -> SpilloverError | None:
        try:
            config = await store.open_on(self._replicas[link].placement)
            await link.ask(lambda call_id: SetStore(call_id, config), _SET_TIMEOUT_S)
        except SpilloverError as error:
            return error
        return None


async def _reconnected(link: Link) -> None:
    """After a failed change, waits for the replica to reconnect to the old store, so that the caller finds it up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RECONNECT_TIMEOUT_S):
            while await link.refresh(_RECONNECT_TIMEOUT_S) and link.status:
                if link.status.cache.store is None or link.status.cache.store.up:
                    return
                await asyncio.sleep(0.05)


def _may_have_switched(error: SpilloverError | None) -> bool:
    return error is None or isinstance(error, NoAnswerError)
