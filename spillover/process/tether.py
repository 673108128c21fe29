"""The first program of every child. It asks the kernel for SIGKILL on its parent's death, and becomes the real one.

It runs as a plain script, and imports little, since each child's start waits for it.
"""

import ctypes
import os
import signal
import sys

# A closed terminal, a service manager or a log rotator may send these to any process, without meaning to end it.
IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_PR_SET_PDEATHSIG = 1


def end_with_parent(parent_pid: int) -> None:
    """Called by a new child. The kernel's SIGKILL ends even a stopped process, which would miss a closed socket."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent died before we asked.
        os._exit(0)


if __name__ == "__main__":
    end_with_parent(int(sys.argv[1]))
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.execvp(sys.argv[2], sys.argv[2:])
