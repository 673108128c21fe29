"""Real router cores over real replica cores, joined by wires that are slow, lose page events and get cut.

`SimulatedRouter` stands in only for the router's event loop. Each stream is checked as its client sees it: token by
token against the fake model, across all the replicas that it visits, and then by how it ends.
"""

import math
import random
from dataclasses import dataclass, field
from itertools import count

from msgspec import msgpack

from spillover.cluster.config import ServerConfig, Timeouts
from spillover.cluster.router.core import SLICE_TOKENS, CrashError, Ended, Migrated, OverloadedError, RouterCore, Send
from spillover.cluster.router.index import PageIndex
from spillover.cluster.router.routing import Load
from spillover.errors import NonFiniteError, ReplicaError, RequestError
from spillover.hicache.journal import PageEvents
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import (
    MAX_PRIORITY,
    Abort,
    ClearStore,
    Drain,
    Generate,
    Inspect,
    Outputs,
    Sampling,
    Stopped,
    WatchPages,
)
from tests import commands
from tests.simulation.machine import Faults, Machine, Sabotage, Speeds, Timeline, extend, next_token
from tests.simulation.replica import SimulatedReplica, fingerprints

HEARTBEAT_S = 0.5
RESTART_S = 0.3
CONVERGENCE_S = 5.0  # for a heartbeat to show a gap, and for a snapshot to be asked for twice
DRAINING = "draining"


@dataclass(eq=False)
class Stream:
    command: Generate  # The fake model ignores the seed, so the seed is the stream's index in `cluster.streams`.
    fingerprint: int
    sent_at: float
    on_finish: object = None
    stop_after: int | None = None  # The router finds a stop string in the text of this many tokens.
    poison: str | None = None  # It kills each replica that gets it: a step "raises", or the process "segfaults".
    tokens: list = field(default_factory=list)
    visits: list = field(default_factory=list)  # the id of each replica that it was sent to
    predicted: object = None  # these three are of its first token
    cached: object = None
    first_token_s: float | None = None
    resumed: list = field(default_factory=list)  # what was cached, each time that it went on from another's tokens
    parked_at: float | None = None  # None while it is on a replica
    num_failures: int = 0  # of the replicas that it was on
    is_on_trial: bool = False  # It was sent as a suspect, and has yet to get two tokens from that replica.
    was_suspect: bool = False
    is_cancelled: bool = False
    is_erased: bool = False
    finish_reason: str | None = None
    error: Exception | None = None
    has_ended: bool = False


@dataclass
class Erased:
    tenant: str


class Wire:
    """Between one router process and one replica process. In order each way, until it is cut."""

    def __init__(self, cluster, replica_id, on_message):
        self.cluster = cluster
        self.id = replica_id
        self.replica = cluster.replicas[replica_id]
        self.asked = set()
        self.is_draining = self.is_silent = self.is_watching = self.is_cut = False
        self._on_message = on_message
        self._busy_until = {"up": 0.0, "down": 0.0}

    def send(self, command):
        def arrive():
            self.is_watching |= isinstance(command, WatchPages)
            if isinstance(command, Generate):
                self.asked.add(command.request_id)
                self.replica.accept(command)
                self.cluster.apply_poison(self, command)
            else:
                self.replica.send(command)

        self._carry("down", arrive)

    def tell(self, event):
        if isinstance(event, Outputs):
            event = Outputs([output for output in event.outputs if output.request_id in self.asked])
        elif isinstance(event, PageEvents) and (not self.is_watching or self.cluster.loses_event()):
            return
        self._carry("up", lambda: self._on_message(self, event))

    def cut(self):
        """What is still on the wire is lost, and the replica aborts the requests that came over it."""
        self.is_cut = True
        for request_id in sorted(self.asked):
            self.replica.send(Abort(request_id))

    def _carry(self, way, arrive):
        timeline = self.cluster.timeline
        self._busy_until[way] = max(self._busy_until[way], timeline.now + self.replica.machine.takes(3e-4))
        timeline.at(self._busy_until[way], lambda: None if self.is_cut else arrive())


