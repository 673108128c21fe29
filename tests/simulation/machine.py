"""Fake ranks and a fake store, under a fake clock. A rank's steps are in runners.py.

Everything takes a random time, and touches memory at the worst moment that its contract allows.
"""

import heapq
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from spillover.hicache.transfers import Clear, Connect, Copy, Digest, Done, Fetch, Keep, Lookup, Put
from spillover.storage_backends.interface import HoldTerms
from spillover.workers.plans import DraftPlan, StepMasks, StepPlan
from tests.simulation.adapters import FakeAdapters
from tests.simulation.groups import FakeGroups, holder_of
from tests.simulation.model import JUNK, NUM_LAYERS, SPOILT
from tests.simulation.runners import FakeDraftRunner, FakeRunner

MAX_EVENTS = 500_000


def digest_of(layers):
    return hash(tuple(map(tuple, layers)))


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = count()

    def at(self, moment, action):
        heapq.heappush(self._events, (max(moment, self.now), next(self._order), action))

    def step(self):
        """Runs the next event. False if there is none."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        return True

    def run_until(self, condition):
        for _ in range(MAX_EVENTS):
            if condition():
                return
            assert self.step(), "stuck: nothing is left to happen"
        raise AssertionError("no progress")

    def run_for(self, seconds):
        end = self.now + seconds
        self.at(end, lambda: None)
        self.run_until(lambda: self.now >= end)


@dataclass
class Speeds:
    """Typical seconds. Each use is drawn around them, with a long tail."""

    step: float = 0.005
    token: float = 0.0005
    draft_model: float = 0.1  # its share of the model's time
    copy: float = 0.002
    store_call: float = 0.002
    store_page: float = 0.0002
    lookup_page: float = 0.0
    mask: float = 0.001
    adapter_read: float = 0.01
    jitter: bool = True


@dataclass
class Faults:
    """Chances, for each call by each rank, or for each chunk."""

    error: float = 0.0
    hang: float = 0.0
    withhold: float = 0.0
    damage: float = 0.0
    partial_put: float = 0.0
    spoilt: float = 0.0
    non_finite: float = 0.0
    bad_adapter_read: float = 0.0
    down: bool = False


@dataclass
class Sabotage:
    """Safeguards to remove, to show that the simulator notices."""

    layer_wait: bool = False
    checksum: bool = False
    finite_check: bool = False
    zeroing: bool = False


class Machine:
    """One replica's. Those of a cluster share a timeline, and perhaps a store."""

    def __init__(self, seed, speeds, sabotage, timeline=None, objects=None):
        self.timeline = timeline or Timeline()
        self.rng = random.Random(f"machine/{seed}")
        self.speeds = speeds
        self.sabotage = sabotage
        self.faults = Faults()
        self.objects = {} if objects is None else objects  # the store: (tenant, name, head) -> (layers, is_intact)
        self.hold_terms = HoldTerms()  # None for a store that cannot be steered
        self.held_until = {}  # by (tenant, name), for the pages that the store had when it was asked to hold them
        self.first_chunks = {}  # (step, row) -> the command, and the `fingerprints` of the tokens that were cached
        self.span_tails = {}  # by name, the fingerprints of its tokens
        self.non_finite_rows = defaultdict(list)  # by step; one list for all ranks, as their hidden states are summed
        self.masks = {}  # by step, once they have been sent
        self.drafted_for = {}  # (step, row) -> the command, and its tokens when the draft model was asked
        self.draft_draws = {}  # by step, row and position; all ranks share them, as the accuracy may change meanwhile
        self.draft_accuracy = 0.7
        self.draft_knows = False  # The draft model is unsure of the tokens that it gets wrong.
        self.num_tokens_computed = self.num_late_masks = self.num_stale_chunks = 0

    def takes(self, seconds):
        return seconds * self.rng.lognormvariate(0, 1.2) if self.speeds.jitter else seconds

    def happens(self, chance):
        return self.rng.random() < chance


