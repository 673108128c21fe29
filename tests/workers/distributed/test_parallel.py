import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spillover.workers.distributed import nccl, one_shot, shared_memory
from spillover.workers.distributed.collectives import LostRankError
from spillover.workers.distributed.nccl import NcclCollectives
from spillover.workers.distributed.one_shot import OneShotAllReduce
from spillover.workers.distributed.parallel import TPGroup, dist, meeting_point, split_heads
from spillover.workers.rank.rank import failure
from tests.cluster.network import at_home


def on_all(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def through_shared_memory(size):
    path = meeting_point()
    return on_all(lambda rank: TPGroup.join(path, rank, size, False), range(size))


def through_torch(size, is_batch_invariant=True):
    """What GPUs run, over gloo, which torch gives the same interface as NCCL."""
    path = meeting_point()

    def join(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        backend = dist.ProcessGroupGloo(dist.FileStore(path), rank, size, options)
        return TPGroup(rank, size, NcclCollectives(backend, is_batch_invariant))

    return on_all(join, range(size))


@pytest.mark.parametrize("joined", [through_shared_memory, through_torch])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_is_in_the_order_of_the_ranks_at_every_size(joined, dtype, monkeypatch):
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 1024)
    monkeypatch.setattr(nccl, "ORDERED_PIECE_BYTES", 1024)
    parts = torch.randn(3, 50, 37, generator=torch.Generator().manual_seed(0)).to(dtype)

    def run(group):
        for count in (50, 0, 1, 7):
            ours = parts[group.rank, :count]
            assert torch.equal(group.sum(ours.clone()), (parts[0] + parts[1] + parts[2])[:count])
            assert torch.equal(group.broadcast(ours.clone()), parts[0, :count])
        assert torch.equal(group.concatenate(parts[0][:, group.part(37)], 37), parts[0])

    on_all(run, joined(3))


def test_ranks_that_have_diverged_do_not_go_on():
    def run(group):
        with pytest.raises(RuntimeError, match="different sizes"):
            group.sum(torch.ones(4 + group.rank))

    on_all(run, through_shared_memory(2))


@pytest.mark.timeout(20)
def test_an_abort_frees_a_rank_that_waits_for_one_that_hangs():
    waiting, _hung = through_shared_memory(2)
    threading.Timer(0.05, waiting.abort).start()
    with pytest.raises(LostRankError):
        waiting.sum(torch.ones(4))


@pytest.mark.timeout(60)
def test_all_ranks_keep_to_nccl_and_say_why_if_one_has_no_symmetric_memory(monkeypatch, caplog):
    lacking, path = threading.local(), meeting_point()

    def require_nvlink(devices):
        if lacking.is_true:
            raise RuntimeError("NVLink does not join all the GPUs")

    def opens(group):
        lacking.is_true = group.rank == 0
        return OneShotAllReduce(dist.FileStore(path), group.rank, 2, torch.device("cpu")).open(group.collectives)

    monkeypatch.setattr(one_shot, "_require_nvlink", require_nvlink)
    with caplog.at_level("INFO", "spillover"):
        assert on_all(opens, through_torch(2, is_batch_invariant=False)) == [False, False]
    assert caplog.messages == ["all-reduces use NCCL at every size, since NVLink does not join all the GPUs"]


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
    monkeypatch.setattr(nccl, "_ABORT_S", 0.01)
    graphs_gone, aborted = threading.Event(), threading.Event()
    NcclCollectives(SimpleNamespace(abort=lambda: graphs_gone.wait() and aborted.set())).abort()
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
    groups = through_shared_memory(2)
    del groups[0]
    with pytest.raises(LostRankError) as raised:
        groups[0].sum(torch.ones(4))
    failed = failure(1, raised.value)
    assert failed.reason.startswith("rank 1 lost touch with another rank")
    assert not failed.is_raised
    assert not caplog.records
