"""A connection to one life of a replica, from a router or from the fleet. Lives on its owner's event loop.

A link asks for the replica's status every beat, and gives the replica up after too many beats of silence. Beats are
counted, not timed, so a stall of the owner's own loop is never blamed on the replica.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Literal

import zmq

from spillover.cluster.transport import wire
from spillover.errors import ReplicaError
from spillover.workers.messages import (
    ClearStore,
    Flush,
    Inspect,
    Probe,
    ReplicaInfo,
    ReplicaStatus,
    Reply,
    SetStore,
    Stopped,
)

State = Literal["starting", "ready", "draining", "dead"]
MakeCall = Callable[[str], Inspect | Flush | SetStore | ClearStore | Probe]  # from a call id
Listener = Callable[["Link", wire.Up], None]  # its last message is always one `Stopped`

BEAT_S = 0.5
_PATIENCE_WHILE_LOADING = 30  # times the usual: imports and compilers hold the GIL for long
_TURN_S = 0.005  # of the event loop, so that clients and other links get on while a backlog is read


class NoAnswerError(ReplicaError):
    """A call ran out of time. The replica may yet carry it out."""


class Link:
    def __init__(
        self, replica_id: int, address: wire.Address, silence_s: float, listener: Listener, *, rejoins: bool = False
    ) -> None:
        """A replica that forgets us drops our requests, so only an owner that sends none may have a link rejoin."""
        self.id = replica_id
        self.address = address
        self.state: State = "starting"
        self.info: ReplicaInfo | None = None
        self.status: ReplicaStatus | None = None  # from the latest reply
        self.stopped: Stopped | None = None
        self.settled = asyncio.Event()  # no longer starting
        self.dead = asyncio.Event()

        self._listener = listener
        self._silence_s = silence_s
        self._silent_s = 0.0
        self._rejoins = rejoins
        self._is_closing = False
        self._will_receive = False
        self._standing: wire.Up | None = None
        self._calls: dict[str, asyncio.Future[Reply]] = {}
        self._loop = asyncio.get_running_loop()
        self._socket = wire.connect(zmq.Context.instance(), address)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._beat()

    @property
    def is_serving(self) -> bool:
        return self.state in ("ready", "draining")

    @property
    def takes_requests(self) -> bool:
        """Not if it looks lost. Replicas go together with their machine, and a request should not try each in turn."""
        return self.state == "ready" and not self._is_closing and self._silent_s <= self._silence_s / 2

    def send(self, message: wire.Down) -> None:
        if self.state != "dead":
            self._socket.send(wire.encode(message), zmq.DONTWAIT)
            self._receive_soon()  # ZMQ's descriptor signals only changes, and a send may have swallowed one.

    async def call(self, make_call: MakeCall, timeout_s: float) -> ReplicaStatus:
        return (await self.ask(make_call, timeout_s)).status

    async def ask(self, make_call: MakeCall, timeout_s: float) -> Reply:
        """Raises ReplicaError if the replica refuses, dies or does not answer in time."""
        if not self.is_serving:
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
        return reply

    async def refresh(self, timeout_s: float) -> bool:
        """Brings `status` up to date, and says whether the replica answered."""
        try:
            await self.call(Inspect, timeout_s)
        except ReplicaError:
            return False
        return True

    def close(self, stopped: Stopped) -> None:
        """Gives the replica up for dead. The first cause given is the one kept."""
        if self.state == "dead":
            return
        self.state, self.stopped = "dead", stopped
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._fail_calls(ReplicaError(f"replica {self.id} stopped: {stopped.reason}"))
        self.settled.set()
        self.dead.set()
        self._listener(self, stopped)

    def close_after(self, delay_s: float, stopped: Stopped) -> None:
        self._is_closing = True
        self._loop.call_later(delay_s, self.close, stopped)

    def _fail_calls(self, error: ReplicaError) -> None:
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(error)

    def _beat(self) -> None:
        if self.state == "dead":
            return
        limit_s = self._silence_s * (1 if self.is_serving else _PATIENCE_WHILE_LOADING)
        if self._silent_s > limit_s:
            self.close(Stopped(f"it has not answered for {limit_s:g} s"))
            return
        self._silent_s += BEAT_S
        self.send(Inspect(secrets.token_hex(8)) if self.is_serving else wire.Subscribe())
        self._loop.call_later(BEAT_S, self._beat)

    def _receive_soon(self) -> None:
        if not self._will_receive:
            self._will_receive = True
            self._loop.call_soon(self._receive_as_planned)

    def _receive_as_planned(self) -> None:
        self._will_receive = False
        self._receive()

    def _receive(self) -> None:
        until = time.monotonic() + _TURN_S
        try:
            for message in wire.receive_up(self._socket):
                self._take(message)
                if time.monotonic() > until:
                    self._receive_soon()
                    break
        except Exception as error:  # To read on would leave a hole in every stream that had a token in that message.
            self.close(Stopped(f"a message from it could not be handled: {error!r}"))
            raise

    def _take(self, message: wire.Up) -> None:
        self._silent_s = 0.0
        match message:
            case Reply(call_id, status):
                self.status = status
                if (answer := self._calls.get(call_id)) and not answer.done():
                    answer.set_result(message)
                self._listener(self, message)
            case Stopped():
                self.close(message)
            case wire.Forgotten() if self._rejoins:
                self._fail_calls(NoAnswerError(f"the connection to replica {self.id} was lost"))
                self.send(wire.Subscribe())
            case wire.Forgotten():  # The replica is well, so as after a drain, its requests are not to blame.
                self.close(Stopped("the connection to it was lost", is_drained=True))
            case wire.Progress() | wire.Ready() | wire.Draining():
                self._stand(message)
            case _:
                self._listener(self, message)

    def _stand(self, message: wire.Progress | wire.Ready | wire.Draining) -> None:
        if message == self._standing:  # Each beat's `Subscribe` is answered.
            return
        self._standing = message
        if isinstance(message, wire.Ready):
            self.state, self.info = "ready", message.info
        elif isinstance(message, wire.Draining):
            self.state = "draining"
        if self.is_serving:
            self.settled.set()
        self._listener(self, message)
