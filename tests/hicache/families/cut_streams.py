"""`spillover serve` whose streams can be cut in the middle, and whose ranks are forked so that they start in a moment.

While the file that CUT_BY names exists, a replica sends only each request's first `NUM_SENT` tokens. It still computes
the rest, so a test can wait until every page is in the store, and then kill it with nothing left to race.
"""

import os
import socket
import sys
from collections import Counter

from spillover.process import children
from tests.forked_ranks import Forked, ForkedRank, start_fork_server

NUM_SENT = 12
RANK_0 = "spillover.cluster.launch.rank_0"


def _serve():
    from importlib import import_module

    from spillover.cli import main
    from spillover.cluster.launch import processes

    spawn_module, run_rank_0 = children.spawn_module, import_module(__spec__.name)._run_rank_0

    def fork_rank_0(module, *args, **options):
        if module != RANK_0:
            return spawn_module(module, *args, **options)
        with socket.socket(fileno=os.dup(int(args[0]))) as control:
            return Forked(run_rank_0, control)

    start_fork_server(RANK_0, "spillover.workers.replica")
    children.spawn_module, processes.spawn_rank = fork_rank_0, ForkedRank
    sys.exit(main())


def _run_rank_0(control):
    from spillover.cluster.launch import rank_0
    from spillover.cluster.transport.replica_server import ReplicaServer
    from spillover.workers.messages import Outputs

    tell, counts = ReplicaServer.tell, Counter()

    def tell_until_cut(server, message):
        if isinstance(message, Outputs) and os.path.exists(os.environ["CUT_BY"]):
            for output in message.outputs:
                counts[output.request_id] += 1
                if counts[output.request_id] <= NUM_SENT:
                    tell(server, Outputs([output]))
        else:
            tell(server, message)

    ReplicaServer.tell = tell_until_cut
    rank_0._main(control.detach())


if __name__ == "__main__":
    _serve()
