"""Sets up `logging` for a process of the server. `Engine` is a library, and leaves that to its caller.

- Every record has one format: `TIME LEVEL LOGGER[PID]: TEXT`. Further lines of a record start with `  | `, and control
  characters are escaped, so text from a client can neither forge a line nor steer a terminal.
- A thread writes to stderr, so a reader that stalls or leaves blocks nobody. The queue is bounded, and lines that
  are lost are counted in a warning.
"""

import fcntl
import logging
import os
import select
import sys
import termios
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

LEVEL_VARIABLE = "_SPILLOVER_LOG_LEVEL"  # passes --log-level on to child processes and Ray actors
MAX_WAITING_LINES = 4096

_FLUSH_TIMEOUT_S = 0.5
_FULL_PIPE_WAIT_S = 0.02


def configure(level: str, handler: logging.Handler | None = None) -> None:
    """Logs to stderr, or to `handler`. Other libraries are heard only from `warning` up, whatever the level."""
    os.environ[LEVEL_VARIABLE] = level
    handler = handler or StderrHandler()
    handler.setFormatter(Formatter())
    logging.getLogger("spillover").setLevel(level.upper())
    logging.basicConfig(level="ERROR" if level == "error" else "WARNING", handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("huggingface_hub").propagate = False  # It has its own handler, and would be heard twice.
    logging.getLogger("grpc").propagate = False  # It logs a traceback for a malformed call, which needs no key.


def configure_child(level: str | None = None) -> None:
    """Logs at `level`, or as the process that started this one does. Under `Engine` it does nothing."""
    if level := level or os.getenv(LEVEL_VARIABLE):
        configure(level, StderrHandler(flush_errors=True))


def configure_command() -> None:
    """For a short command such as `bench`: warnings get the common format, and stay in order with its output."""
    if logging.lastResort:
        logging.lastResort.setFormatter(Formatter())


def write_line(text: str) -> bool:
    """Writes text that has its own format, such as the banner, at any level. Returns False if it was dropped."""
    return any(each.offer(text) for each in logging.getLogger().handlers if isinstance(each, StderrHandler))


def flush() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def escape(text: str) -> str:
    """Spells out newlines and other control characters, as Python's literals do."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        text = "\n  | ".join(map(escape, super().format(record).rstrip("\n").split("\n")))
        return f"{at} {record.levelname} {record.name}[{record.process}]: {text}"


class StderrHandler(QueueHandler):
    """With `flush_errors`, an error waits briefly to be written: a rank is killed as soon as it reports one."""

    def __init__(self, *, flush_errors: bool = False) -> None:
        # A signal handler may log, and only a SimpleQueue can be entered again by the thread that it interrupts.
        self._waiting: SimpleQueue[Any] = SimpleQueue()  # lines, and an Event for each flush
        super().__init__(self._waiting)
        self._flush_errors = flush_errors
        self._num_lost = 0
        self._descriptor: int | None = None
        with suppress(AttributeError, OSError, ValueError):  # If stderr was closed, descriptor 2 may be any socket.
            self._descriptor = sys.stderr.fileno()
            threading.Thread(target=self._write_waiting, args=[self._descriptor], name="stderr", daemon=True).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        self.offer(record.msg)
        if self._flush_errors and record.levelno >= logging.ERROR:
            self.flush()

    def offer(self, text: str) -> bool:
        if has_room := self._descriptor is not None and self._waiting.qsize() < MAX_WAITING_LINES:
            self._waiting.put(text)
        else:
            self._num_lost += 1
        return has_room

    def flush(self) -> None:
        """Waits for the queued lines to be written, for half a second at most."""
        if self._descriptor is not None and self._waiting.qsize() <= MAX_WAITING_LINES:
            self._waiting.put(written := threading.Event())
            written.wait(_FLUSH_TIMEOUT_S)

    def _write_waiting(self, descriptor: int) -> None:
        """Writes batches of up to PIPE_BUF bytes. A pipe takes those whole, so other processes cannot split a line."""
        batch = bytearray()
        for item in iter(self._waiting.get, None):
            is_flush = isinstance(item, threading.Event)
            line = b"" if is_flush else f"{item}\n".encode(errors="backslashreplace")
            if len(batch) + len(line) > select.PIPE_BUF:
                self._empty_batch(descriptor, batch)
            batch += line
            if is_flush or self._waiting.empty():
                self._empty_batch(descriptor, batch)
                self._report_lost(descriptor)
            if is_flush:
                item.set()

    def _empty_batch(self, descriptor: int, batch: bytearray) -> None:
        num_lost = 0 if _write(descriptor, bytes(batch)) else batch.count(b"\n")
        self._num_lost += num_lost
        batch.clear()

    def _report_lost(self, descriptor: int) -> None:
        if count := self._num_lost:
            text = f"{count} log lines were lost, because stderr was not being read or could not be written"
            record = logging.LogRecord("spillover", logging.WARNING, "", 0, text, None, None)
            if _write(descriptor, f"{Formatter().format(record)}\n".encode()):
                self._num_lost -= count


def _write(descriptor: int, data: bytes) -> bool:
    """Writes to the descriptor itself. Blocked inside `sys.stderr`, the thread would hold a lock that others need."""
    while data:
        try:
            if _is_filling_up(descriptor):
                time.sleep(_FULL_PIPE_WAIT_S)
            else:
                data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:  # The reader has left, or the disk is full.
            return False
    return True


def _is_filling_up(descriptor: int) -> bool:
    """Native code such as NCCL writes to the same pipe, and would block a rank if we filled it."""
    try:
        size_bytes = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
    except OSError:  # It is not a pipe.
        return False
    unread_bytes = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
    return unread_bytes > size_bytes // 4  # The pipe's pages may be only half used, so this can be half of it.
