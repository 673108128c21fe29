"""Runs a rank's sidecar and forwards calls to it. Each call is answered exactly once, even if the process dies.

If a call misses its deadline, the sidecar is killed. The failure is reported only once the process is gone, because
until then it could still write to the host pool. A fetch's time begins when the sidecar has a thread free for it.
"""

import math
import queue
import socket
import threading
import time
from collections.abc import Callable

from spillover.hicache.memory.layout import HostLayout
from spillover.hicache.transfers import Clear, Connect, Done, Failure, Fetch, Remove, StoreCall
from spillover.process import children
from spillover.process.channel import Channel

_START_S = 20.0
_START_S_PER_GIB = 1.0  # registering memory with a network card is slow
_CLEAR_S = 600.0


class Supervisor:
    def __init__(self, layout: HostLayout, pool_fd: int, report: Callable[[Done], None]) -> None:
        self._layout = layout
        self._pool_fd = pool_fd
        self._report = report
        self._sidecar: _Sidecar | None = None
        self._calls: queue.SimpleQueue[StoreCall | Remove | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="store-calls", daemon=True)
        self._thread.start()

    def submit(self, call: StoreCall | Remove) -> None:
        """Never blocks."""
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            if isinstance(call, Connect):
                self._connect(call)
            elif self._sidecar is None:
                self._report(Done(call.id, 0, "crashed", "the store's sidecar is not running"))
            else:
                self._sidecar.call(call)
        if self._sidecar is not None:
            self._sidecar.stop()

    def _connect(self, connect: Connect) -> None:
        if self._sidecar is not None:
            self._sidecar.stop()
            self._sidecar = None
        if connect.store is None:
            self._report(Done(connect.id))
            return
        try:
            self._sidecar = _Sidecar(connect, self._layout, self._pool_fd, self._report)
        except OSError as error:
            self._report(Done(connect.id, 0, "crashed", f"the store's sidecar could not start: {error}"))


class _Sidecar:
    """One sidecar process. One thread relays its replies, and another enforces deadlines even while a send blocks."""

    def __init__(self, connect: Connect, layout: HostLayout, pool_fd: int, report: Callable[[Done], None]) -> None:
        assert connect.store is not None
        self._timeout_s = connect.store.tuning.timeout_s
        self._num_threads = connect.store.tuning.threads
        self._fetches: list[int] = []  # the ids of those that are running, and then of those that are queued
        self._report = report
        self._changed = threading.Condition()
        start_s = _START_S + _START_S_PER_GIB * layout.size_bytes / 2**30
        self._deadlines = {connect.id: time.monotonic() + max(start_s, self._timeout_s)}
        self._wake_at = math.inf
        self._fate: tuple[Failure, str] = ("crashed", "the store's sidecar ended unexpectedly")
        self._is_gone = False

        ours, theirs = socket.socketpair()
        with theirs:
            fds = (theirs.fileno(), pool_fd)
            self._process = children.spawn_module("spillover.hicache.sidecar.main", *map(str, fds), pass_fds=fds)
        self._channel: Channel[Done] = Channel(ours, Done)
        self._relay = threading.Thread(target=self._relay_answers, name="store-answers", daemon=True)
        self._relay.start()
        threading.Thread(target=self._watch_deadlines, name="store-deadlines", daemon=True).start()
        self._channel.send((layout, connect))

    def call(self, call: StoreCall | Remove) -> None:
        with self._changed:
            if self._is_gone:
                self._report(Done(call.id, 0, *self._fate))
                return
            timeout_s = _CLEAR_S if isinstance(call, Clear) else self._timeout_s
            if isinstance(call, Fetch):
                self._fetches.append(call.id)
                timeout_s = math.inf if len(self._fetches) > self._num_threads else timeout_s
            self._set_deadline(call.id, timeout_s)
        self._channel.send(call)

    def stop(self) -> None:
        self._kill("superseded", "the store was detached or reconnected")
        self._relay.join()

    def _set_deadline(self, call_id: int, timeout_s: float) -> None:
        self._deadlines[call_id] = deadline = time.monotonic() + timeout_s
        if deadline < self._wake_at:
            self._changed.notify()

    def _forget(self, call_id: int) -> None:
        del self._deadlines[call_id]
        if call_id in self._fetches:
            self._fetches.remove(call_id)
            if len(self._fetches) >= self._num_threads:  # The oldest queued fetch takes the freed thread.
                self._set_deadline(self._fetches[self._num_threads - 1], self._timeout_s)

    def _kill(self, failure: Failure, detail: str) -> None:
        self._fate = (failure, detail)
        self._process.kill()
        self._channel.hang_up()  # A child of the store's client may still hold the other end open.

    def _relay_answers(self) -> None:
        for done in self._channel:
            with self._changed:
                self._forget(done.id)
            self._report(done)
        self._process.kill()
        self._process.wait()
        self._channel.close()
        with self._changed:
            self._is_gone = True
            self._changed.notify()
            for call_id in self._deadlines:
                self._report(Done(call_id, 0, *self._fate))

    def _watch_deadlines(self) -> None:
        with self._changed:
            while not self._is_gone:
                now = time.monotonic()
                self._wake_at = min(self._deadlines.values(), default=math.inf)
                if now >= self._wake_at:
                    self._kill("timeout", "the store did not answer in time")
                    return
                self._changed.wait(None if self._wake_at == math.inf else self._wake_at - now)
