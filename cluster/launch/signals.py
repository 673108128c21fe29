"""Signals. A first SIGTERM lets requests finish; SIGINT, or a second of either, stops the server at once.

Those that a closed terminal or a log rotator sends stop nothing.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spillover.process.children import IGNORED_SIGNALS

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger("spillover")


def interrupt_on_signal() -> None:
    """Has the next signal raise KeyboardInterrupt in the main thread."""

    def interrupt(_: int) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    _handle(interrupt)


@contextmanager
def on_signal(gently: Callable[[], object], now: Callable[[], object]) -> Iterator[None]:
    """For code that an exception must not cut short. Signals are ignored afterwards, since only stopping remains."""

    def first(number: int) -> None:
        _handle(lambda _: now())
        (gently if number == signal.SIGTERM else now)()

    _handle(first)
    try:
        yield
    finally:
        ignore_signals()


def report_ignored_signals() -> None:
    def report(number: int, _: object) -> None:
        logger.warning("%s is ignored; SIGTERM or `spillover stop` stops the server", signal.Signals(number).name)

    for number in IGNORED_SIGNALS:
        signal.signal(number, report)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Children started in this block ignore those signals too. Ray's need it, as they stay in our process group."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in IGNORED_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def on_sigterm(action: Callable[[], object]) -> None:
    """Acts on a thread of its own: a handler would wait for the main thread, which a signal need not wake."""
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def watch() -> None:
        while caught := os.read(signalled, 1):
            if caught[0] == signal.SIGTERM:
                action()

    threading.Thread(target=watch, name="sigterm", daemon=True).start()


def ignore_signals() -> None:
    _handle(lambda _: None)  # Not SIG_IGN, which children would inherit.


def _handle(action: Callable[[int], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: action(number))
