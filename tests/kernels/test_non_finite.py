"""NaN and infinity stay with the sequence or token that has them, and never come back finite."""

import math
import threading

import pytest
import torch

from spillover.kernels.backends import select_kernels
from spillover.workers.distributed.parallel import TPGroup, meeting_point
from spillover.workers.loading.weights import RandomWeights
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.embedding import VocabEmbedding
from spillover.workers.models.layers.moe import mlp_of_layer
from spillover.workers.models.load import read_spec
from tests.kernels.cuda import test_triton_interpreted
from tests.kernels.cuda import triton_cases as cases
from tests.models import tiny_model

interpret = test_triton_interpreted.interpret
CPU = torch.device("cpu")
each_poison = pytest.mark.parametrize("poison", [math.nan, math.inf])


@each_poison
@pytest.mark.parametrize("name", cases.SPOILT)
def test_attention_keeps_a_spoilt_sequence_and_a_recycled_page_from_the_rest(interpret, name, poison):
    step = cases.SPOILT[name]
    interpret(cases.check_spoilt_neighbours, torch.float32, step, poison)
    for backend in ["torch"] if step.fp8 else ["torch", "cpu"]:
        cases.check_spoilt_neighbours("cpu", torch.float32, step, poison, backend)


@each_poison
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v2", "deepseek_v3"])
def test_a_token_with_no_finite_scores_is_routed_to_real_experts_and_spoils_no_other(tmp_path, family, poison):
    architecture = read_spec(tiny_model(tmp_path, family)).architecture
    x = torch.randn(6, architecture.hidden_size, generator=torch.Generator().manual_seed(0))
    for backend in ("torch", "cpu"):
        shard = Shard(architecture, RandomWeights(0, CPU), select_kernels(backend, CPU, torch.float32), TPGroup())
        mixture, spoilt = mlp_of_layer(shard, 1), x.clone()
        spoilt[::2, 5] = poison
        for chosen in mixture._router(spoilt)[0].tolist():
            assert len(set(chosen) & set(range(architecture.mixture.num_experts))) == len(chosen)
        out = mixture(spoilt)
        torch.testing.assert_close(out[1::2], mixture(x)[1::2])
        assert not out[::2].isfinite().all(-1).any()


def test_a_nan_row_at_the_edge_of_a_ranks_vocabulary_reaches_no_other_token(tiny):
    architecture, path, rows = read_spec(tiny).architecture, meeting_point(), {}

    class WithNanEdges(RandomWeights):
        def read(self, *args):
            return super().read(*args).index_fill(0, torch.tensor([0, -1]), math.nan)

    def embed(rank):
        group = TPGroup.join(path, rank, 2, uses_nccl=False)
        shard = Shard(architecture, WithNanEdges(0, CPU), select_kernels("torch", CPU, torch.float32), group)
        rows[rank] = VocabEmbedding(shard, "in", "out").embed(torch.tensor([0, 7, 200], dtype=torch.int32))

    other = threading.Thread(target=embed, args=[1])
    other.start()
    embed(0)
    other.join()
    assert [rows[rank].isfinite().all(1).tolist() for rank in (0, 1)] == [[False, True, True]] * 2
