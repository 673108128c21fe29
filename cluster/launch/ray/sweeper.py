"""A child process that waits for its parent to end, however it ends, and then kills the parent's later descendants.

Ray's two agents need this: when their head is killed, they keep trying to reach it for a minute.
"""

import ctypes
import os
import select
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from spillover.process import children

_PR_SET_PDEATHSIG = 1
_LOOK_EVERY_S = 0.5


@contextmanager
def sweeping(folder: str) -> Iterator[None]:
    """When the block or this process ends, kills every process started in the block, and removes `folder`."""
    watched, held = os.pipe()
    sweeper = children.spawn_module(__name__, str(watched), folder, pass_fds=[watched])
    os.close(watched)
    try:
        yield
    finally:
        os.close(held)
        sweeper.wait()


def _sweep(watched: int, folder: str) -> None:
    itself, owner = psutil.Process(), psutil.Process(os.getppid())
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)
    # An orphan cannot be traced to its former parent, so descendants are recorded while the parent lives.
    seen: set[psutil.Process] = set()
    ended = False
    while not ended:
        ended = bool(select.select([watched], [], [], _LOOK_EVERY_S)[0])
        with suppress(psutil.NoSuchProcess):
            seen.update(owner.children(recursive=True))
    for process in seen - {itself}:
        with suppress(psutil.NoSuchProcess):  # psutil also raises this if the id has been reused.
            if process.create_time() >= itself.create_time():
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(int(sys.argv[1]), sys.argv[2])
