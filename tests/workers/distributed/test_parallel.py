import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spillover.workers.distributed import parallel
from spillover.workers.distributed.parallel import LostRankError, TPGroup, meeting_point, split_heads
from spillover.workers.rank.rank import failure
from tests.cluster.network import at_home


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (32, 8), (28, 4), (6, 6), (8, 1)])
def test_at_any_tp_size_each_query_head_has_one_rank_and_each_stored_object_one_writer(num_heads, num_kv_heads):
    for size in range(1, num_heads + 1):
        shards = [split_heads(num_heads, num_kv_heads, size, rank) for rank in range(size)]
        assert [head for heads, _ in shards for head in heads] == list(range(num_heads))
        for heads, shares in shards:
            assert sorted({head // (num_heads // num_kv_heads) for head in heads}) == [share.head for share in shares]
        for name in (bytes([0, 0, 0, byte]) for byte in range(8)):
            writers = [share.head for _, shares in shards for share in shares if share.stores(name)]
            assert writers == list(range(num_kv_heads))


@pytest.mark.timeout(20)
def test_closing_goes_on_while_nccl_waits_for_a_graph_to_be_destroyed(monkeypatch):
    monkeypatch.setattr(parallel, "_ABORT_S", 0.01)
    graphs_gone, aborted = threading.Event(), threading.Event()
    TPGroup(0, 2, SimpleNamespace(abort=lambda: graphs_gone.wait() and aborted.set())).abort()
    graphs_gone.set()
    assert aborted.wait(15)


@at_home
def test_ranks_meet_without_asking_dns():
    """A query would find no route here, which the kernel counts."""
    path = meeting_point()
    with ThreadPoolExecutor(2) as threads:
        sums = threads.map(lambda rank: TPGroup.join(path, rank, 2, False).sum(torch.ones(1)).item(), range(2))
        assert list(sums) == [2, 2]
    names, values = (line.split() for line in Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
    assert values[names.index("OutNoRoutes")] == "0"


def test_a_rank_that_loses_its_peer_says_so_without_a_traceback_and_blames_no_request(caplog):
    path = meeting_point()
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: TPGroup.join(path, rank, 2, False), range(2)))
    del groups[0]
    with pytest.raises(LostRankError) as raised:
        groups[0].sum(torch.ones(4))
    failed = failure(1, raised.value)
    assert failed.reason.startswith("rank 1 lost touch with another rank")
    assert not failed.is_raised
    assert not caplog.records