class SimulatedRouter:
    def __init__(self, cluster, config, slice_tokens):
        self.cluster = cluster
        self.timeline = cluster.timeline
        self.wires = {}
        self.num_gaps = 0
        self._config = config
        self._new_core = lambda: RouterCore(config, f"router{next(cluster.ids)}", slice_tokens)
        self.core = self._new_core()
        self._alarm = math.inf

    @property
    def info(self):
        return self.cluster.replicas[0].info

    @property
    def routing(self):
        return self.core.routing

    @property
    def unfinished(self):
        return list(self.core.requests)

    def connect(self, replica_id):
        if replica_id in self.wires:
            self.drop(self.wires[replica_id], Stopped("it has left the fleet"))
        wire = self.wires[replica_id] = Wire(self.cluster, replica_id, self._on_message)
        self.core.join(replica_id, wire.replica.info, self.cluster.node_of(replica_id))
        self._after_event()

    def drop(self, wire, stopped):
        if wire.is_cut:
            return
        wire.cut()
        del self.wires[wire.id]
        for stream in self.unfinished:
            if stream.parked_at is None and stream.visits[-1] == wire.id:
                stream.num_failures += not stopped.is_drained
        self.core.leave(wire.id, stopped, self.timeline.now)
        self._after_event()

    def reconnect(self, replica_id):
        """The connection to a healthy replica is lost, and made again."""
        if replica_id in self.cluster.serving():
            self.drop(self.wires[replica_id], Stopped("the connection to it was lost", is_drained=True))
            self.connect(replica_id)

    def silence(self, replica_id, seconds):
        """For a while the replica is too slow with its heartbeats to be sent requests."""

        def set_silent(is_silent):
            wire.is_silent = is_silent
            self._after_event()

        if wire := self.wires.get(replica_id):
            set_silent(True)
            self.timeline.at(self.timeline.now + seconds, lambda: set_silent(False))

    def restart(self):
        """Its clients lose their streams."""
        for stream in self.unfinished:
            stream.finish_reason, stream.has_ended = "abort", True
        for wire in self.wires.values():
            wire.cut()
        self.core, self.wires = self._new_core(), {}
        for replica_id in self.cluster.serving():
            self.connect(replica_id)

    def submit(self, prompt, max_tokens=1, ignore_eos=True, on_finish=None, stop_after=None, poison=None, **fields):
        sampling = Sampling(max_tokens=max_tokens, seed=len(self.cluster.streams), ignore_eos=ignore_eos)
        command, now = commands.generate(request_id="", prompt=prompt, sampling=sampling, **fields), self.timeline.now
        stream = Stream(command, fingerprints(command, prompt)[-1], now, on_finish, stop_after, poison, parked_at=now)
        self.cluster.streams.append(stream)
        try:
            self.core.submit({stream: command}, now)
        except OverloadedError as error:
            assert len(self.unfinished) >= self._config.max_queued_requests, "refused with room to spare"
            stream.finish_reason, stream.error, stream.has_ended = "abort", error, True
        self._after_event()
        return stream

    def generate(self, prompt, max_tokens=1, **fields):
        stream = self.submit(prompt, max_tokens, **fields)
        self.timeline.run_until(lambda: stream.finish_reason)
        return stream

    def cancel(self, *streams):
        for stream in streams:
            stream.is_cancelled = True
        self.core.cancel(streams, "the client left", self.timeline.now)
        self._after_event()

    def _on_message(self, wire, message):
        match message:
            case Outputs(outputs):
                for output in outputs:
                    if attempt := self.core.accept(output):
                        self._deliver(attempt, output)
            case PageEvents():
                self.core.apply_pages(wire.id, message)
                self.num_gaps += bool(self.core.outbox)
            case Erased(tenant):
                for stream in self.unfinished:
                    stream.is_erased |= stream.command.namespace.tenant == tenant
                self.core.erase(tenant)
            case Stopped():
                self.drop(wire, message)
            case _ if message is DRAINING:
                wire.is_draining = True
        self._after_event()

    def _on_alarm(self, alarm):
        if alarm == self._alarm:  # Otherwise an earlier alarm has replaced this one.
            self._alarm = math.inf
            self.core.wake(self.timeline.now)
            self._after_event()

    def _ready(self):
        return [wire.id for wire in self.wires.values() if not (wire.is_draining or wire.is_silent)]

    def _after_event(self):
        self.core.set_ready(self._ready(), len(self.cluster.replicas))
        while self.core.outbox:
            match self.core.outbox.popleft():
                case Send(replica_id, message):
                    if isinstance(message, Generate):
                        self._check_sent(self.cluster.streams[message.sampling.seed], replica_id, message)
                    self.wires[replica_id].send(message)
                case Migrated(stream):
                    stream.parked_at, stream.is_on_trial = self.timeline.now, False
                case Ended(request, _, error):
                    self._end(request.stream, error)
        if (alarm := self.core.alarm) < self._alarm:
            self._alarm = alarm
            self.timeline.at(alarm, lambda: self._on_alarm(alarm))

    def _check_sent(self, stream, replica_id, command):
        assert stream.parked_at is not None, "a request was sent to two replicas at once"
        assert replica_id in self._ready(), "a request was sent to a replica that takes none"
        assert command.no_store or not stream.is_erased, "an erased tenant's request may store pages"
        if command.priority == MAX_PRIORITY:
            assert not any(each.is_on_trial for each in self.unfinished), "two suspects ran at once"
            assert len(self._ready()) >= min(2, len(self.cluster.replicas)), "a suspect ran on the last replica"
            stream.is_on_trial = stream.was_suspect = True
        stream.parked_at = None
        stream.visits.append(replica_id)

    def _deliver(self, attempt, output):
        stream = attempt.request.stream
        assert not stream.finish_reason, "an output came after the last"
        if output.is_non_finite:
            stream.error = NonFiniteError(output.error)
            return
        assert output.token == next_token(stream.fingerprint), "a token was lost or repeated"
        if not stream.tokens:
            stream.predicted, stream.cached = attempt.booking.predicted, output.cached
            stream.first_token_s = self.timeline.now - stream.sent_at
        elif attempt.num_outputs == 1:
            stream.resumed.append(output.cached)
        stream.is_on_trial &= attempt.num_outputs < 2
        stream.tokens.append(output.token)
        stream.fingerprint = extend(stream.fingerprint, output.token)
        stream.finish_reason = "stop" if len(stream.tokens) == stream.stop_after else output.finish_reason
        if stream.finish_reason:
            self.core.stop(stream)

    def _end(self, stream, error):
        assert not stream.has_ended, "a stream ended twice"
        stream.has_ended, stream.error = True, stream.error or error
        match stream.error:
            case None:
                is_whole = stream.finish_reason == "stop" or len(stream.tokens) == stream.command.sampling.max_tokens
                assert is_whole, "a token was lost or repeated"
            case RequestError():
                assert stream.is_cancelled
            case CrashError():
                assert stream.num_failures >= (2 if stream.poison == "raises" else 4), "a request was given up too soon"
            case NonFiniteError():
                pass
            case ReplicaError():
                assert self.timeline.now == stream.parked_at + self._config.timeouts.failover_s, "a wrong deadline"
        if stream.error:
            stream.finish_reason = "abort"
        elif stream.on_finish:
            self.timeline.at(self.timeline.now, lambda: stream.on_finish(stream))


