"""Replays a trace at its own arrival times through the real routing and each replica's real `Core`.

The ranks compute nothing, and only take time. In a miniature, one step of decodes stands for several real steps. When
anything else could be scheduled, that step is cut short at the end of the next real step, so a new request waits no
longer than it really would. A request gets an end token once it has had all its real steps.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count

from msgspec.structs import replace

from spillover.cluster.router.routing import Booking
from spillover.hicache.journal import PageEvents
from spillover.hicache.transfers import Connect, Copy, Done, Fetch, Put, Transfer
from spillover.plan.costs import Costs
from spillover.plan.miniature import Deployment, Miniature, Outcome, pick_scale
from spillover.plan.trace import Trace, TraceRequest
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Command, Output, Outputs, TurnEnded, WatchPages
from spillover.workers.plans import Chunk, StepDone, StepPlan
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.step import SchedulerLimits

_END_TOKEN = (1 << 31) - 1


@dataclass(slots=True)
class _Run:
    request: TraceRequest
    booking: Booking
    num_prompt: int  # tokens of the miniature
    num_sampled: int = 0  # real tokens


@dataclass(eq=False, slots=True)
class _Step:
    plan: StepPlan
    started_at: float
    duration_s: float  # of each real step that it stands for
    num_repeats: int


class _Cluster:
    """Plays the router, and keeps the simulated time."""

    def __init__(
        self, trace: Trace, deployment: Deployment, costs: Costs, scale: int, on_progress: Callable[[int], None]
    ) -> None:
        self.miniature = Miniature(trace, deployment, costs.kv_bytes, costs.layout, scale)
        self.costs = costs
        self.now = 0.0
        self.runs: dict[int, _Run] = {}  # by place in the trace
        self._trace = trace
        self._outcome = Outcome()
        self._on_progress = on_progress
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._replicas = [_Replica(replica_id, self) for replica_id in self.miniature.replica_ids]

    def run(self) -> Outcome:
        for index, request in enumerate(self._trace.requests):
            self._advance(request.arrival_s)
            self.now = request.arrival_s
            if self.miniature.fits(request):
                self._send(index, request)
            else:
                self._outcome.num_refused += 1
        self._advance(math.inf)
        assert not any(load.requests for load in self.miniature.routing.loads.values()), "the replay has stalled"
        return self._outcome

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heappush(self._agenda, (moment, next(self._order), action))

    def hear(self, output: Output) -> None:
        assert output.error is None, output.error
        run, routing = self.runs[int(output.request_id)], self.miniature.routing
        if output.cached is not None:
            routing.begin(run.booking)
            self._outcome.count(output.cached, self.miniature.scale)
            self._outcome.first_token_s.append(self.now - run.request.arrival_s + self.costs.request_s)
            self._on_progress(len(self._outcome.first_token_s) + self._outcome.num_refused)
        if output.finish_reason:
            routing.finish(run.booking)
            if ending := run.request.ending:
                replica = self._replicas[run.booking.replica_id]
                self.at(self.now, partial(replica.tell, TurnEnded(output.request_id, ending)))

    def _advance(self, until: float) -> None:
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action = heappop(self._agenda)
            action()

    def _send(self, index: int, request: TraceRequest) -> None:
        miniature, command = self.miniature, self.miniature.command(index)
        booking = miniature.routing.book(command, miniature.replica_ids, self.now)
        self.runs[index] = _Run(request, booking, len(command.prompt))
        most = min(request.output_length, miniature.max_output(len(command.prompt)))
        self._replicas[booking.replica_id].tell(replace(command, sampling=replace(command.sampling, max_tokens=most)))


class _Replica:
    def __init__(self, replica_id: int, cluster: _Cluster) -> None:
        miniature, costs = cluster.miniature, cluster.costs
        self._id = replica_id
        self._cluster = cluster
        self._miniature = miniature
        self._costs = costs
        step_tokens = costs.step_tokens // miniature.scale
        limits = SchedulerLimits(step_tokens, costs.running_requests, ReplicaConfig(model="").plans_in_flight)
        self._core = Core(miniature.cache, miniature.info, limits, frozenset([_END_TOKEN]))
        self._alarm = math.inf
        self._plans: deque[StepPlan] = deque()
        self._step: _Step | None = None
        self._lanes: dict[str, float] = {}  # by kind of transfer: when the queued ones will have finished
        self._loads: dict[int, float] = {}  # by id: when each load under way will end
        self._turn([WatchPages()] if miniature.routing.wants_pages else [])

    def tell(self, message: Command | Done | None) -> None:
        """Gives the core a turn. With None, the turn is for its alarm."""
        self._turn([] if message is None else [message])
        step = self._step
        # The message can change the next plan only if some request is not in the running step.
        if step and step.num_repeats > 1 and len(self._core.scheduler.requests) > len(step.plan.chunks):
            num_begun = int((self._cluster.now - step.started_at) / step.duration_s) + 1
            if num_begun < step.num_repeats:
                self._run(_Step(step.plan, step.started_at, step.duration_s, num_begun))

    def _turn(self, inbox: list[Command | StepDone | Done]) -> None:
        cluster = self._cluster
        turn = self._core.turn(cluster.now, [*inbox])
        for work in turn.to_ranks:
            if isinstance(work, StepPlan):
                self._plans.append(work)
            else:
                self._start_transfer(work)
        for event in turn.events:
            if isinstance(event, PageEvents):
                self._miniature.routing.apply(self._id, event)
            elif isinstance(event, Outputs):
                for output in event.outputs:
                    cluster.hear(output)
        if turn.alarm < self._alarm:
            self._alarm = turn.alarm
            cluster.at(turn.alarm, self._ring)
        if self._step is None and self._plans:
            self._start_step(self._plans.popleft())

    def _ring(self) -> None:
        if self._cluster.now >= self._alarm:
            self._alarm = math.inf
            self.tell(None)

    def _start_transfer(self, transfer: Transfer) -> None:
        costs, ends_at = self._costs, self._cluster.now
        if isinstance(transfer, Copy):
            lane, num_pages = "offload" if transfer.kind == "offload" else "load", len(transfer.sources)
            ends_at = self._occupy(lane, num_pages * (transfer.kind != "clone"), costs.host_bytes_per_s)
            if lane == "load":
                self._loads[transfer.id] = ends_at
        elif isinstance(transfer, Fetch | Put):
            ends_at = self._occupy(type(transfer).__name__, len(transfer.names), costs.store_bytes_per_s)
            ends_at += costs.store_call_s
        elif not isinstance(transfer, Connect):  # A server has connected to its store before it takes requests.
            ends_at += costs.store_call_s
        self._cluster.at(ends_at, partial(self._end_transfer, transfer))

    def _occupy(self, lane: str, num_pages: int, bytes_per_s: float) -> float:
        info = self._miniature.info
        starts_at = max(self._cluster.now, self._lanes.get(lane, 0.0))
        self._lanes[lane] = starts_at + num_pages * info.page_size * info.bytes_per_token / bytes_per_s
        return self._lanes[lane]

    def _end_transfer(self, transfer: Transfer) -> None:
        self._loads.pop(transfer.id, None)
        self.tell(self._miniature.store.answer(transfer))

    def _start_step(self, plan: StepPlan) -> None:
        costs, scale, now = self._costs, self._miniature.scale, self._cluster.now
        duration_s, num_tokens, decodes = 0.0, 0, []
        for chunk in plan.chunks:
            if (run := self._decoded(chunk)) is not None:
                duration_s += costs.decode_s + costs.context_s * (run.request.input_length + run.num_sampled)
                num_tokens += 1
                decodes.append((run, chunk.start + 1 - run.num_prompt))
            else:
                duration_s += costs.chunk_s(chunk.start * scale, len(chunk.tokens) * scale)
                num_tokens += len(chunk.tokens) * scale
        duration_s += costs.base_s(num_tokens)
        num_repeats = 1
        if plan.load_id in self._loads:
            duration_s = max(duration_s, self._loads[plan.load_id] - now)
        elif scale > 1 and len(decodes) == len(plan.chunks) and duration_s and self._is_next_alike(plan):
            # Repeat the step often enough that, on average, each token of the miniature stands for `scale` real ones.
            num_owed = sum(num_decoded * scale - run.num_sampled for run, num_decoded in decodes) // len(decodes)
            num_repeats = max(1, min(num_owed, *(run.request.output_length - run.num_sampled for run, _ in decodes)))
        self._run(_Step(plan, now, duration_s, num_repeats))

    def _decoded(self, chunk: Chunk) -> _Run | None:
        if chunk.sampling is None or len(chunk.tokens) > 1:
            return None
        run = self._cluster.runs[chunk.sampling.seed]
        return run if chunk.start >= run.num_prompt else None

    def _is_next_alike(self, plan: StepPlan) -> bool:
        """Whether the next plan has only these decodes. If so, nothing else can run until a message arrives."""
        return not self._plans or {chunk.row for chunk in self._plans[0].chunks} <= {chunk.row for chunk in plan.chunks}

    def _run(self, step: _Step) -> None:
        self._step = step
        self._cluster.at(step.started_at + step.num_repeats * step.duration_s, partial(self._end_step, step))

    def _end_step(self, step: _Step) -> None:
        if step is not self._step:  # It was cut short.
            return
        self._step, committed = None, []
        for chunk in step.plan.chunks:
            if chunk.sampling is not None:
                run = self._cluster.runs[index := chunk.sampling.seed]
                run.num_sampled += step.num_repeats
                token = self._miniature.token(index, chunk.start + len(chunk.tokens))
                committed.append([_END_TOKEN if run.num_sampled >= run.request.output_length else token])
        self._turn([StepDone(step.plan.id, committed)])


def replay(
    trace: Trace,
    deployment: Deployment,
    costs: Costs,
    scale: int | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """`on_progress` hears how many requests have had their first token, or were refused."""
    # A decode takes a whole token of the miniature's step, which must still have room for them all.
    scale = scale or pick_scale(trace, deployment, most=costs.step_tokens // costs.running_requests)
    return _Cluster(trace, deployment, costs, scale, on_progress).run()