class FakeRank:
    def __init__(self, machine, rank, share, host, page_size, layout, deliver):
        self.machine = machine
        self.timeline = machine.timeline
        self.rank = rank
        self.share = share
        self.head = share.head
        self.page_size = page_size
        self.deliver = deliver
        self.device = [{} for _ in range(NUM_LAYERS)]  # page -> slots
        self.host = host  # page -> layers; one for all the holders of a head
        self.adapters = FakeAdapters(machine, deliver)
        self.groups = FakeGroups(self, layout)
        self.runner = FakeRunner(self)
        self.draft_runner = FakeDraftRunner(self)
        self.busy_until = {"step": 0.0, "load": 0.0, "offload": 0.0}
        self.layers_loaded_at = {}
        self.calls = set()  # that the sidecar has yet to answer
        self.is_connected = False

    def send(self, message):
        if isinstance(message, DraftPlan):
            self._draft(message)
        elif isinstance(message, StepPlan):
            self._step(message)
        elif isinstance(message, StepMasks):
            self.runner.take_masks()
        elif isinstance(message, Copy):
            self._copy(message)
        elif isinstance(message, Digest):
            self._digest(message)
        elif isinstance(message, Connect):
            self._connect(message)
        else:
            self._call(message)

    def _layer_times(self, lane, seconds, not_before=(0.0,) * NUM_LAYERS):
        moment, moments = max(self.timeline.now, self.busy_until[lane]), []
        for earliest in not_before:
            moment = max(moment, earliest) + self.machine.takes(seconds / NUM_LAYERS)
            moments.append(moment)
        self.busy_until[lane] = moment
        return moments

    def _step(self, plan):
        speeds, gate = self.machine.speeds, (0.0,) * NUM_LAYERS
        if plan.load_id and not self.machine.sabotage.layer_wait:
            gate = self.layers_loaded_at[plan.load_id]
        num_tokens = sum(len(chunk.tokens) + len(chunk.draft) for chunk in plan.chunks)
        self.machine.num_tokens_computed += num_tokens if self.rank == 0 else 0
        moments = self._layer_times("step", speeds.step + speeds.token * num_tokens, gate)
        for layer, moment in enumerate(moments):
            self.timeline.at(moment, lambda layer=layer: self.runner.run_layer(plan, layer))

    def _draft(self, plan):
        speeds, num_tokens = self.machine.speeds, plan.num_tokens
        seconds = speeds.draft_model * (speeds.step + speeds.token * num_tokens)
        self.timeline.at(self._layer_times("step", seconds)[-1], lambda: self.draft_runner.run(plan))

    def slots(self, layer, page):
        return self.device[layer].setdefault(page, [JUNK] * self.page_size)

    def _junk(self, slot=JUNK):
        return [[slot] * self.page_size for _ in range(NUM_LAYERS)]

    def _copy(self, copy):
        moments = self._layer_times("offload" if copy.kind == "offload" else "load", self.machine.speeds.copy)
        self.layers_loaded_at[copy.id] = moments
        for layer, moment in enumerate(moments):
            self.timeline.at(moment, lambda layer=layer: self._copy_layer(copy, layer))
        reported_at = moments[-1] + self.machine.takes(self.machine.speeds.copy / 10)
        self.timeline.at(reported_at, lambda: self.deliver(Done(copy.id, len(copy.sources))))

    def _copy_layer(self, copy, layer):
        for index, (source, target) in enumerate(zip(copy.sources, copy.targets, strict=True)):
            if copy.kind == "offload":
                part = copy.state_parts.get(index)
                if self.share.offloads(target) if part is None else holder_of(part, self.share) == self.share.holder:
                    self.host.setdefault(target, self._junk())[layer] = list(self.slots(layer, source))
            elif copy.kind == "load":
                self.device[layer][target] = list(self.host.get(source, self._junk())[layer])
            else:
                self.device[layer][target] = list(self.slots(layer, source))

    def _digest(self, digest):
        def finish():
            pages = ([self.slots(layer, page) for layer in range(NUM_LAYERS)] for page in digest.pages)
            others = {at for at, part in digest.state_parts.items() if holder_of(part, self.share) != self.share.holder}
            digests = [[0 if at in others else digest_of(layers)] for at, layers in enumerate(pages)]
            self.deliver(Done(digest.id, digests=digests))

        self.timeline.at(self._layer_times("offload", self.machine.speeds.copy)[-1], finish)

    def _kill_sidecar(self, failure):
        self.is_connected = False
        for call_id in sorted(self.calls):
            self.deliver(Done(call_id, 0, failure, failure))
        self.calls.clear()

    def _connect(self, connect):
        self._kill_sidecar("superseded")
        self.calls.add(connect.id)

        def finish():
            if connect.id in self.calls:
                self.calls.remove(connect.id)
                fails = connect.store and (self.machine.faults.down or self.machine.happens(self.machine.faults.error))
                self.is_connected = not fails and connect.store is not None
                self.timeout_s = connect.store.tuning.timeout_s if connect.store else None
                self.deliver(Done(connect.id, 0, "error" if fails else None))

        self.timeline.at(self.timeline.now + self.machine.takes(0.01), finish)

    def _call(self, call):
        if not self.is_connected:
            self.deliver(Done(call.id, 0, "crashed"))
            return
        machine = self.machine
        self.calls.add(call.id)
        each_s = machine.speeds.lookup_page if isinstance(call, Lookup) else machine.speeds.store_page
        seconds = machine.takes(machine.speeds.store_call + each_s * len(getattr(call, "names", ())))
        hangs = machine.happens(machine.faults.hang) or seconds > self.timeout_s

        def finish():
            if call.id not in self.calls:
                return
            if isinstance(call, Fetch):  # Whatever its outcome, a fetch may have written to all of its pages.
                pages = zip(call.names, call.host_pages, strict=True)
                self.host.update({page: self._junk() for name, page in pages if self.share.stores(name)})
            if hangs:
                self._kill_sidecar("timeout")
            else:
                self.calls.remove(call.id)
                fails = machine.faults.down or machine.happens(machine.faults.error)
                self.deliver(Done(call.id, 0, "error") if fails else self._answer(call))

        self.timeline.at(self.timeline.now + (self.timeout_s if hangs else seconds), finish)

    def _object_to_put(self, put, index):
        layers, size = self.host.get(put.host_pages[index], self._junk()), self.page_size
        num_tokens = size if self.machine.sabotage.zeroing else put.tail_tokens.get(index, size)
        for slots in layers:
            slots[num_tokens:] = [0] * (size - num_tokens)
            if tail := self.machine.span_tails.get(put.names[index]):
                assert not any(slots[len(tail) :]), "a tail was put with other KV behind it"
                assert SPOILT in slots or [slot - self.head for slot in slots[: len(tail)]] == tail, "a wrong tail"
        return [list(slots) for slots in layers]

    def _answer(self, call):
        machine = self.machine
        if isinstance(call, Clear):
            for key in [key for key in machine.objects if call.tenant in (None, key[0])]:
                del machine.objects[key]
            return Done(call.id)
        if isinstance(call, Keep):
            if self.rank:
                return Done(call.id)
            for page in ((call.tenant, name) for name in call.names if (call.tenant, name, 0) in machine.objects):
                machine.held_until[page] = max(machine.held_until.get(page, 0), self.timeline.now + call.ttl_s)
            return Done(call.id, hold_terms=machine.hold_terms)
        if isinstance(call, Lookup) and call.is_scan:
            ours = ((index, name) for index, name in enumerate(call.names) if self.share.stores(name))
            return Done(
                call.id, absent={i for i, name in ours if (call.tenant, name, self.head) not in machine.objects}
            )
        for index, name in enumerate(call.names):
            key = (call.tenants[index] if isinstance(call, Put) else call.tenant, name, self.head)
            if not self.share.stores(name):
                continue
            if isinstance(call, Put):
                if machine.happens(machine.faults.partial_put):
                    return Done(call.id, index, "full")
                layers = self._object_to_put(call, index)
                if call.overwrite or key not in machine.objects:
                    machine.objects[key] = (layers, True)
            elif key not in machine.objects:
                return Done(call.id, index)
            elif not isinstance(call, Lookup):
                if machine.happens(machine.faults.withhold):
                    return Done(call.id, index)
                if machine.happens(machine.faults.damage):
                    machine.objects[key] = (self._junk(), False)
                elif machine.faults.spoilt and machine.happens(machine.faults.spoilt):
                    machine.objects[key] = (self._junk(SPOILT), True)
                layers, is_intact = machine.objects[key]
                if not is_intact and not machine.sabotage.checksum:
                    return Done(call.id, index, "damaged")
                self.host[call.host_pages[index]] = [list(layer) for layer in layers]
        return Done(call.id, len(call.names))
