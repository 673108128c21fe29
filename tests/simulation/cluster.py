"""The real routing policy over several real cores, joined by wires that are slow and lose page events.

Routers here do what the real one does with a replica's messages, without its event loop. Each stream is checked
token by token against the fake model, across all the replicas that it visits.
"""

import random
from dataclasses import dataclass, field
from itertools import count

from msgspec import msgpack
from msgspec.structs import replace

from spillover.cluster.router.index import PageIndex
from spillover.cluster.router.routing import Load, Routing
from spillover.hicache.journal import PageEvents
from spillover.workers.messages import Abort, Drain, Generate, Inspect, Outputs, Sampling, Stopped, WatchPages
from tests import commands
from tests.simulation.machine import Faults, Machine, Sabotage, Speeds, Timeline, extend, next_token
from tests.simulation.replica import SimulatedReplica, fingerprints

BEAT_S = 0.5
RESTART_S = 0.3
CONVERGENCE_S = 5.0  # for a heartbeat to show a gap, and for a snapshot to be asked for twice
DRAINING = "draining"


@dataclass(eq=False)
class Stream:
    command: Generate
    fingerprint: int
    sent_at: float
    on_finish: object = None
    tokens: list = field(default_factory=list)
    visits: list = field(default_factory=list)  # the id of each replica that it was sent to
    predicted: object = None  # these three are of its first token
    cached: object = None
    first_token_s: float | None = None
    resumed: list = field(default_factory=list)  # what was cached, each time that it went on from another's tokens
    finish_reason: str | None = None


class Wire:
    """Between one life of a router and one of a replica. In order each way, until it is cut."""

    def __init__(self, cluster, replica_id, hear):
        self.cluster = cluster
        self.id = replica_id
        self.replica = cluster.replicas[replica_id]
        self.asked = set()
        self.is_ready = True
        self.is_watching = self.is_cut = False
        self._hear = hear
        self._busy_until = {"up": 0.0, "down": 0.0}

    def send(self, command):
        def arrive():
            self.is_watching |= isinstance(command, WatchPages)
            if isinstance(command, Generate):
                self.asked.add(command.request_id)
                self.replica.accept(command)
            else:
                self.replica.send(command)

        self._carry("down", arrive)

    def tell(self, event):
        if isinstance(event, Outputs):
            event = Outputs([output for output in event.outputs if output.request_id in self.asked])
        elif isinstance(event, PageEvents) and (not self.is_watching or self.cluster.loses_event()):
            return
        self._carry("up", lambda: self._hear(self, event))

    def _carry(self, way, arrive):
        timeline = self.cluster.timeline
        self._busy_until[way] = max(self._busy_until[way], timeline.now + self.replica.machine.takes(3e-4))
        timeline.at(self._busy_until[way], lambda: None if self.is_cut else arrive())


class SimulatedRouter:
    def __init__(self, cluster, policy):
        self.cluster = cluster
        self.timeline = cluster.timeline
        self.policy = policy
        self.routing = Routing(policy)
        self.wires = {}
        self.parked = []
        self.runs = {}  # request id -> (stream, wire, booking)
        self.num_gaps = 0

    @property
    def info(self):
        return self.cluster.replicas[0].info

    @property
    def unfinished(self):
        return self.parked + [stream for stream, _, _ in self.runs.values()]

    def connect(self, replica_id):
        if replica_id in self.wires:
            self.drop(self.wires[replica_id])
        wire = self.wires[replica_id] = Wire(self.cluster, replica_id, self._hear)
        self.routing.join(replica_id, wire.replica.info, self.cluster.node_of(replica_id))
        if self.routing.wants_pages:
            wire.send(WatchPages())
        self._unpark()

    def drop(self, wire):
        """What is still on the wire is lost."""
        if wire.is_cut:
            return
        wire.is_cut = True
        del self.wires[wire.id]
        for request_id in [request_id for request_id, run in self.runs.items() if run[1] is wire]:
            self.parked.append(self._unbook(request_id))
        self.routing.leave(wire.id)
        self._unpark()

    def restart(self):
        """Its clients lose their streams, and the replicas abort what it had sent."""
        for stream in self.unfinished:
            stream.finish_reason = "abort"
        for wire in self.wires.values():
            wire.is_cut = True
            for request_id in sorted(wire.asked):
                wire.replica.send(Abort(request_id))
        self.routing, self.wires, self.parked, self.runs = Routing(self.policy), {}, [], {}
        for replica_id in self.cluster.serving():
            self.connect(replica_id)

    def submit(self, prompt, max_tokens=1, ignore_eos=True, on_finish=None, **fields):
        sampling = Sampling(max_tokens=max_tokens, seed=0, ignore_eos=ignore_eos)
        command = commands.generate(request_id="", prompt=prompt, sampling=sampling, **fields)
        stream = Stream(command, fingerprints(command, prompt)[-1], self.timeline.now, on_finish)
        self.cluster.streams.append(stream)
        self.parked.append(stream)
        self._unpark()
        return stream

    def generate(self, prompt, max_tokens=1, **fields):
        stream = self.submit(prompt, max_tokens, **fields)
        self.timeline.run_until(lambda: stream.finish_reason)
        return stream

    def cancel(self, stream):
        stream.finish_reason = "abort"
        if stream in self.parked:
            self.parked.remove(stream)
        else:
            request_id = next(request_id for request_id, run in self.runs.items() if run[0] is stream)
            self.runs[request_id][1].send(Abort(request_id))
            self._unbook(request_id)

    def _unpark(self):
        ready = [wire.id for wire in self.wires.values() if wire.is_ready]
        while ready and self.parked:
            stream = self.parked.pop(0)
            command = replace(stream.command, request_id=f"r{next(self.cluster.ids)}", output=list(stream.tokens))
            booking = self.routing.book(command, ready, self.timeline.now)
            stream.visits.append(booking.replica_id)
            self.runs[command.request_id] = stream, self.wires[booking.replica_id], booking
            self.wires[booking.replica_id].send(command)

    def _unbook(self, request_id):
        stream, _, booking = self.runs.pop(request_id)
        self.routing.finish(booking)
        return stream

    def _hear(self, wire, event):
        if isinstance(event, Outputs):
            for output in event.outputs:
                if output.request_id in self.runs:
                    self._deliver(output)
        elif isinstance(event, PageEvents):
            if not self.routing.apply(wire.id, event):
                self.num_gaps += 1
                wire.send(WatchPages())
        elif isinstance(event, Stopped):
            self.drop(wire)
        elif event is DRAINING:
            wire.is_ready = False

    def _deliver(self, output):
        stream, _, booking = self.runs[output.request_id]
        if output.is_non_finite:
            self._unbook(output.request_id).finish_reason = "abort"
            return
        assert output.token == next_token(stream.fingerprint), "a token was lost or repeated"
        if booking.is_queued:
            self.routing.begin(booking)
            stream.resumed += [output.cached] if stream.tokens else []
        if not stream.tokens:
            stream.predicted, stream.cached = booking.predicted, output.cached
            stream.first_token_s = self.timeline.now - stream.sent_at
        stream.tokens.append(output.token)
        stream.fingerprint = extend(stream.fingerprint, output.token)
        if output.finish_reason:
            assert output.finish_reason == "stop" or len(stream.tokens) == stream.command.sampling.max_tokens
            stream.finish_reason = output.finish_reason
            self._unbook(output.request_id)
            if stream.on_finish:
                stream.on_finish(stream)


