"""Plays conversations against a server by a schedule. Every turn ends up as one `Sample`, sent or not."""

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Sequence
from itertools import count
from time import perf_counter
from typing import NamedTuple

from spillover.bench.serving.protocols import Prompt
from spillover.bench.serving.sender import Answer, Sender
from spillover.bench.serving.traffic.arrivals import Schedule
from spillover.bench.serving.traffic.workloads import Conversation

_TICK_S = 0.05


class Sample(NamedTuple):
    conversation: int
    turn: int
    due_at: float
    answer: Answer


class Run(NamedTuple):
    samples: list[Sample]  # by conversation and turn
    is_timed: bool
    started_at: float
    peak_concurrency: int
    cpu_share: float  # of one core, that this process took
    lags_s: list[float]  # how late this process's event loop was, at each tick


class _Slots:
    """A semaphore that serves the lowest rank first."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._taken, self.peak = limit or math.inf, 0, 0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = count()

    async def take(self, rank: float) -> None:
        if self._taken < self._limit:
            self._taken += 1
            self.peak = max(self.peak, self._taken)
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._numbers), turn))
        await turn

    def give_back(self) -> None:
        while self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                return turn.set_result(None)
        self._taken -= 1
        return None


async def play(
    sender: Sender,
    conversations: Sequence[Conversation],
    schedule: Schedule,
    max_concurrency: int | None,
    on_answer: Callable[[Answer], None],
) -> Run:
    slots, samples = _Slots(max_concurrency), list[Sample]()

    async def converse(number: int, due_at: float) -> None:
        conversation, history, is_broken = conversations[number], list[tuple[str, str]](), False
        for index, turn in enumerate(conversation.turns):
            if is_broken:
                answer = Answer(due_at, due_at, error="not sent, as an earlier turn failed")
            else:
                await _sleep_until(due_at := due_at + schedule.pauses_s[number][index])
                await slots.take(due_at if schedule.is_timed else schedule.ranks[number][index])
                question = "".join(turn.parts)
                prompt = Prompt(conversation.system, history, question, turn.output_len, conversation.is_dialogue)
                answer = await sender.send(prompt)
                slots.give_back()
                if conversation.is_dialogue:
                    history.append((question, answer.text))
                    is_broken = answer.error is not None
            samples.append(Sample(number, index, due_at, answer))
            on_answer(answer)
            due_at = answer.ended_at

    lags_s: list[float] = []
    watcher = asyncio.create_task(_watch(lags_s))
    started_at, cpu_s = perf_counter(), time.process_time()
    try:
        async with asyncio.TaskGroup() as tasks:
            for number, start_s in enumerate(schedule.starts_s):
                await _sleep_until(started_at + start_s)
                tasks.create_task(converse(number, started_at + start_s))
    finally:
        watcher.cancel()
    cpu_share = (time.process_time() - cpu_s) / (perf_counter() - started_at)
    samples.sort(key=lambda sample: sample[:2])
    return Run(samples, schedule.is_timed, started_at, slots.peak, cpu_share, lags_s)


async def _sleep_until(moment: float) -> None:
    """The loop's timers count whole milliseconds, and may fire early."""
    while (delay_s := moment - perf_counter()) > 0:
        await asyncio.sleep(max(delay_s, 0.001))


async def _watch(lags_s: list[float]) -> None:
    while True:
        due_at = perf_counter() + _TICK_S
        await _sleep_until(due_at)
        lags_s.append(perf_counter() - due_at)
