"""A process for a replica's rank 0, started before its settings are known so that it can import torch meanwhile.

That import is half of a start. The command starts the first such process before it even reads its options, so this
module imports almost nothing.
"""

import socket
from collections.abc import Sequence
from contextlib import suppress

from spillover.process import children

_PROGRAM = "spillover.cluster.launch.rank_0"


class Standby:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = children.spawn_module(_PROGRAM, str(theirs.fileno()), pass_fds=[theirs.fileno()])

    def assign(self, fds: Sequence[int]) -> None:
        """Passes it the descriptors that say what to run. Never blocks."""
        with self._control, suppress(ConnectionError):  # If it has died, whoever watches the process will say how.
            socket.send_fds(self._control, [b"."], fds)

    def close(self) -> None:
        """Ends the process, whether or not it was assigned."""
        self._control.close()
        self.process.kill()
        self.process.wait()
