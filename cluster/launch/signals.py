"""SIGINT and SIGTERM. The first asks the server to stop; later ones are ignored, as stopping takes bounded time."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def interrupt_on_signal() -> None:
    """Has the next signal raise KeyboardInterrupt in the main thread."""

    def interrupt() -> None:
        ignore_signals()
        raise KeyboardInterrupt

    _handle(interrupt)


@contextmanager
def on_signal(stop: Callable[[], object]) -> Iterator[None]:
    """For code that an exception must not cut short. Signals are ignored afterwards, since only stopping remains."""
    _handle(stop)
    try:
        yield
    finally:
        ignore_signals()


def ignore_signals() -> None:
    _handle(lambda: None)  # Not SIG_IGN, which children would inherit.


def _handle(action: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: action())
