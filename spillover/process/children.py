"""Child processes that end when their parent does, even if it is killed.

A child starts as `tether.py`, and then becomes the real program. Children get a session of their own, so Ctrl-C
reaches only the parent, which stops them in order.
"""

import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from typing import IO

from spillover.process import tether

Child = subprocess.Popen[bytes]

_SECRET_VARIABLE = re.compile(r"SPILLOVER_\w*(SECRET|KEY)")  # A child that needs one gets it with its config.


def spawn(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    output: IO[bytes] | int | None = None,
) -> Child:
    """Starts a program. `env` adds to our environment, less its secrets; `output` takes its stdout and stderr."""
    inherited = {name: value for name, value in os.environ.items() if not _SECRET_VARIABLE.fullmatch(name)}
    started: Future[Child] = Future()

    def start() -> None:
        try:
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", tether.__file__, str(os.getpid()), *argv],
                env={**inherited, **(env or {})},
                pass_fds=pass_fds,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(child)

    _spawner(os.getpid()).put(start)
    return started.result()


def spawn_module(module: str, *args: str, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()) -> Child:
    """Starts `python -m module`, with the same import path as this process."""
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    argv = [sys.executable, "-P", "-m", module, *args]
    return spawn(argv, env={"PYTHONPATH": import_path, **(env or {})}, pass_fds=pass_fds)


def stop(children: Sequence[Child], grace_s: float = 3.0) -> None:
    """Sends SIGTERM, then SIGKILL to any child that outlasts `grace_s`. Returns once all are gone."""
    for child in children:
        child.terminate()
    for child in children:
        try:
            child.wait(grace_s)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            grace_s = 0  # The grace period is over for the other children too.


@cache
def _spawner(pid: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The kernel signals a child when the *thread* that forked it ends, so one lasting thread forks them all."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name=f"spawner-{pid}", daemon=True).start()
    return jobs
