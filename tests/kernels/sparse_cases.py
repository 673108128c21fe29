"""Checks of sparse attention's kernels against the reference, for the CPU, Triton's interpreter and a GPU.

Slots that no sequence has written hold NaN. The indexer's inputs are small whole numbers, so that its scores are exact
in every dtype and order of addition: choices must then be equal, and ties are common.
"""

from dataclasses import dataclass, replace

import torch

from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionSpec, KVScales
from tests.kernels.cuda.triton_cases import TOLERANCE, make_batch

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


@dataclass(frozen=True)
class Step:
    decodes: tuple = ()  # sequence lengths
    drafts: tuple = ()  # (cached tokens, query tokens); each token is a sequence of the batch
    prefills: tuple = ()  # (cached tokens, query tokens)
    top_k: int = 11
    index_heads: int = 5
    index_dim: int = 22
    heads: int = 3
    rank: int = 20
    rope_dim: int = 6
    page_size: int = 16
    kv_scales: KVScales | None = None  # makes the pool FP8
    spread: float = 1.0  # of the index keys; with 0 all scores tie

    @property
    def spec(self):
        return AttentionSpec((self.rank + self.rope_dim) ** -0.5, value_dim=self.rank, kv_scales=self.kv_scales)


MIXED = Step(decodes=(70, 3), drafts=((10, 3),), prefills=((0, 14), (61, 5)))
DEEPSEEK = Step(top_k=2048, index_heads=64, index_dim=128, heads=16, rank=512, rope_dim=64, page_size=64)
STEPS = {
    "mixed": MIXED,
    "decodes around the top k": Step(decodes=(1, 10, 11, 12, 17), page_size=4),
    "a long context among short ones": Step(decodes=(20, 2300, 5)),
    "more ties than lanes": Step(decodes=(300,), prefills=((280, 2),), spread=0.0),
    "two blocks of heads": Step(decodes=(40,), heads=130, index_heads=33),
    "split keys": Step(decodes=(400,), top_k=150),
    "one short context in split keys": Step(decodes=(2,), top_k=150),
}
FP8 = replace(MIXED, kv_scales=KVScales(0.375, 0.375))


class Inputs:
    def __init__(self, step, device="cpu", dtype=torch.float32, is_whole=True):
        torch.manual_seed(0)
        spans = [(length - 1, 1) for length in step.decodes] + [*step.drafts, *step.prefills]
        counts = [-(-(cached + new) // step.page_size) for cached, new in spans]
        dim, rounded = step.rank + step.rope_dim, torch.round if is_whole else torch.clone
        kv = torch.full((sum(counts) + 1, 1, 1, step.page_size, step.index_dim + dim), torch.nan)
        self.table = torch.zeros(len(spans), max(counts) + 1, dtype=torch.int32)
        self.seqs, self.slots = [], []
        for row, ((cached, new), pages) in enumerate(
            zip(spans, (torch.randperm(sum(counts)) + 1).split(counts), strict=True)
        ):
            self.table[row, : len(pages)] = pages
            slots = (pages[:, None] * step.page_size + torch.arange(step.page_size)).flatten()[: cached + new]
            keys = rounded(step.spread * torch.randn(len(slots), step.index_dim))
            kv.flatten(0, 3)[slots] = torch.cat([keys, torch.randn(len(slots), dim)], dim=1)
            is_draft = 0 <= row - len(step.decodes) < len(step.drafts)
            self.seqs += [(row, cached + 1 + i, 1) for i in range(new)] if is_draft else [(row, cached + new, new)]
            self.slots.append(slots)
        self.step, self.device = step, device
        self.kv = kv.to(device, torch.float8_e4m3fn if step.kv_scales else dtype)
        # They are parts of one tensor, as they are between piecewise graphs.
        sizes = [step.heads * dim, step.index_heads * step.index_dim, step.index_heads]
        packed = torch.randn(sum(new for _, new in spans), sum(sizes))
        packed[:, sizes[0] :] = rounded(packed[:, sizes[0] :])
        q, index_q, self.weights = packed.to(device, dtype).split(sizes, dim=1)
        self.q, self.index_q = q.unflatten(1, (step.heads, -1)), index_q.unflatten(1, (step.index_heads, -1))

    def run(self, kernels, seqs=None, tokens=slice(None), is_graphed=False):
        """The choice and attention's result."""
        batch = make_batch(seqs or self.seqs, self.table, self.device, is_graphed=is_graphed)
        choice = kernels.choose_tokens(self.index_q[tokens], self.weights[tokens], self.kv, batch, self.step.top_k)
        return choice.cpu(), kernels.sparse_attention(self.q[tokens], self.kv, choice, self.step.spec).cpu()


def backend(name, device, dtype, is_batch_invariant=False):
    return select_kernels(name, torch.device(device), dtype, None, is_batch_invariant)


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.float(), expected.float(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def check_step(name, device, dtype, step):
    inputs = Inputs(step, device, dtype)
    (choice, out), (expected_choice, expected) = inputs.run(backend(name, device, dtype)), inputs.run(REFERENCE)
    assert torch.equal(choice, expected_choice)
    assert_close(out, expected, dtype)


def check_index_key(name, device, dtype, step):
    torch.manual_seed(0)
    dim = step.index_dim
    q, k = torch.randn(5, step.index_heads, dim).to(device, dtype), torch.randn(5, dim + 3).to(device, dtype)[:, :dim]
    norm = torch.randn(dim, device=device), torch.randn(dim, device=device), 0.1
    rope = torch.randperm(9, dtype=torch.int32)[:5].to(device), torch.rand(9, step.rope_dim, device=device)
    wide_q = q.to(torch.float32, copy=True)
    expected = REFERENCE.index_key(wide_q, k.float(), norm, *rope)
    assert_close(backend(name, device, dtype).index_key(q, k, norm, *rope), expected, dtype)
    assert_close(q, wide_q, dtype)


def check_spoilt_key(name, device, dtype):
    """The tokens that score a key of NaN get NaN. Those before it, and other sequences, are as they were."""
    inputs, kernels = Inputs(Step(decodes=(30,), prefills=((20, 4),)), device, dtype), backend(name, device, dtype)
    _, expected = inputs.run(kernels)
    inputs.kv.flatten(0, 3)[inputs.slots[1][22], 1] = torch.nan
    choice, out = inputs.run(kernels)
    assert torch.equal(out[:3], expected[:3])
    assert (choice[3:] == -1).all()
    assert out[3:].isnan().all()


def check_invariance(name, device, dtype, step):
    """Each token alone, as a decode in a graph, has the bits that it has in the whole step."""
    inputs, kernels = Inputs(step, device, dtype, is_whole=False), backend(name, device, dtype, True)
    choice, out = inputs.run(kernels)
    alone = [(row, length - new + 1 + i, 1) for row, length, new in inputs.seqs for i in range(new)]
    for token in {0, len(alone) // 2, len(alone) - 1}:
        own_choice, own = inputs.run(kernels, [alone[token]], slice(token, token + 1), is_graphed=True)
        assert torch.equal(own_choice[0], choice[token])
        assert torch.equal(own[0], out[token])