class SimulatedCluster:
    """A replica that dies or is drained is replaced. `options` are those of each `SimulatedReplica`."""

    def __init__(
        self,
        *,
        seed=0,
        speeds=None,
        num_replicas=2,
        num_routers=1,
        num_nodes=1,
        policy="cache_aware",
        max_queued_requests=1024,
        failover_s=300.0,
        slice_tokens=SLICE_TOKENS,
        **options,
    ):
        config = ServerConfig(
            replica=ReplicaConfig(model=""),
            served_model_name="",
            router_policy=policy,
            max_queued_requests=max_queued_requests,
            timeouts=Timeouts(failover_s=failover_s),
        )
        self.timeline = Timeline()
        self.ids = count()
        self.replicas = {}  # the latest process of each
        self.streams = []
        self.stops = []
        self.event_loss = 0.0
        self.routers = [SimulatedRouter(self, config, slice_tokens) for _ in range(num_routers)]
        self.router = self.routers[0]
        self._seed = seed
        self._rng = random.Random(f"wires/{seed}")
        self._speeds = speeds or Speeds(jitter=False)
        self._num_nodes = num_nodes
        self._options = options
        self._faults = Faults()
        self._stores = {}
        self._draining = set()
        self._witnesses = {}  # by replica id: an index that gets every event at once
        for replica_id in range(num_replicas):
            self.start(replica_id)
        self._heartbeat()

    def node_of(self, replica_id):
        return f"node{replica_id % self._num_nodes}"

    def serving(self):
        return [each for each, replica in self.replicas.items() if not replica.is_dead and each not in self._draining]

    def loses_event(self):
        return self._rng.random() < self.event_loss

    def set_faults(self, faults):
        self._faults = faults
        for replica in self.replicas.values():
            replica.machine.faults = faults

    def start(self, replica_id):
        store = self._options.get("store")
        objects = self._stores.setdefault(self.node_of(replica_id) if store and store.is_local else None, {})
        machine = Machine(f"{self._seed}/{next(self.ids)}", self._speeds, Sabotage(), self.timeline, objects)
        machine.faults = self._faults
        replica = self.replicas[replica_id] = SimulatedReplica(machine=machine, **self._options)
        replica.emit = lambda event: self._broadcast(replica_id, event)
        self._witnesses.pop(replica_id, None)
        self._draining.discard(replica_id)
        for router in self.routers:
            router.connect(replica_id)

    def kill(self, replica_id):
        """The replica sends no `Stopped`, so each router notices in its own time."""
        if self.replicas[replica_id].is_dead:
            return
        self.replicas[replica_id].is_dead = True
        for router in self.routers:
            if wire := router.wires.get(replica_id):
                noticed_at = self.timeline.now + self._rng.choice([0, 0.01, 1.0])
                self.timeline.at(noticed_at, lambda router=router, wire=wire: router.drop(wire, Stopped("it is gone")))
        self._replace(replica_id, "killed")

    def drain(self, replica_id, timeout_s=5.0):
        if replica_id in self.serving():
            self._draining.add(replica_id)
            self._broadcast(replica_id, DRAINING)
            self.replicas[replica_id].send(Drain(timeout_s))

    def erase(self, replica_id, tenant):
        if not self.replicas[replica_id].is_dead:
            self._broadcast(replica_id, Erased(tenant))
            self.replicas[replica_id].call(ClearStore, tenant, wait=False)

    def apply_poison(self, wire, command):
        """If the request that has just reached a replica is poison, kills the replica in that poison's way."""
        stream, replica = self.streams[command.sampling.seed], wire.replica
        if not stream.poison or stream.has_ended or replica.is_dead:
            return
        assert stream.num_failures < 4, "a poison request was not given up"
        if stream.poison == "raises":
            replica.is_dead = True
            self._broadcast(wire.id, Stopped("a step failed", suspects=[command.request_id]))
        elif stream.poison == "segfaults":
            self.kill(wire.id)

    def assert_events_are_true(self):
        """With none lost or late, a replica's events add up to exactly what it holds, between any two turns."""
        for replica_id, witness in self._witnesses.items():
            assert _indexed(witness, replica_id) == self.replicas[replica_id].held_keys(), "the events are wrong"

    def settle(self):
        """Runs until all is answered, and checks that every index is right and that nothing has leaked."""
        self.timeline.run_until(
            lambda: not any(each.core.requests for each in self.routers) and self.serving() == list(self.replicas)
        )
        assert all(stream.has_ended for stream in self.streams)
        self.timeline.run_for(HEARTBEAT_S)  # for the last aborts to arrive
        for replica in self.replicas.values():
            replica.settle()
        self.timeline.run_for(CONVERGENCE_S)
        for router in self.routers:
            routing = router.routing
            assert router.core.alarm == math.inf
            assert not routing.index.booked
            for replica_id, replica in self.replicas.items():
                assert routing.loads[replica_id] == Load(), "load is still counted, ours or another router's"
                if routing.wants_pages:
                    assert _indexed(routing.index, replica_id) == replica.held_keys(), "the index did not converge"
            assert len(routing.index.pooled) == len(set().union(*routing.index.pooled.keys_of.values()))

    def _broadcast(self, replica_id, event):
        if isinstance(event, PageEvents):
            event = msgpack.decode(msgpack.encode(event), type=PageEvents)
            if event.is_snapshot and replica_id not in self._witnesses:
                self._witnesses[replica_id] = PageIndex()
                self._witnesses[replica_id].join(replica_id, "")
            assert replica_id not in self._witnesses or self._witnesses[replica_id].apply(replica_id, event)
        elif isinstance(event, Stopped):
            self._replace(replica_id, "drained" if event.is_drained else "failed")
        for router in self.routers:
            if wire := router.wires.get(replica_id):
                wire.tell(event)

    def _replace(self, replica_id, how):
        self.stops.append(how)
        self.timeline.at(self.timeline.now + RESTART_S, lambda: self.start(replica_id))

    def _heartbeat(self):
        for replica in self.replicas.values():
            replica.send(Inspect("heartbeat"))
        self.timeline.at(self.timeline.now + HEARTBEAT_S, self._heartbeat)


def _indexed(index, replica_id):
    return set(index.device.keys_of[replica_id]), set(index.pooled.keys_of[replica_id])
