"""A replica's bounded cache of compiled grammars. Each entry is a process, and a thread that talks to it.

The scheduler's thread only fills queues here, so a slow grammar delays only the requests that share its process. If a
process crashes, its requests are retried one at a time, and only a request that crashes it again fails. If a process is
killed or frozen, no request fails: the matchers are rebuilt from the tokens generated so far. No process starts, and
llguidance is not needed, until a request has a constraint.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from spillover.errors import ReplicaError, RequestError
from spillover.workers.grammar.processes import (
    MAX_CPU_S,
    MAX_MEMORY_BYTES,
    Compile,
    CrashedError,
    GrammarProcess,
    GrammarSidecar,
    KilledError,
)
from spillover.workers.messages import Constraint
from spillover.workers.scheduler.masks import Advance, Close, DraftMasks, Mask, MatcherWork, Open, Peek

MAX_IDLE_GRAMMARS = 32
_MATCHERS_PER_PROCESS = 32  # Past this, a grammar gets another process, to spread its masks over more cores.
_QUICK_CPU_S = 0.25  # Nearly every grammar compiles within this. A slower one is retried in the slow queue.
_COMPILING_PER_QUEUE = 4
_COMPILING_PER_TENANT = 2  # in each queue
_MAX_ATTEMPTS = 5  # to compute one mask, when the process is killed or frozen each time

_Work = Advance | Peek | Close
_Report = Callable[[list[Mask | DraftMasks]], None]


class Grammars:
    """Call its methods from one thread only. `report` is called from the grammars' own threads."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Iterable[int], report: _Report) -> None:
        self._sidecar = GrammarSidecar(folder, vocab_size, eos_token_ids)
        self._compile_queues = [_CompileQueue(_QUICK_CPU_S), _CompileQueue(MAX_CPU_S)]
        self._report = report
        self._grammars: dict[tuple[str, Constraint, int], _Grammar] = {}  # the least recently opened first
        self._by_matcher: dict[int, _Grammar] = {}

    def send(self, work: Iterable[MatcherWork]) -> None:
        """Never blocks."""
        batches: dict[_Grammar, list[_Work]] = {}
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
        """Tenants share no grammar, so neither a cache hit nor a slow mask reveals one tenant's work to another."""
        for copy in count():
            key = (work.tenant, work.constraint, copy)
            if key not in self._grammars or self._grammars[key].num_matchers < _MATCHERS_PER_PROCESS:
                break
        grammar = self._grammars.pop(key, None) or _Grammar(work, self._sidecar, self._compile_queues, self._report)
        self._grammars[key] = self._by_matcher[work.matcher_id] = grammar
        grammar.num_matchers += 1

    def _evict(self) -> None:
        idle = [key for key, grammar in self._grammars.items() if not grammar.num_matchers]
        for age, key in enumerate(reversed(idle)):
            if age >= MAX_IDLE_GRAMMARS or self._grammars[key].error:
                self._grammars.pop(key).close()


class _CompileQueue:
    """Limits how many grammars compile at once. No tenant may hold every slot, so none can block the others."""

    def __init__(self, cpu_s: float) -> None:
        self.cpu_s = cpu_s
        self._slots = threading.Semaphore(_COMPILING_PER_QUEUE)
        self._shares: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def slot(self, tenant: str) -> Iterator[None]:
        with self._lock:
            share = self._shares.setdefault(tenant, threading.Semaphore(_COMPILING_PER_TENANT))
        with share, self._slots:
            yield


