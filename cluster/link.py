"""A router's connection to one replica, and what it knows of that replica. Lives on the router's event loop."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Literal, Protocol

import zmq

from spillover.cluster import wire
from spillover.cluster.routing import Load
from spillover.errors import ReplicaError
from spillover.workers.messages import (
    ClearStore,
    Flush,
    Inspect,
    Output,
    Outputs,
    ReplicaInfo,
    ReplicaStatus,
    Reply,
    SetStore,
    Stopped,
)

State = Literal["starting", "ready", "dead"]
MakeCall = Callable[[str], Inspect | Flush | SetStore | ClearStore]  # from a call id


class NoAnswerError(ReplicaError):
    """A call ran out of time. The replica may yet carry it out."""


class Listener(Protocol):
    def on_progress(self, link: "Link", text: str) -> None: ...
    def on_outputs(self, link: "Link", outputs: list[Output]) -> None: ...
    def on_death(self, link: "Link") -> None: ...


class Link:
    def __init__(self, replica_id: int, address: wire.Address, listener: Listener) -> None:
        self.id = replica_id
        self.node = address.node
        self.state: State = "starting"
        self.info: ReplicaInfo | None = None
        self.status: ReplicaStatus | None = None  # from the latest reply
        self.cause_of_death: str | None = None
        self.is_misconfigured = False
        self.load = Load()
        self.settled = asyncio.Event()  # no longer starting
        self.dead = asyncio.Event()

        self._listener = listener
        self._calls: dict[str, asyncio.Future[Reply]] = {}
        self._loop = asyncio.get_running_loop()
        self._socket = wire.connect(zmq.Context.instance(), address)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self.send(wire.Subscribe())

    def send(self, message: wire.Down) -> None:
        if self.state != "dead":
            self._socket.send(wire.encode(message), zmq.DONTWAIT)
            # ZMQ's descriptor signals only changes, and a send may have swallowed one.
            self._loop.call_soon(self._receive)

    async def call(self, make_call: MakeCall, timeout_s: float) -> ReplicaStatus:
        """Raises ReplicaError if the replica refuses, dies or does not answer in time."""
        if self.state != "ready":
            raise ReplicaError(f"replica {self.id} is {self.state}")
        call_id = secrets.token_hex(8)
        answer = self._calls[call_id] = asyncio.Future[Reply]()
        try:
            self.send(make_call(call_id))
            reply = await asyncio.wait_for(answer, timeout_s)
        except TimeoutError:
            raise NoAnswerError(f"replica {self.id} did not answer within {timeout_s:g} s") from None
        finally:
            del self._calls[call_id]
        if reply.error is not None:
            raise ReplicaError(f"replica {self.id}: {reply.error}")
        return reply.status

    async def refresh(self, timeout_s: float) -> bool:
        """Brings `status` up to date, and says whether the replica answered."""
        try:
            await self.call(Inspect, timeout_s)
        except ReplicaError:
            return False
        return True

    def close(self, cause: str) -> None:
        """Gives the replica up for dead. The first cause given is the one kept."""
        if self.state == "dead":
            return
        self.state, self.cause_of_death = "dead", cause
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(self.death())
        self.settled.set()
        self.dead.set()
        self._listener.on_death(self)

    def death(self) -> ReplicaError:
        return ReplicaError(f"replica {self.id} stopped: {self.cause_of_death}")

    def _receive(self) -> None:
        for message in wire.receive_up(self._socket):
            match message:
                case Outputs(outputs):
                    self._listener.on_outputs(self, outputs)
                case Reply(call_id, status):
                    self.status = status
                    if (answer := self._calls.get(call_id)) and not answer.done():
                        answer.set_result(message)
                case wire.Progress(text):
                    self._listener.on_progress(self, text)
                case wire.Ready(info):
                    self.state, self.info = "ready", info
                    self.settled.set()
                case Stopped(reason, is_config_error):
                    self.is_misconfigured = is_config_error
                    self.close(reason)
