"""SIGINT and SIGTERM. A first SIGTERM lets requests finish; SIGINT, or any second signal, stops the server at once."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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


def ignore_signals() -> None:
    _handle(lambda _: None)  # Not SIG_IGN, which children would inherit.


def _handle(action: Callable[[int], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: action(number))