class _Grammar:
    def __init__(
        self,
        work: Open,
        sidecar: GrammarSidecar,
        compile_queues: list[_CompileQueue],
        report: _Report,
    ) -> None:
        self.num_matchers = 0
        self.error: str | None = None  # why it does not compile
        self._constraint = work.constraint
        self._tenant = work.tenant
        self._sidecar = sidecar
        self._compile_queues = list(compile_queues)  # A queue is dropped once the grammar fails its limit.
        self._report = report
        self._batches: queue.SimpleQueue[list[_Work]] = queue.SimpleQueue()
        self._is_closed = False
        self._process: GrammarProcess | None = None
        self._outputs: dict[int, list[int]] = {}  # each matcher's tokens, to rebuild it in a new process
        self._built: set[int] = set()  # the matchers that the process has
        threading.Thread(target=self._serve, name="grammar", daemon=True).start()

    def send(self, batch: list[_Work]) -> None:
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

    def _run(self, batch: list[_Work]) -> list[Mask | DraftMasks]:
        """Sends the batch as one message. If the process is missing or dies, goes one matcher at a time instead.

        That leaves out the peeks, so a draft that crashes the process fails no request.
        """
        for work in batch:
            if isinstance(work, Close):
                del self._outputs[work.matcher_id]
            elif isinstance(work, Advance):
                self._outputs.setdefault(work.matcher_id, []).extend(work.tokens)
        live = [work for work in batch if not isinstance(work, Close) and work.matcher_id in self._outputs]
        closes = [work for work in batch if isinstance(work, Close) and work.matcher_id in self._built]
        self._built -= {work.matcher_id for work in closes}
        if self._process is not None:
            with contextlib.suppress(CrashedError, KilledError):
                return list(self._ask([*closes, *self._for_process(live)]))
        advances = [work for work in live if isinstance(work, Advance)]
        masks: list[Mask | DraftMasks] = []
        try:
            for work in advances:
                masks.append(self._advance_alone(work))
        except ReplicaError as fault:  # The fault is not cached, so the next request tries again.
            masks += [Mask(work.matcher_id, error=str(fault), is_fault=True) for work in advances[len(masks) :]]
        return masks

    def _advance_alone(self, work: Advance) -> Mask:
        for _ in range(_MAX_ATTEMPTS):
            try:
                with contextlib.suppress(KilledError):
                    if self._process is None:
                        self._compile()
                    mask: Mask = self._ask([self._catch_up(work)])[0]
                    return mask
            except CrashedError:
                return Mask(work.matcher_id, error=self._too_complex())
            except RequestError as error:
                return Mask(work.matcher_id, error=str(error))
        raise ReplicaError(f"the grammar sidecar or its process died or froze {_MAX_ATTEMPTS} times in a row")

    def _for_process(self, batch: list[Advance | Peek]) -> Iterator[_Work]:
        for work in batch:
            if isinstance(work, Advance):
                yield self._catch_up(work)
            elif work.matcher_id in self._built:
                yield work

    def _catch_up(self, work: Advance) -> Advance:
        if work.matcher_id in self._built:
            return work
        self._built.add(work.matcher_id)
        return Advance(work.matcher_id, self._outputs[work.matcher_id])

    def _compile(self) -> None:
        while self._process is None and self.error is None:
            try:
                self.error = self._compile_in(self._compile_queues[0])
            except CrashedError:
                del self._compile_queues[0]
                self.error = None if self._compile_queues else self._too_complex()
        if self.error is not None:
            self._drop_process()
            raise RequestError(self.error)

    def _compile_in(self, compile_queue: _CompileQueue) -> str | None:
        with compile_queue.slot(self._tenant):
            if self._is_closed or not self.num_matchers:
                raise RequestError("no request needs this grammar any longer")
            self._process = self._sidecar.fork()
            error: str | None = self._ask(Compile(self._constraint, compile_queue.cpu_s))
        return error

    def _ask(self, message: Compile | list[_Work]) -> Any:
        assert self._process is not None
        try:
            return self._process.ask(message)
        except (CrashedError, KilledError):
            self._drop_process()
            raise

    def _too_complex(self) -> str:
        return (
            f"{self._constraint.kind} is too complex: it is nested too deeply, or passed the limit of "
            f"{MAX_CPU_S:g} s of CPU time or {MAX_MEMORY_BYTES >> 30} GiB of memory"
        )

    def _drop_process(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = None
        self._built.clear()