class SimulatedCluster:
    """A replica that dies or is drained is replaced. `options` are those of each `SimulatedReplica`."""

    def __init__(
        self, *, seed=0, speeds=None, num_replicas=2, num_routers=1, num_nodes=1, policy="cache_aware", **options
    ):
        self.timeline = Timeline()
        self.ids = count()
        self.replicas = {}  # the latest life of each
        self.streams = []
        self.stops = []
        self.event_loss = 0.0
        self.routers = [SimulatedRouter(self, policy) for _ in range(num_routers)]
        self.router = self.routers[0]
        self._seed = seed
        self._rng = random.Random(f"wires/{seed}")
        self._speeds = speeds or Speeds(jitter=False)
        self._num_nodes = num_nodes
        self._options = options
        self._faults = Faults()
        self._stores = {}
        self._draining = set()
        self._witnesses = {}  # by replica id: an index that hears every event at once
        for replica_id in range(num_replicas):
            self.start(replica_id)
        self._beat()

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
        """Without a word. Each router notices in its own time."""
        if self.replicas[replica_id].is_dead:
            return
        self.replicas[replica_id].is_dead = True
        for router in self.routers:
            if wire := router.wires.get(replica_id):
                noticed_at = self.timeline.now + self._rng.choice([0, 0.01, 1.0])
                self.timeline.at(noticed_at, lambda router=router, wire=wire: router.drop(wire))
        self._replace(replica_id, "killed")

    def drain(self, replica_id, timeout_s=5.0):
        if replica_id in self.serving():
            self._draining.add(replica_id)
            self._broadcast(replica_id, DRAINING)
            self.replicas[replica_id].send(Drain(timeout_s))

    def assert_events_are_true(self):
        """With none lost or late, a replica's events add up to exactly what it holds, between any two turns."""
        for replica_id, witness in self._witnesses.items():
            assert _indexed(witness, replica_id) == self.replicas[replica_id].held_keys(), "the events are wrong"

    def settle(self):
        """Runs until all is answered, and checks that every index is right and that nothing has leaked."""
        self.timeline.run_until(
            lambda: not any(each.parked or each.runs for each in self.routers) and self.serving() == list(self.replicas)
        )
        assert all(stream.finish_reason for stream in self.streams)
        self.timeline.run_for(BEAT_S)  # for the last aborts to arrive
        for replica in self.replicas.values():
            replica.settle()
        self.timeline.run_for(CONVERGENCE_S)
        for routing in (router.routing for router in self.routers):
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
            self._replace(replica_id, "drained")
        for router in self.routers:
            if wire := router.wires.get(replica_id):
                wire.tell(event)

    def _replace(self, replica_id, how):
        self.stops.append(how)
        self.timeline.at(self.timeline.now + RESTART_S, lambda: self.start(replica_id))

    def _beat(self):
        for replica in self.replicas.values():
            replica.send(Inspect("beat"))
        self.timeline.at(self.timeline.now + BEAT_S, self._beat)


def _indexed(index, replica_id):
    return set(index.device.keys_of[replica_id]), set(index.pooled.keys_of[replica_id])
