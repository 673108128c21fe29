"""Requests in flight: admits each one, sends it to a replica, and hands its tokens to whichever API is waiting.

The router holds every token, so a stream outlives its replica: it is sent again, with its output so far, to another.
A request that may itself be what kills replicas earns strikes, which two tokens from one replica clear. With a few it
is a suspect, tried alone and never on the last replica standing; with more it fails.

Outputs become text as they arrive, not as the client reads, so a stop string stops the replica at once. Every stream
ends exactly once, in `_end`.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.roster import Control
from spillover.cluster.inputs.generation import MAX_PRIORITY, Generation
from spillover.cluster.router.replicas import Replicas
from spillover.cluster.router.routing import Booking, Routing
from spillover.cluster.router.stream import Stream
from spillover.cluster.telemetry.metrics import Metrics, RequestMetrics
from spillover.cluster.telemetry.request_log import RequestLog
from spillover.cluster.telemetry.trace import Recorder
from spillover.cluster.transport import wire
from spillover.cluster.transport.link import Link
from spillover.errors import ReplicaError, RequestError, SpilloverError
from spillover.hicache.journal import PageEvents
from spillover.workers.messages import Abort, Output, Outputs, Reply, Stopped, WatchPages

# A large call's requests are sent, or aborted, in turns. A replica needs longer for each than the router does.
_TURN_S, _PAUSE_S = 0.005, 0.015

# A replica's death is one strike for each of its requests, and two for those that it names as the likely cause.
_STRIKES_TO_SUSPECT = 2
_STRIKES_TO_FAIL = 4


class OverloadedError(SpilloverError):
    """Every replica's queue is full. The same request may be accepted shortly."""


class CrashError(SpilloverError):
    """The request seems to kill replicas, so a client should not send it again."""


@dataclass(eq=False, slots=True)
class _Run:
    """A request's time on one replica."""

    request_id: str
    stream: Stream
    link: Link
    booking: Booking
    metrics: RequestMetrics
    num_outputs: int = 0


