"""What sparse attention's launches compile to for real cards, at the published models' shapes, with no GPU."""

from dataclasses import replace

import pytest
import torch

from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.sparse.indexer import SCRATCH_BYTES
from spillover.kernels.types import KVScales
from tests.kernels.cuda.test_triton_compiled import CARDS, card, ids, resource_usage  # noqa: F401
from tests.kernels.cuda.triton_cases import make_batch
from tests.kernels.sparse_cases import DEEPSEEK

MODELS = {
    "DeepSeek V3.2 at TP 8": DEEPSEEK,
    "GLM-5 at TP 2, in FP8": replace(DEEPSEEK, index_heads=32, heads=32, kv_scales=KVScales(0.5, 0.5)),
}
CONTEXT = 163840


def run_step(kernels, model, seqs, offset=0, is_graphed=False):
    """Each of `seqs` is a length and a number of query tokens."""
    num_tokens, dim = sum(new for _, new in seqs), model.rank + model.rope_dim
    batch = make_batch([(row, *seq) for row, seq in enumerate(seqs)], torch.empty(0), "meta", is_graphed=is_graphed)
    batch = replace(batch, page_table=ids(64 * CONTEXT // 64, offset).view(64, -1))
    empty = torch.empty(0, dtype=kernels.dtype, device="meta").new_empty
    kv_dtype = torch.float8_e4m3fn if model.kv_scales else kernels.dtype
    kv = empty(8192, 1, 1, model.page_size, model.index_dim + dim, dtype=kv_dtype)
    q = empty(num_tokens, model.index_heads, model.index_dim)
    k, weights = empty(num_tokens, model.index_dim + model.index_heads).tensor_split([model.index_dim], dim=1)
    norm, cos_sin = empty(model.index_dim).float(), empty(CONTEXT, model.rope_dim).float()
    kernels.index_key(q, k, (norm, norm, 1e-6), ids(num_tokens, offset), cos_sin)
    choice = kernels.choose_tokens(q, weights, kv, batch, model.top_k)
    kernels.sparse_attention(empty(num_tokens, model.heads, dim), kv, choice, model.spec)


@pytest.mark.parametrize("name", MODELS)
def test_the_warm_up_compiles_every_kernel_and_none_spills(card, name, tmp_path):  # noqa: F811
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16, False, CARDS[card.arch])
    for num_tokens in (3, 1):
        run_step(kernels, MODELS[name], [(num_tokens, num_tokens)])
    warm = set().union(*card.variants.values())
    assert set(card.variants) == {"_index_key", "_score", "_choose", "_attend", "_merge"}
    for kernel in warm:
        usage = resource_usage(kernel, tmp_path)
        assert usage["STACK"] == usage["LOCAL"] == 0, kernel.name
        assert kernel.metadata.shared <= CARDS[card.arch].shared_bytes, kernel.name

    run_step(kernels, MODELS[name], [(77, 1), (CONTEXT - 1, 8191)], offset=1)
    run_step(kernels, MODELS[name], [(5000, 1)] * 48, is_graphed=True)
    assert set().union(*card.variants.values()) == warm
    assert kernels._attention.scratch._memory.nbytes == SCRATCH_BYTES
