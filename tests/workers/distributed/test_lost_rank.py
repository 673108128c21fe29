"""The message names the rank that died, though a broken collective brings the news first."""

import threading
import time

import pytest

from spillover import ReplicaError
from spillover.workers.distributed.collectives import LostRankError
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank import rank
from tests.engines import greedy, start
from tests.workers.rank import test_graphs

ranks_as_threads = test_graphs.ranks_as_threads


@pytest.mark.usefixtures("ranks_as_threads")
@pytest.mark.parametrize("is_starting", [False, True])
def test_a_dead_rank_is_named_when_its_link_breaks_after_a_collective(tiny, monkeypatch, is_starting):
    channels, connect = [], rank.connect_to_scheduler
    monkeypatch.setattr(rank, "connect_to_scheduler", lambda *args: channels.append(connect(*args)) or channels[0])

    def broken(group, x):
        if group.rank == 0:
            threading.Timer(0.4, channels[0].hang_up).start()
        else:
            time.sleep(0.8)
        raise LostRankError("Connection closed by peer")

    def serve():
        if is_starting:
            monkeypatch.setattr(TPGroup, "sum", broken)
        with start(tiny, tp_size=2, skip_tokenizer_init=True) as engine:
            monkeypatch.setattr(TPGroup, "sum", broken)
            engine.generate([1, 2], greedy())

    with pytest.raises(ReplicaError, match=r"rank 1 \(process \d+\) has died"):
        serve()