class Router:
    def __init__(self, config: ServerConfig, control: Control) -> None:
        trace, page_size = config.trace, config.replica.cache.page_size
        self._recorder = Recorder(trace.path, trace.key, page_size) if trace else None
        self.is_closing = False
        self.routing = Routing(config.router_policy)
        self.replicas = Replicas(control, config.timeouts.replica_s, self._hear)
        self.metrics = Metrics(config.metrics_prefix, config.served_model_name, self.replicas, config.buckets)
        self._log = RequestLog() if config.log_requests else None
        self._config = config
        self._runs: dict[str, _Run] = {}  # by the id that the replica knows
        self._placed: dict[Stream, _Run] = {}
        self._parked: dict[Stream, asyncio.TimerHandle] = {}  # waiting for a replica, each with its deadline
        self._strikes: dict[Stream, int] = {}
        self._on_trial: Stream | None = None  # the one suspect that is running

    def check_open(self) -> None:
        if self.is_closing:
            raise ReplicaError("the server is shutting down")

    def submit(self, generations: Sequence[Generation]) -> list[Stream]:
        """The caller must read each stream to its end, or cancel it.

        A batch is admitted whole, even past the queue's limits: otherwise one larger than a limit never could be.
        """
        self.check_open()
        ready = self.replicas.candidates()
        if not self._roomy(ready) and (ready or not self._has_room(*self._parked_load())):
            raise OverloadedError(
                f"the server is busy: each replica has {self._config.max_queued_requests} requests or "
                f"{self._config.max_queued_tokens} tokens queued (--max-queued-requests, --max-queued-tokens)"
            )
        streams = list(map(Stream, generations))
        for stream in streams:
            self._park(stream, "none was ready")
        _in_turns(self._place, streams)
        return streams

    def cancel(self, streams: Sequence[Stream], reason: str) -> None:
        """Does nothing to a stream that has ended."""
        _in_turns(lambda stream: self._abort(stream, RequestError(reason)), streams)

    async def drain(self) -> None:
        """Admits nothing more, and waits for what is in flight."""
        self.is_closing = True
        while self._placed or self._parked:
            await asyncio.sleep(0.05)

    def close(self) -> None:
        """Fails what is in flight. The replicas are the fleet's to stop."""
        self.is_closing = True
        for stream in [*self._parked, *self._placed]:
            self._abort(stream, ReplicaError("the server is shutting down"))
        self.replicas.close()
        if self._recorder:
            self._recorder.close()
        if self._log:
            self._log.flush()

    def _has_room(self, num_requests: int, num_tokens: int) -> bool:
        return num_requests < self._config.max_queued_requests and num_tokens < self._config.max_queued_tokens

    def _roomy(self, ready: Sequence[int]) -> list[int]:
        loads = self.routing.loads
        return [each for each in ready if self._has_room(loads[each].queued_requests, loads[each].queued_tokens)]

    def _parked_load(self) -> tuple[int, int]:
        return len(self._parked), sum(stream.generation.prompt_tokens for stream in self._parked)

    def _send(self, stream: Stream, candidates: Sequence[int]) -> None:
        command = stream.generation.next_command()
        if stream is self._on_trial:  # While it queued, every failure would count against it.
            command = replace(command, priority=MAX_PRIORITY)
        booking = self.routing.book(command, candidates, time.monotonic())
        link = self.replicas.links[booking.replica_id]
        run = _Run(command.request_id, stream, link, booking, self.metrics.of_replica(link.id))
        self._runs[run.request_id] = self._placed[stream] = run
        link.send(command)

    def _park(self, stream: Stream, cause: str) -> None:
        timeout_s = self._config.timeouts.failover_s
        error = ReplicaError(f"no replica could take the request within {timeout_s:g} s: {cause}")
        self._parked[stream] = asyncio.get_running_loop().call_later(timeout_s, self._end, stream, error)

    def _unpark(self) -> None:
        if self._parked and self.replicas.candidates():
            _in_turns(self._place, list(self._parked))

    def _place(self, stream: Stream) -> None:
        """It has been admitted, so if every queue is full it joins one all the same."""
        if stream not in self._parked or not (ready := self.replicas.candidates()):
            return
        if self._strikes.get(stream, 0) >= _STRIKES_TO_SUSPECT:
            can_risk_one = len(ready) > 1 or self.replicas.roster.count == 1
            if self._on_trial is not None or not can_risk_one:
                return
            self._on_trial = stream
        self._parked.pop(stream).cancel()
        self._send(stream, self._roomy(ready) or ready)

    def _hear(self, link: Link, message: wire.Up) -> None:
        match message:
            case Outputs(outputs):
                now = time.monotonic()
                num_tokens = sum(output.token is not None and output.embedding is None for output in outputs)
                self.metrics.of_replica(link.id).stepped(num_tokens, now)
                for output in outputs:
                    if run := self._runs.get(output.request_id):
                        self._deliver(run, output, now)
            case PageEvents():
                if not self.routing.apply(link.id, message):
                    link.send(WatchPages())
            case wire.Ready(info):
                self.routing.join(link.id, info, link.address.node)
                if self.routing.wants_pages:
                    link.send(WatchPages())
                self._unpark()
            case Reply():  # It may have been silent for a while.
                self._unpark()
            case wire.Erased(tenant):
                for generation in (stream.generation for stream in (*self._placed, *self._parked)):
                    if generation.command.namespace.tenant == tenant:
                        generation.command = replace(generation.command, no_store=True)
            case Stopped():
                self._rescue(link, message)

    def _rescue(self, link: Link, stopped: Stopped) -> None:
        cause, suspects = f"replica {link.id} stopped: {stopped.reason}", set(stopped.suspects)
        for run in [run for run in self._runs.values() if run.link is link]:
            stream = run.stream
            strikes = self._strikes.get(stream, 0) + (not stopped.is_drained) + (run.request_id in suspects)
            if strikes >= _STRIKES_TO_FAIL:
                self._end(stream, CrashError(f"the request was given up, as replicas keep failing under it; {cause}"))
                continue
            self._strikes[stream] = strikes
            self._unbook(run)
            stream.num_migrations += 1
            run.metrics.migrated()
            self._park(stream, cause)
        if link.info is not None:
            self.routing.leave(link.id)
        self._unpark()

    def _deliver(self, run: _Run, output: Output, now: float) -> None:
        stream = run.stream
        try:
            delta = stream.generation.take(output)
        except (RequestError, ReplicaError) as refusal:
            return self._end(stream, refusal)
        if output.finish_reason == "abort":
            return self._end(stream, ReplicaError(f"replica {run.link.id} aborted the request"))

        run.num_outputs += 1
        if run.num_outputs == 1:
            self._begin(run, output)
        elif run.num_outputs == 2:  # Each resumption's prefill gives a token even if every decode is fatal.
            self._strikes.pop(stream, None)
            self._end_trial(stream)
        if stream.last_token_at is None:
            stream.replica_id, stream.first_token_at, stream.phases = run.link.id, now, output.phases
            run.metrics.first_token(now - stream.admitted_at, output.queue_time_s or 0.0)
        else:
            run.metrics.next_token(now - stream.last_token_at)
        stream.last_token_at = now
        stream.put(delta)

        if delta.finish_reason:
            if not output.finish_reason:
                run.link.send(Abort(run.request_id))
            self._end(stream)
        return None

    def _begin(self, run: _Run, output: Output) -> None:
        self.routing.begin(run.booking)
        if output.cached is not None:
            run.metrics.matched(run.booking.predicted, output.cached, is_resumed=run.stream.last_token_at is not None)

    def _end_trial(self, stream: Stream) -> None:
        if self._on_trial is stream:
            self._on_trial = None
            asyncio.get_running_loop().call_soon(self._unpark)

    def _unbook(self, run: _Run) -> None:
        del self._runs[run.request_id], self._placed[run.stream]
        self.routing.finish(run.booking)
        self._end_trial(run.stream)

    def _abort(self, stream: Stream, error: SpilloverError) -> None:
        if run := self._placed.get(stream):
            run.link.send(Abort(run.request_id))
        if run or stream in self._parked:
            self._end(stream, error)

    def _end(self, stream: Stream, error: SpilloverError | None = None) -> None:
        self._strikes.pop(stream, None)
        if run := self._placed.get(stream):
            self._unbook(run)
        else:
            self._parked.pop(stream).cancel()
        generation, elapsed_s = stream.generation, time.monotonic() - stream.admitted_at
        if self._recorder:
            self._recorder.record(generation.command, generation.output, elapsed_s)
        metrics = run.metrics if run else self.metrics.of_replica(None)
        if error is None or stream.is_cut_short:
            metrics.charge(generation, is_repeat=stream.is_repeat)
        if error is None:
            metrics.finished(elapsed_s)
        else:
            metrics.aborted()
            stream.put(error)
        if self._log:
            self._log.write(stream, run.link.id if run else None, error)


def _in_turns(act: Callable[[Stream], None], streams: Iterable[Stream]) -> None:
    """Acts on the first streams at once. The pauses let the replicas, too, run steps between large requests."""
    remaining, until = iter(streams), time.monotonic() + _TURN_S
    for stream in remaining:
        act(stream)
        if time.monotonic() > until:
            asyncio.get_running_loop().call_later(_PAUSE_S, _in_turns, act, remaining)
            return
