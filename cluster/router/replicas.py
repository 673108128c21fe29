"""A router's view of the fleet: the latest roster, and a link of its own to each replica that serves.

The links decide what is sent where. A router that cannot reach the fleet keeps the replicas that it has, and one that
loses a replica that the fleet still lists connects to it again.
"""

import asyncio
import time

from msgspec.structs import replace

from spillover.cluster.fleet.roster import Control, Member, Roster
from spillover.cluster.telemetry.store_history import StoreHistory
from spillover.cluster.transport import wire
from spillover.cluster.transport.link import Link, Listener, State
from spillover.errors import SpilloverError
from spillover.workers.messages import ReplicaInfo, Reply, Stopped

_RETRY_S = 1.0
_LAST_WORDS_S = 0.1  # The roster may overtake a replica's last tokens, and its account of why it stopped.


class Replicas:
    def __init__(self, control: Control, silence_s: float, listener: Listener) -> None:
        self.roster = Roster(version=-1, count=0, members=[], info=None, store=None)
        self.links: dict[int, Link] = {}  # none is dead
        self.store_history = StoreHistory()
        self._control = control
        self._silence_s = silence_s
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._follower = asyncio.create_task(self._follow())

    async def started(self) -> ReplicaInfo:
        """Waits until the fleet has started, and its replicas have had a moment to answer us."""
        while self.roster.info is None:
            await asyncio.sleep(0.01)
        if settling := [asyncio.create_task(link.settled.wait()) for link in self.links.values()]:
            for late in (await asyncio.wait(settling, timeout=self._silence_s))[1]:
                late.cancel()
        return self.roster.info

    def ready(self) -> list[Link]:
        return [link for link in self.links.values() if link.state == "ready"]

    def candidates(self) -> list[int]:
        """The replicas that a request may be sent to."""
        return [link.id for link in self.links.values() if link.takes_requests]

    def state(self, member: Member) -> State:
        if link := self.links.get(member.id):
            return link.state
        return "starting" if member.state == "starting" else "dead"

    async def refresh(self, timeout_s: float) -> set[int]:
        """Updates each link's status. Returns the ids of the replicas that answered."""
        links = list(self.links.values())
        answers = await asyncio.gather(*(link.refresh(timeout_s) for link in links))
        return {link.id for link, answered in zip(links, answers, strict=True) if answered}

    async def catch_up(self) -> None:
        """For whoever has just changed the fleet, and should see the change."""
        self._adopt(await self._control.roster(-1))

    def close(self) -> None:
        self._follower.cancel()
        self.roster = replace(self.roster, count=0, members=[])
        for link in list(self.links.values()):
            link.close(Stopped("the server is shutting down"))

    async def _follow(self) -> None:
        while True:
            try:
                self._adopt(await self._control.roster(self.roster.version))
            except SpilloverError:
                await asyncio.sleep(_RETRY_S)

    def _adopt(self, roster: Roster) -> None:
        if roster.version <= self.roster.version:
            return
        known = {each.id: each.num_failures for each in self.roster.members}
        errors = {each.id: each.error for each in roster.members if each.num_failures > known.get(each.id, 0)}
        if roster.store != self.roster.store:
            self.store_history.last_error = None
        self.roster = roster
        serving = {each.id: each.address for each in roster.members if each.state in ("ready", "draining")}
        for link in self.links.values():
            if serving.get(link.id) != link.address:
                link.close_after(_LAST_WORDS_S, Stopped(errors.get(link.id) or "it has left the fleet"))
        self._connect()

    def _connect(self) -> None:
        for member in self.roster.members:
            if member.state == "ready" and member.address and member.id not in self.links:
                self.links[member.id] = Link(member.id, member.address, self._silence_s, self._hear)

    def _hear(self, link: Link, message: wire.Up) -> None:
        if isinstance(message, Stopped):
            del self.links[link.id]
            self._loop.call_later(_RETRY_S, self._connect)
        elif isinstance(message, Reply) and link.info:
            self.store_history.note(link.id, (link.address.node, *link.info.pids), message.status.cache, time.time())
        self._listener(link, message)
