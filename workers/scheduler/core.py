"""A replica's logic as one state machine: commands and the ranks' answers go in, events and the ranks' work come out.

It is pure, and takes the time as an argument, so the real replica, the simulator and the planner drive the same code.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from spillover.clock import Clock
from spillover.hicache.cache import Cache, Lease
from spillover.hicache.config import CacheConfig
from spillover.hicache.transfers import Done, Transfer
from spillover.workers.logprobs import PackedLogprobs
from spillover.workers.messages import (
    UNASKED,
    Abort,
    ClearStore,
    Command,
    Drain,
    Event,
    Flush,
    Generate,
    Inspect,
    LoadAdapter,
    Output,
    Outputs,
    Probe,
    Probed,
    ReplicaInfo,
    ReplicaStatus,
    Reply,
    SetStore,
    Stopped,
    TurnEnded,
    UnloadAdapter,
    WatchPages,
)
from spillover.workers.plans import AdapterRead, StepDone, StepMasks, StepPlan
from spillover.workers.scheduler.adapters import AdapterWork, LoadedAdapters
from spillover.workers.scheduler.intake import Intake
from spillover.workers.scheduler.masks import DraftMasks, Mask, Masks, MatcherWork
from spillover.workers.scheduler.refusal import refusal
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.scheduler import Scheduler
from spillover.workers.scheduler.speculation.speculator import Speculator
from spillover.workers.scheduler.step import SchedulerLimits

Message = Command | StepDone | Done | AdapterRead | Mask | DraftMasks


@dataclass
class Turn:
    to_ranks: list[Transfer | StepPlan]  # in order, to every rank
    events: list[Event]
    alarm: float  # The driver takes another turn by this time, even if nothing has arrived.
    masks: list[StepMasks]  # to rank 0
    to_matchers: list[MatcherWork]  # to the processes that compute grammars' masks
    adapter_work: list[AdapterWork]  # in order, to every rank


class Core:
    def __init__(
        self, config: CacheConfig, info: ReplicaInfo, limits: SchedulerLimits, eos_token_ids: frozenset[int]
    ) -> None:
        self._info = info
        self._limits = limits
        self._clock = Clock()
        self.cache = Cache(
            config,
            info.root,
            self._clock,
            device_pages=info.device_tokens // info.page_size,
            host_pages=info.host_tokens // info.page_size,
            page_bytes=info.bytes_per_token * info.page_size,
            num_ranks=len(info.pids),
            layout=info.layout,
        )
        self.scheduler = Scheduler(self.cache, limits, eos_token_ids, info.pooling.mode, self._clock)
        self._speculator = Speculator(self.scheduler, limits, info.page_size, self._clock)
        self._masks = Masks(self.scheduler, limits.running_requests, self._clock)
        self._adapters = LoadedAdapters(self.scheduler.adapter_slots, len(info.pids))
        self._intake = Intake()
        self._step_answers: dict[int, list[StepDone]] = {}
        self._admin: deque[Iterator[None]] = deque()  # These run one at a time, and each yields while it waits.
        self._calls: list[Iterator[None]] = []  # Probes and loads of adapters all run at once.
        self._outputs: list[Output] = []
        self._replies: list[Reply | Stopped] = []
        self._num_faults_told = 0

    def turn(self, now: float, inbox: Sequence[Message]) -> Turn:
        self._clock.set(now)
        for message in inbox:
            self._receive(message)
        for command, arrived_at in self._intake.take(self._limits.intake_tokens):
            self._handle_command(command, arrived_at)
        self._calls = [call for call in self._calls if not _resume(call)]
        while self._admin and _resume(self._admin[0]):
            self._admin.popleft()
        plans = []
        while self._masks.release() and (step := self._speculator.plan()):
            self._masks.expect(step)
            plans.append(step.plan)
        self.scheduler.time_phases()
        # Transfers go first, since a step may wait for a load.
        to_ranks = [*self.cache.take_transfers(), *plans, *self._speculator.take_outbox()]
        events = self._take_events()
        alarm = now if self._intake else self._clock.alarm
        adapter_work = self._adapters.take_outbox(chain(self.scheduler.requests.values(), self.scheduler.leaving))
        return Turn(to_ranks, events, alarm, *self._masks.take_outbox(), adapter_work)

    def request_ids(self) -> list[str]:
        """The ids of the unfinished requests, including those that the scheduler has yet to see."""
        return [*self.scheduler.requests, *self._intake.request_ids()]

    def status(self) -> ReplicaStatus:
        cache, running = self.cache.status(), len(self.scheduler.running) + len(self.scheduler.leaving)
        return ReplicaStatus(
            running=running,
            waiting=self.scheduler.num_waiting + self._intake.num_requests,
            num_preemptions=self.scheduler.num_preemptions,
            num_non_finite=self.scheduler.num_non_finite,
            num_healed=self.scheduler.num_healed,
            num_adapters=self._adapters.num_held,
            num_slot_fills=self.scheduler.adapter_slots.num_fills,
            num_drafted_tokens=self._speculator.num_drafted,
            num_accepted_tokens=self._speculator.num_accepted,
            step_age_s=self.scheduler.step_age_s,
            stall_s=self.scheduler.stall_s,
            queue_age_s=self.scheduler.queue_age_s,
            utilization=max(running / self._limits.running_requests, cache.device.in_use / cache.device.total),
            cache=cache,
        )

    def _take_events(self) -> list[Event]:
        # Page events go first, so that a router knows a request's pages by the time that the request finishes.
        events: list[Event] = [*self.cache.take_page_events()]
        if (num_faults := self.scheduler.num_non_finite + self.scheduler.num_healed) > self._num_faults_told:
            # A new fault is reported at once, or a server that stops before its next heartbeat would never log it.
            self._num_faults_told = num_faults
            events.append(Reply(UNASKED, self.status()))
        events += [Outputs(self._outputs), *self._replies] if self._outputs else self._replies
        self._outputs, self._replies = [], []
        return events

    def _receive(self, message: Message) -> None:
        match message:
            case StepDone():
                self._take_step_answer(message)
            case Done():
                self.cache.report(message)
            case AdapterRead():
                self._adapters.receive(message)
            case Mask():
                self._emit(self._masks.receive(message))
            case DraftMasks():
                self._masks.receive_for_draft(message)
            case _:
                self._intake.add(message, self._clock.now)

    def _handle_command(self, message: Command, arrived_at: float) -> None:
        match message:
            case Generate():
                if error := refusal(message, self._info, self.scheduler.requests, self._adapters.loaded):
                    self._outputs.append(Output(message.request_id, None, finish_reason="abort", error=error))
                else:
                    self.scheduler.add(message, arrived_at)
            case Abort():
                self._emit(self.scheduler.abort(message.request_id))
            case TurnEnded():
                self.cache.note_ending(message.request_id, message.ending)
            case Inspect():
                self.cache.admin.check_store()
                self._reply(message.call_id)
            case Flush():
                self._admin.append(self._flush(message))
            case SetStore():
                self._admin.append(self._set_store(message))
            case ClearStore():
                self._admin.append(self._clear(message))
            case LoadAdapter():
                self._calls.append(self._load_adapter(message))
            case UnloadAdapter():
                self._reply(message.call_id, self._adapters.unload(message.digest))
            case Probe():
                self._start_probe(message)
            case Drain():
                self._admin.append(self._drain(self._clock.now + message.timeout_s))
            case WatchPages():
                self.cache.watch_pages()

    def _take_step_answer(self, done: StepDone) -> None:
        answers = self._step_answers.setdefault(done.id, [])
        answers.append(done)
        if len(answers) == len(self._info.pids):
            del self._step_answers[done.id]
            first_rank = max(answers, key=lambda answer: answer != StepDone(done.id))  # Only rank 0's has content.
            if not self._speculator.receive_draft_result(first_rank):
                self._masks.time_step()
                self._speculator.measure(first_rank)
                self._emit(self.scheduler.finish_step(first_rank))

    def _emit(self, outputs: list[Output]) -> None:
        """Every output of the scheduler passes through here, so that grammars and drafters hear of it."""
        self._masks.follow(outputs)
        self._speculator.follow(outputs)
        self._outputs += outputs

    def _start_probe(self, call: Probe) -> None:
        """Runs one check of `spillover verify`, which the scheduler sees as an ordinary request."""
        if error := refusal(call.command, self._info, self.scheduler.requests, self._adapters.loaded):
            self._reply(call.call_id, error)
            return
        self.scheduler.add(call.command, self._clock.now)
        request = self.scheduler.requests[call.call_id]
        self.cache.admin.insist_on_store(request.lease)
        self._calls.append(self._probe(call, request, request.lease))

    def _probe(self, call: Probe, request: Request, first_lease: Lease) -> Iterator[None]:
        """A probe holds no page while it waits, so it cannot starve other requests, and they may evict its pages."""
        while (output := next((each for each in self._outputs if each.request_id == call.call_id), None)) is None:
            yield
        self._outputs.remove(output)
        if output.cached is None or output.prompt_logprobs is None:
            self._reply(call.call_id, output.error or "the probe was aborted")
            return
        seconds = self._clock.now - request.arrived_at
        # No step has been planned since the request ended, so the pages that it shared or published are still there.
        num_pages = max(0, call.command.sampling.prompt_logprobs_from - 1) // self.cache.page_size
        digests, of_checkpoint = yield from self.cache.admin.probe(request.lease, num_pages, call.leave_in)
        logprobs = [entry.chosen for entry in PackedLogprobs(output.prompt_logprobs) if entry]
        was_preempted = request.lease is not first_lease
        probed = Probed(output.cached, logprobs, digests, of_checkpoint, seconds, was_preempted)
        self._replies.append(Reply(call.call_id, self.status(), probed=probed))

    def _load_adapter(self, call: LoadAdapter) -> Iterator[None]:
        read = yield from self._adapters.load(call.path)
        self._replies.append(Reply(call.call_id, self.status(), read.error, adapter=read.digest))

    def _flush(self, call: Flush) -> Iterator[None]:
        yield from self.cache.admin.flush(call.device_only, lambda: bool(self.scheduler.leaving))
        self._reply(call.call_id)

    def _drain(self, deadline: float) -> Iterator[None]:
        scheduler = self.scheduler
        yield from self.cache.admin.drain(
            deadline, lambda: [request.lease for request in scheduler.running], lambda: bool(scheduler.leaving)
        )
        self._replies.append(Stopped("it was drained", is_drained=True))

    def _set_store(self, call: SetStore) -> Iterator[None]:
        error = yield from self.cache.admin.attach(call.store)
        self._reply(call.call_id, error)

    def _clear(self, call: ClearStore) -> Iterator[None]:
        num_erased = self._erase(call.tenant)
        done = yield from self.cache.admin.clear_store(call.tenant, call.every_model)
        num_erased += self._erase(call.tenant)  # A request may have fetched pages while the store was deleting them.
        if done.failure:
            self._reply(call.call_id, f"the store could not be cleared: {done.detail}")
        else:
            self._replies.append(Reply(call.call_id, self.status(), note=done.detail, num_erased=num_erased))

    def _erase(self, tenant: str | None) -> int:
        if tenant is None:
            return 0
        self.scheduler.make_private(tenant)
        return self.cache.admin.erase(tenant)

    def _reply(self, call_id: str, error: str | None = None) -> None:
        self._replies.append(Reply(call_id, self.status(), error))


def _resume(operation: Iterator[None]) -> bool:
    """Runs the operation until it waits or ends. Returns whether it has ended."""
    return next(operation, "ended") == "ended"
