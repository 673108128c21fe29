"""A replica's compiled grammars: a bounded cache, in which each entry is a process and the thread that talks to it.

The scheduler's thread only fills queues here. A slow grammar holds up only the requests that share its process, and
one that kills its process fails only the request that does so again when tried alone. Nothing starts, and llguidance
is not needed, until a request has a constraint.
"""

import contextlib
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from spillover import children
from spillover.errors import ReplicaError, RequestError
from spillover.hicache.channel import Channel
from spillover.workers.masks import Advance, Close, Mask, MatcherWork, Open
from spillover.workers.messages import Constraint

MAX_CPU_S = 5.0  # to compile a grammar, or to compute one mask
MAX_MEMORY_BYTES = 1 << 30  # for a grammar and its matchers
MAX_IDLE_GRAMMARS = 32
_MATCHERS_PER_PROCESS = 32  # A popular grammar is compiled again, so that its masks are computed on several cores.
_COMPILING_AT_ONCE = 4
_FROZEN_S = 120.0


class Grammars:
    """For one thread. `report` is called on others."""

    def __init__(
        self, folder: Path, vocab_size: int, eos_token_ids: Iterable[int], report: Callable[[list[Mask]], None]
    ) -> None:
        self._sidecar = _Sidecar([str(folder), str(vocab_size), *map(str, sorted(eos_token_ids))])
        self._report = report
        self._grammars: dict[tuple[str, Constraint, int], _Grammar] = {}  # the least recently opened first
        self._by_matcher: dict[int, _Grammar] = {}

    def send(self, work: Iterable[MatcherWork]) -> None:
        """Never blocks."""
        batches: dict[_Grammar, list[Advance | Close]] = {}
        for item in work:
            if isinstance(item, Open):
                self._open(item)
                item = Advance(item.matcher_id, item.output)
            grammar = self._by_matcher[item.matcher_id]
            batches.setdefault(grammar, []).append(item)
            if isinstance(item, Close):
                del self._by_matcher[item.matcher_id]
                grammar.num_matchers -= 1
        for grammar, batch in batches.items():
            grammar.send(batch)
        if any(not grammar.num_matchers for grammar in batches):
            self._evict()

    def close(self) -> None:
        while self._grammars:
            self._grammars.popitem()[1].close()
        self._sidecar.close()

    def _open(self, work: Open) -> None:
        """Tenants share nothing, so that neither a hit nor a slow mask tells one about another."""
        for copy in count():
            key = (work.tenant, work.constraint, copy)
            if key not in self._grammars or self._grammars[key].num_matchers < _MATCHERS_PER_PROCESS:
                break
        grammar = self._grammars.pop(key, None) or _Grammar(work.constraint, self._sidecar, self._report)
        self._grammars[key] = self._by_matcher[work.matcher_id] = grammar
        grammar.num_matchers += 1

    def _evict(self) -> None:
        idle = [key for key, grammar in self._grammars.items() if not grammar.num_matchers]
        for age, key in enumerate(reversed(idle)):
            if age >= MAX_IDLE_GRAMMARS or self._grammars[key].error:
                self._grammars.pop(key).close()


