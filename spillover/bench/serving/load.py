"""Plays conversations against a server by a schedule. Every turn ends up as one `TurnResult`, sent or not."""

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Sequence
from itertools import count
from time import perf_counter
from typing import NamedTuple

from spillover.bench.serving.protocols import BenchPrompt
from spillover.bench.serving.sender import RequestResult, Sender
from spillover.bench.serving.target import Target
from spillover.bench.serving.traffic.arrivals import Schedule
from spillover.bench.serving.traffic.workloads import BenchConversation

_TICK_S = 0.05


class TurnResult(NamedTuple):
    conversation: int
    turn: int
    due_at: float
    result: RequestResult


class RunResult(NamedTuple):
    turns: list[TurnResult]  # by conversation and turn
    is_timed: bool
    started_at: float
    peak_concurrency: int
    cpu_share: float  # the share of one core that the client used
    lags_s: list[float]  # how late this process's event loop was, at each tick


class _PrioritySemaphore:
    """A semaphore that wakes the waiter with the lowest `priority` first."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._taken, self.peak = limit or math.inf, 0, 0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = count()

    async def acquire(self, priority: float) -> None:
        if self._taken < self._limit:
            self._taken += 1
            self.peak = max(self.peak, self._taken)
            return
        waiter = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._numbers), waiter))
        await waiter

    def release(self) -> None:
        while self._waiting:
            if not (waiter := heapq.heappop(self._waiting)[2]).cancelled():
                return waiter.set_result(None)
        self._taken -= 1
        return None


async def play(
    target: Target,
    conversations: Sequence[BenchConversation],
    schedule: Schedule,
    max_concurrency: int | None,
    on_result: Callable[[RequestResult], None],
) -> RunResult:
    sender, slots, turns = Sender(target), _PrioritySemaphore(max_concurrency), list[TurnResult]()

    async def converse(number: int, due_at: float) -> None:
        conversation, history, is_broken = conversations[number], list[tuple[str, str]](), False
        for index, turn in enumerate(conversation.turns):
            if is_broken:
                result = RequestResult(due_at, due_at, error="not sent, as an earlier turn failed")
            else:
                await _sleep_until(due_at := due_at + schedule.pauses_s[number][index])
                await slots.acquire(due_at if schedule.is_timed else schedule.priorities[number][index])
                question = "".join(turn.parts)
                prompt = BenchPrompt(conversation.system, history, question, turn.output_len, conversation.is_dialogue)
                result = await sender.send(prompt)
                slots.release()
                if conversation.is_dialogue:
                    history.append((question, result.text))
                    is_broken = result.error is not None
            turns.append(TurnResult(number, index, due_at, result))
            on_result(result)
            due_at = result.ended_at

    lags_s: list[float] = []
    watcher = asyncio.create_task(_measure_lag(lags_s))
    started_at, cpu_s = perf_counter(), time.process_time()
    try:
        async with asyncio.TaskGroup() as tasks:
            for number, start_s in enumerate(schedule.starts_s):
                await _sleep_until(started_at + start_s)
                tasks.create_task(converse(number, started_at + start_s))
        cpu_share = (time.process_time() - cpu_s) / (perf_counter() - started_at)
    finally:
        watcher.cancel()
        await sender.aclose()
    turns.sort(key=lambda each: (each.conversation, each.turn))
    return RunResult(turns, schedule.is_timed, started_at, slots.peak, cpu_share, lags_s)


async def _sleep_until(moment: float) -> None:
    """The loop's timers count whole milliseconds, and may fire early."""
    while (delay_s := moment - perf_counter()) > 0:
        await asyncio.sleep(max(delay_s, 0.001))


async def _measure_lag(lags_s: list[float]) -> None:
    while True:
        due_at = perf_counter() + _TICK_S
        await _sleep_until(due_at)
        lags_s.append(perf_counter() - due_at)
