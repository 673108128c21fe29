"""The replica's handles on the grammar sidecar, and on the grammar processes that the sidecar forks.

Every wait here ends: a dead process closes its socket, and a watchdog hangs up on a frozen one. The exception tells the
caller whether the grammar is to blame. A sidecar that has died is replaced at the next fork.
"""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from spillover.errors import ReplicaError, RequestError
from spillover.process import children
from spillover.process.channel import Channel
from spillover.workers.grammar.tokenizer import read_tokenizer_files
from spillover.workers.messages import Constraint
from spillover.workers.scheduler.masks import Advance, Close, DraftMasks, Mask, Peek

MAX_CPU_S = 5.0  # to compile a grammar, or to compute one mask
MAX_MEMORY_BYTES = 1 << 30  # for a grammar and its matchers
FROZEN_S = 3.0  # A process is frozen if it owes a reply, yet neither runs nor waits for a core for this long.
_NUM_CHECKS = 6  # how often it is checked in that time

logger = logging.getLogger("spillover")


class Compile(Struct, frozen=True):
    """Asks a process to compile its grammar. The reply is None on success, or else the error message."""

    constraint: Constraint
    cpu_s: float


class CrashedError(Exception):
    """The process exceeded a limit or crashed. The grammar is to blame, so a retry would fail too."""


class KilledError(Exception):
    """The process or the sidecar was killed or frozen from outside. The grammar is not to blame."""


class GrammarProcess:
    """One grammar's process. Use it from one thread only."""

    def __init__(self, pid: int, channel: Channel[Any], crash_pipe: int, watchdog: "_Watchdog") -> None:
        self._process = psutil.Process(pid)
        self._channel = channel
        self._crash_pipe = os.dup(crash_pipe)
        self._watchdog = watchdog

    def ask(self, message: Compile | list[Advance | Peek | Close]) -> Any:
        """Raises CrashedError or KilledError."""
        with self._watchdog.watching(self._process, self._channel.hang_up):
            self._channel.send(message)
            for answer in self._channel:
                return answer
        with contextlib.suppress(BlockingIOError):
            if os.read(self._crash_pipe, 1):
                raise CrashedError
        raise KilledError

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()  # A frozen process would not see its socket close.
        self._channel.close()
        os.close(self._crash_pipe)


class GrammarSidecar:
    """Starts the sidecar on first use, and has it fork grammar processes. It is thread-safe."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer_files = read_tokenizer_files(folder)  # Read early: the folder may change before first use.
        self._args = [str(vocab_size), *map(str, sorted(eos_token_ids))]
        self._lock = threading.Lock()
        self._running: tuple[children.Child, socket.socket] | None = None
        self._watchdog = _Watchdog()
        self._is_closed = False

    def fork(self) -> GrammarProcess:
        """Raises KilledError or ReplicaError, or RequestError if llguidance cannot use the model's tokenizer."""
        try:
            with contextlib.ExitStack() as fds:
                crash_pipe, their_pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                fds.callback(os.close, crash_pipe)
                fds.callback(os.close, their_pipe)
                return self._fork(crash_pipe, their_pipe)
        except psutil.NoSuchProcess:
            raise KilledError from None
        except OSError as error:
            raise ReplicaError(f"the grammar sidecar cannot start a process: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()
        self._watchdog.close()

    def _fork(self, crash_pipe: int, their_pipe: int) -> GrammarProcess:
        ours, theirs = socket.socketpair()
        channel: Channel[Any] = Channel(ours, int | str | list[Mask | DraftMasks] | None)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            with theirs, self._lock:
                child, control = running = self._running or self._start()
                sidecar = psutil.Process(child.pid)
                with contextlib.suppress(ConnectionError):  # If the sidecar has died, the read below gets no reply.
                    socket.send_fds(control, [b"."], [theirs.fileno(), their_pipe])
            with self._watchdog.watching(sidecar, channel.hang_up):
                answer = next(iter(channel), None)
            if answer is None:
                self._discard(running)
                raise KilledError
            if isinstance(answer, str):
                raise RequestError(answer)
            process = GrammarProcess(answer, channel, crash_pipe, self._watchdog)
            on_failure.pop_all()
        return process

    def _start(self) -> tuple[children.Child, socket.socket]:
        if self._is_closed:
            raise ReplicaError("the replica was closed")
        if find_spec("llguidance") is None:
            raise ReplicaError("structured output needs llguidance: pip install llguidance")
        self._watchdog.start()
        ours, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("tokenizer"), "w+b") as files:
            files.write(self._tokenizer_files)
            files.seek(0)
            fds, env = [theirs.fileno(), files.fileno()], {"TOKENIZERS_PARALLELISM": "false"}  # Threads die in a fork.
            module = "spillover.workers.grammar.sidecar"
            self._running = children.spawn_module(module, *map(str, fds), *self._args, env=env, pass_fds=fds), ours
        return self._running

    def _discard(self, running: tuple[children.Child, socket.socket]) -> None:
        with self._lock:
            if self._running is running:  # Otherwise another thread has already discarded it.
                logger.warning("the grammar sidecar (process %d) has died or frozen, and is replaced", running[0].pid)
                self._stop()

    def _stop(self) -> None:
        if self._running is not None:
            (child, control), self._running = self._running, None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # Its process group holds the grammar processes too.
            child.wait()
            control.close()


@dataclass(eq=False)
class _Watch:
    process: psutil.Process
    give_up: Callable[[], None]
    progress: object = None
    num_idle_checks: int = 0

    def check(self) -> None:
        """Counts idle checks rather than seconds, so that a stall of the replica itself does not look like a freeze."""
        progress, is_runnable = None, False
        with contextlib.suppress(psutil.Error, OSError):
            progress = self.process.cpu_times(), self.process.num_ctx_switches()
            is_runnable = self.process.status() == psutil.STATUS_RUNNING
        self.num_idle_checks = 0 if is_runnable or progress != self.progress else self.num_idle_checks + 1
        self.progress = progress
        if self.num_idle_checks == _NUM_CHECKS:
            self.give_up()


class _Watchdog:
    """Ends the wait for a frozen process. It reads the process's state, so a busy machine does not look frozen."""

    def __init__(self) -> None:
        self._watches: set[_Watch] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="grammar-watchdog", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    @contextlib.contextmanager
    def watching(self, process: psutil.Process, give_up: Callable[[], None]) -> Iterator[None]:
        self._watches.add(watch := _Watch(process, give_up))
        try:
            yield
        finally:
            self._watches.remove(watch)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(FROZEN_S / _NUM_CHECKS):
            for watch in self._watches.copy():
                watch.check()