class _Grammar:
    def __init__(self, constraint: Constraint, sidecar: "_Sidecar", report: Callable[[list[Mask]], None]) -> None:
        self.num_matchers = 0
        self.error: str | None = None  # why it does not compile
        self._constraint = constraint
        self._sidecar = sidecar
        self._report = report
        self._batches: queue.SimpleQueue[list[Advance | Close]] = queue.SimpleQueue()
        self._is_closed = False
        self._process: Channel[Any] | None = None
        self._outputs: dict[int, list[int]] = {}  # by matcher, to rebuild it in a new process
        self._built: set[int] = set()  # the matchers that the process has
        threading.Thread(target=self._serve, name="grammar", daemon=True).start()

    def send(self, batch: list[Advance | Close]) -> None:
        self._batches.put(batch)

    def close(self) -> None:
        self._is_closed = True
        self._batches.put([])

    def _serve(self) -> None:
        while (batch := self._batches.get()) and not self._is_closed:
            for _ in range(self._batches.qsize()):
                batch += self._batches.get()
            if masks := self._run(batch):
                self._report(masks)
            if self._is_closed:
                break
        self._drop_process()

    def _run(self, batch: list[Advance | Close]) -> list[Mask]:
        """The whole batch in one exchange. With no process, or if it dies, one matcher at a time in a new one."""
        for work in batch:
            if isinstance(work, Close):
                del self._outputs[work.matcher_id]
            else:
                self._outputs.setdefault(work.matcher_id, []).extend(work.tokens)
        advances = [work for work in batch if isinstance(work, Advance) and work.matcher_id in self._outputs]
        closes = [work for work in batch if isinstance(work, Close) and work.matcher_id in self._built]
        self._built -= {work.matcher_id for work in closes}
        if self._process is not None:
            with contextlib.suppress(RequestError):
                return list(self._ask([*closes, *map(self._catch_up, advances)]))
        masks: list[Mask] = []
        try:
            for work in advances:
                masks.append(self._advance_alone(work))
        except ReplicaError as fault:  # It is not remembered: the next request tries again.
            masks += [Mask(work.matcher_id, error=str(fault), is_fault=True) for work in advances[len(masks) :]]
        return masks

    def _advance_alone(self, work: Advance) -> Mask:
        try:
            if self._process is None:
                self._compile()
            mask: Mask = self._ask([self._catch_up(work)])[0]
        except RequestError as error:
            return Mask(work.matcher_id, error=str(error))
        return mask

    def _catch_up(self, work: Advance) -> Advance:
        if work.matcher_id in self._built:
            return work
        self._built.add(work.matcher_id)
        return Advance(work.matcher_id, self._outputs[work.matcher_id])

    def _compile(self) -> None:
        with self._sidecar.compiling:
            if self._is_closed:
                raise RequestError("no request needs this grammar any longer")
            try:
                if self.error is None:
                    self._process = self._sidecar.fork()
                    self.error = self._ask(self._constraint)
            except RequestError as error:
                self.error = str(error)
        if self.error is not None:
            self._drop_process()
            raise RequestError(self.error)

    def _ask(self, message: Constraint | list[Advance | Close]) -> Any:
        assert self._process is not None
        self._process.send(message)
        for answer in self._process:
            return answer
        self._drop_process()
        raise RequestError(
            f"{self._constraint.kind} is too complex: it is nested too deeply, or passed the limit of "
            f"{MAX_CPU_S:g} s of CPU time or {MAX_MEMORY_BYTES >> 30} GiB of memory"
        )

    def _drop_process(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = None
        self._built.clear()


class _Sidecar:
    """The parent of the grammars' processes. For any thread."""

    def __init__(self, args: list[str]) -> None:
        self.compiling = threading.Semaphore(_COMPILING_AT_ONCE)
        self._args = args
        self._lock = threading.Lock()
        self._running: tuple[children.Child, socket.socket] | None = None
        self._is_closed = False

    def fork(self) -> Channel[Any]:
        """A new process, waiting for its constraint. Raises ReplicaError, or RequestError if the model is at fault."""
        try:
            process: Channel[Any] = Channel(self._connect(), str | list[Mask] | None)
        except OSError as error:
            raise ReplicaError(f"the grammar sidecar cannot start a process: {error}") from error
        for refusal in process:
            if refusal is None:
                return process
            process.close()
            raise RequestError(refusal)
        process.close()
        raise ReplicaError("the grammar sidecar has died; try again")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._running is not None:
                child, control = self._running
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)  # It leads a group, which holds its children.
                child.wait()
                control.close()

    def _connect(self) -> socket.socket:
        with self._lock:
            if self._is_closed:
                raise ReplicaError("the replica was closed")
            if self._running is None or self._running[0].poll() is not None:
                self._start()
            assert self._running is not None
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
        ours.settimeout(_FROZEN_S)
        return ours

    def _start(self) -> None:
        if find_spec("llguidance") is None:
            raise ReplicaError("structured output needs llguidance: pip install llguidance")
        if self._running is not None:
            self._running[1].close()
        ours, theirs = socket.socketpair()
        with theirs:
            fd, env = theirs.fileno(), {"TOKENIZERS_PARALLELISM": "false"}  # Threads would not survive a fork.
            module = "spillover.workers.grammar_sidecar"
            self._running = children.spawn_module(module, str(fd), *self._args, env=env, pass_fds=[fd]), ours
        ours.settimeout(_FROZEN_S)
