"""Lines for the standard error, written by a thread, so that a reader who stalls or leaves holds up nobody."""

import fcntl
import os
import select
import sys
import termios
import threading
import time
from collections import deque
from contextlib import suppress

MAX_WAITING_LINES = 4096

_FLUSH_TIMEOUT_S = 0.5
_FULL_PIPE_WAIT_S = 0.02


class Stderr:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()  # the first may be being written
        self._changed = threading.Condition()
        self._descriptor: int | None = None
        # The descriptor is written directly: the lock of `sys.stderr`, held by a blocked thread, would stop others.
        with suppress(AttributeError, OSError, ValueError):  # It was closed, and 2 may now be any socket.
            self._descriptor = sys.stderr.fileno()
            threading.Thread(target=self._run, args=[self._descriptor], name="stderr", daemon=True).start()

    def write(self, line: str) -> bool:
        """Returns False if the line was dropped."""
        with self._changed:
            if self._descriptor is None or len(self._lines) >= MAX_WAITING_LINES:
                return False
            self._lines.append(f"{line}\n".encode(errors="backslashreplace"))
            self._changed.notify_all()
            return True

    def flush(self) -> None:
        """Waits a moment at most."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_TIMEOUT_S)

    def _run(self, descriptor: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                data, num_lines = self._next_write()
            with suppress(OSError):  # A closed pipe or a full disk loses these lines.
                _write(descriptor, data)
            with self._changed:
                for _ in range(num_lines):
                    self._lines.popleft()
                self._changed.notify_all()

    def _next_write(self) -> tuple[bytes, int]:
        """Whole lines, no more than a pipe takes in one piece, so that no other process's output splits one."""
        data, num_lines = b"", 0
        for line in self._lines:
            if data and len(data) + len(line) > select.PIPE_BUF:
                break
            data, num_lines = data + line, num_lines + 1
        return data, num_lines


def _write(descriptor: int, data: bytes) -> None:
    while data:
        if _is_crowded_pipe(descriptor):
            time.sleep(_FULL_PIPE_WAIT_S)
            continue
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _is_crowded_pipe(descriptor: int) -> bool:
    """Replicas share the pipe, and one that found it full would block on its next warning. We leave them room."""
    try:
        size_bytes = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
    except OSError:
        return False
    unread_bytes = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
    return unread_bytes > size_bytes // 4  # Its pages may be only half used.
