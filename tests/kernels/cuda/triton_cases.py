"""Checks of the Triton backend against the reference, shared by the interpreter's tests and the GPU's.

Everything that a kernel must not read holds NaN, and everything that it must not write is compared afterwards.
"""

import itertools
import math
import mmap
from dataclasses import dataclass, replace

import numpy as np
import torch

from spillover.kernels.backends import select_kernels
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.card import A100, Card, read_card
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, AttentionSpec, HostBatch, KVScales
from tests.kernels.cuda.cards import H100

REFERENCE = TorchKernels(torch.device("cpu"), torch.float64)
FP8 = torch.float8_e4m3fn
# TF32 errs by about 1e-3, so float32's bound also shows that the products are true float32.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Step:
    decodes: tuple = ()  # sequence lengths
    drafts: tuple = ()  # (cached tokens, query tokens); each token is a sequence of the batch
    prefills: tuple = ()  # (cached tokens, query tokens)
    kv_heads: int = 2
    group: int = 4
    dim: int = 64
    page_size: int = 16
    num_sms: int | None = None  # steers the number of splits
    card: Card | None = None  # whose tiles the interpreter takes; a GPU takes its own
    far: bool = False  # the pages lie past element 2**31 of the pool
    is_view: bool = False  # the layer has only some of the pool's heads
    window: int = 0
    soft_cap: float = 0.0
    value_dim: int = 0  # makes it MLA
    fp8: bool = False
    kv_scales: KVScales | None = None
    sinks: tuple = ()  # of each head

    @property
    def spec(self):
        return self.spec_on("cpu")

    def spec_on(self, device):
        sinks = torch.tensor(self.sinks, device=device) if self.sinks else None
        return AttentionSpec(self.dim**-0.5, self.window, self.soft_cap, self.value_dim, self.kv_scales, sinks)


SCALED = {"fp8": True, "kv_scales": KVScales(1.75, 0.375)}
SCALED_LATENT = {"fp8": True, "kv_scales": KVScales(0.375, 0.375)}
TINY_MLA = Step(decodes=(70, 3), prefills=((0, 20), (61, 9)), kv_heads=1, dim=48, value_dim=32)
MLA = Step(decodes=(70,), prefills=((62, 5),), kv_heads=1, group=16, dim=576, value_dim=512, page_size=64)
HIT = Step(decodes=(150,), prefills=((600, 20), (3, 12)), kv_heads=1, num_sms=8)
SINKS = (6.0, -200.0, 200.0, 1.5)  # The exponential of either large one is out of float32's range.
STEPS = {
    "one token": Step(decodes=(1,), prefills=((0, 1),)),
    "mixed": Step(decodes=(70, 3), prefills=((0, 37), (50, 1), (61, 9))),
    "prefills around tile edges": Step(prefills=((0, 32), (0, 31), (0, 33), (64, 64), (63, 2)), kv_heads=1),
    "many short prefills": Step(decodes=(5,), prefills=tuple((n, n % 3 + 1) for n in range(11)), kv_heads=1),
    "decodes around page edges": Step(decodes=(15, 16, 17, 63, 64, 65), kv_heads=1, num_sms=1),
    "decodes around split edges": Step(decodes=(127, 128, 129, 256, 257), kv_heads=1, num_sms=2),
    "more splits than blocks": Step(decodes=(130,), kv_heads=1, num_sms=132),
    "more splits than a merge's lanes": Step(decodes=(2300,), kv_heads=1, group=2, dim=16, page_size=64, num_sms=132),
    "one long decode among short ones": Step(decodes=(3, 700, 64, 20), kv_heads=1, num_sms=4),
    "drafts": Step(decodes=(9,), drafts=((300, 3), (61, 7), (0, 2)), prefills=((5, 11),), kv_heads=1, num_sms=8),
    "a short prompt after a long hit": HIT,
    "a long hit with a window, soft cap and FP8": replace(HIT, window=530, soft_cap=1.5, fp8=True),
    "a long hit under MLA": replace(HIT, dim=48, value_dim=32),
    "a long hit with a soft cap and KV scales": replace(HIT, soft_cap=1.5, **SCALED),
    "no grouping": Step(decodes=(40,), prefills=((5, 140),), group=1),
    "group of 3": Step(decodes=(90,), prefills=((23, 50),), kv_heads=3, group=3, page_size=64),
    "group of 7": Step(decodes=(33,), prefills=((9, 40),), group=7, dim=128),
    "group wider than a tile": Step(decodes=(70,), prefills=((30, 5),), group=40, dim=16),
    "dim 256": Step(decodes=(50,), prefills=((20, 40),), kv_heads=1, group=2, dim=256),
    "dim 512": Step(decodes=(50,), prefills=((20, 9),), kv_heads=1, group=8, dim=512),
    "some of the pool's heads": Step(decodes=(70, 3), prefills=((13, 30),), is_view=True),
    "dim 80": Step(decodes=(50,), prefills=((20, 20),), dim=80),
    "dim 6": Step(decodes=(50,), prefills=((20, 20),), dim=6),
    "token wider than a write block": Step(decodes=(9,), prefills=((0, 3),), kv_heads=9, group=1, dim=128),
    "pages of 4": Step(decodes=(67, 4), prefills=((13, 30),), page_size=4),
    "pages of 256": Step(decodes=(300,), prefills=((250, 10),), kv_heads=1, page_size=256),
    "far pages of 4": Step(decodes=(20,), prefills=((10, 9),), page_size=4, far=True),
    "far pages of 64": Step(decodes=(70,), prefills=((60, 9),), page_size=64, far=True),
    "window edges in decode": Step(decodes=(39, 40, 41, 103, 104, 105), kv_heads=1, window=40, num_sms=1),
    "window in split decode": Step(decodes=(600, 150, 1), kv_heads=1, window=150, num_sms=4),
    "window in prefill": Step(prefills=((0, 140), (102, 2), (200, 40)), kv_heads=1, window=40),
    "window over pages of 4": Step(decodes=(43, 90), drafts=((70, 5),), prefills=((77, 9),), page_size=4, window=9),
    "window under MLA, in FP8": replace(TINY_MLA, window=9, page_size=4, fp8=True),
    "window of 1": Step(decodes=(65,), prefills=((60, 9),), window=1),
    "sinks": Step(decodes=(70, 1), prefills=((0, 20),), window=40, sinks=(*SINKS, -1.0, 3.0, 0.5, 2.5)),
    "sinks after a long hit, with KV scales": replace(HIT, drafts=((254, 4),), sinks=SINKS, **SCALED),
    "soft cap": Step(decodes=(70,), prefills=((20, 20),), soft_cap=1.5),
    "window, soft cap and FP8": Step(decodes=(170,), prefills=((130, 9),), window=40, soft_cap=1.5, fp8=True),
    "FP8": Step(decodes=(70, 3), prefills=((0, 37), (61, 9)), dim=128, page_size=64, fp8=True),
    "tiny MLA": TINY_MLA,
    "tiny MLA, ragged": replace(TINY_MLA, group=3, dim=26, value_dim=20, page_size=4),
    "tiny MLA, far, in FP8": replace(TINY_MLA, far=True, fp8=True),
    "tiny MLA with a KV scale": replace(TINY_MLA, **SCALED_LATENT),
    "MLA": MLA,
    "MLA in FP8": replace(MLA, fp8=True),
    "MLA with 128 heads": replace(MLA, decodes=(40,), prefills=((30, 2),), group=128, num_sms=4),
}
TILED = Step(drafts=((270, 5),), prefills=((520, 35),), kv_heads=1, dim=128, page_size=64, num_sms=4)
CARDS_TILES = {
    "A100": replace(TILED, card=A100),
    "H100": replace(TILED, card=H100),
    "H100, dim 256": replace(TILED, card=H100, dim=256, group=2, window=300),
}
MIXED = Step(decodes=(20, 3), prefills=((0, 7), (13, 9), (5, 2)), kv_heads=1, dim=32)
SPOILT = {"plain": MIXED, "FP8": replace(MIXED, fp8=True), "MLA": replace(MIXED, dim=48, value_dim=32)}
ROPES = {  # a step, and its RoPE dim
    "whole heads": (Step(decodes=(70,), prefills=((13, 5),), kv_heads=8, dim=128), 128),
    "ragged blocks of heads": (Step(decodes=(70,), prefills=((13, 2),), kv_heads=9, group=3, dim=80), 80),
    "part of a head": (Step(decodes=(70,), prefills=((13, 5),), dim=26), 6),
    "FP8": (STEPS["window, soft cap and FP8"], 64),
    "tiny MLA": (replace(TINY_MLA, prefills=((13, 5),)), 16),
    "MLA": (MLA, 64),
    "MLA in FP8": (STEPS["MLA in FP8"], 64),
    # The keys saturate, and many of the values are subnormal.
    "KV scales": (Step(prefills=((13, 9),), fp8=True, kv_scales=KVScales(3 / 1024, 96.0)), 32),
    "MLA with a KV scale": (replace(MLA, **SCALED_LATENT), 64),
}


def triton_kernels(device, dtype, step=MIXED, is_batch_invariant=False):
    card = (device == "cpu" and step.card) or read_card(torch.device(device))
    card = card._replace(num_sms=step.num_sms or card.num_sms)
    return TritonKernels(torch.device(device), dtype, is_batch_invariant, card)


def attend(kernels, q, kv, batch, spec):
    kernels.plan_attention(batch)
    return kernels.attention(q, kv, batch, spec)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.cpu().contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def ids(values, device):
    """An int32 view that starts at an odd element, as a slice of a packed metadata buffer may."""
    return torch.tensor([-1, *values], dtype=torch.int32, device=device)[1:]


@dataclass
class Inputs:
    """A step on the CPU, whose own K and V are not yet in the pool. Page 0 is all NaN and belongs to no sequence."""

    step: Step
    qkv: torch.Tensor  # [tokens, heads + 2 * kv heads, dim]
    kv: torch.Tensor
    query_lens: list
    seq_lens: list
    rows: list
    page_table: torch.Tensor
    slots: list

    def split(self, device, dtype):
        heads = self.step.kv_heads
        q, k, v = self.qkv.to(device, dtype).split([heads * self.step.group, heads, heads], dim=1)
        return q, k, None if self.step.value_dim else v.contiguous()  # so that the token strides of K and V differ

    def batch(self, device, first_page=0):
        first_draft = len(self.step.decodes)
        seqs = []
        for index, (row, seq_len, new) in enumerate(zip(self.rows, self.seq_lens, self.query_lens, strict=True)):
            is_draft = first_draft <= index < first_draft + len(self.step.drafts)
            seqs += [(row, seq_len - new + 1 + i, 1) for i in range(new)] if is_draft else [(row, seq_len, new)]
        slots = [slot + first_page * self.step.page_size for slot in self.slots]
        return make_batch(seqs, self.page_table + first_page, device, slots)


def make_batch(seqs, page_table, device, slots=(), is_graphed=False):
    """Each of `seqs` is a row, a length and a number of query tokens."""
    rows, seq_lens, query_lens = zip(*seqs, strict=True)
    lists = [list(itertools.accumulate(query_lens, initial=0)), seq_lens, rows]
    return AttentionBatch(
        *(ids(values, device) for values in lists),
        page_table=page_table.to(device),
        slots=ids(slots, device),
        num_decodes=len(list(itertools.takewhile(lambda new: new == 1, query_lens))),
        max_query_len=max(query_lens),
        max_seq_len=2**17 if is_graphed else max(seq_lens),
        host=HostBatch(*map(np.array, lists), page_table.numpy()),
        is_graphed=is_graphed,
    )


def build_inputs(step, dtype):
    torch.manual_seed(0)
    spans = [(length - 1, 1) for length in step.decodes] + [*step.drafts, *step.prefills]
    seq_lens = [cached + new for cached, new in spans]
    page_counts = [-(-length // step.page_size) for length in seq_lens]
    shape = (sum(page_counts) + 1, 1 if step.value_dim else 2, step.kv_heads, step.page_size, step.dim)
    kv = torch.full(shape, math.nan).to(FP8 if step.fp8 else dtype)
    page_table = torch.zeros(len(spans) + 2, max(page_counts) + 3, dtype=torch.int32)
    rows = torch.randperm(len(page_table))[: len(spans)].tolist()
    shuffled = (torch.randperm(len(kv) - 1) + 1).split(page_counts)
    slots = []
    for (cached, new), row, pages in zip(spans, rows, shuffled, strict=True):
        page_table[row, : len(pages)] = pages
        page_table[row, -1] = 2**20  # stale, and outside the pool
        positions = torch.arange(cached + new)
        seq_slots = pages[positions // step.page_size] * step.page_size + positions % step.page_size
        k, v = torch.randn(2, cached, step.kv_heads, step.dim).to(dtype)
        REFERENCE.write_kv(k, None if step.value_dim else v, kv, seq_slots[:cached])
        slots += seq_slots[cached:].tolist()
    qkv = torch.randn(len(slots), step.kv_heads * (step.group + 2), step.dim).to(dtype)
    return Inputs(step, qkv, kv, [new for _, new in spans], seq_lens, rows, page_table, slots)


def among_other_heads(kv):
    """A copy in every second head of a larger pool, from its fourth on."""
    pool = kv.new_full((*kv.shape[:2], 2 * kv.shape[2] + 3, *kv.shape[3:]), math.nan)
    return pool[:, :, 3::2].copy_(kv)


def check_step(device, dtype, step):
    """Writes a step's K and V, and then attends."""
    kernels = triton_kernels(device, dtype, step)
    inputs = build_inputs(step, dtype)

    first_page = 2**31 // inputs.kv[0].numel() + 1 if step.far else 0
    kv = sparse_empty((first_page + len(inputs.kv), *inputs.kv.shape[1:]), inputs.kv.dtype, device)
    kv = among_other_heads(kv) if step.is_view else kv
    kv[first_page:] = inputs.kv
    q, k, v = inputs.split(device, dtype)
    batch = inputs.batch(device, first_page)
    kernels.write_kv(k, v, kv, batch.slots)
    if step.window:  # A page wholly behind the window has been freed, and may hold NaN.
        for row, seq_len, query_len in zip(inputs.rows, inputs.seq_lens, inputs.query_lens, strict=True):
            num_skipped = max(0, seq_len - query_len + 1 - step.window)
            batch.page_table[row, : num_skipped // step.page_size] = first_page
    out = attend(kernels, q, kv, batch, step.spec_on(device))

    q, k, v = inputs.split("cpu", dtype)
    batch = inputs.batch("cpu")
    REFERENCE.write_kv(k, v, inputs.kv, batch.slots)
    assert_same_bits(kv[first_page:], inputs.kv)
    assert out.dtype == dtype
    assert out.is_contiguous()
    expected = REFERENCE.attention(q.double(), inputs.kv.double(), batch, step.spec)
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=0)


def check_rope_and_write(device, dtype, step, rope_dim):
    inputs = build_inputs(step, dtype)
    positions = torch.randint(100, (len(inputs.slots),)).tolist()
    # With few bits in every factor the products are exact, so a fused multiply-add cannot change a result.
    inputs.qkv = inputs.qkv.bfloat16().to(dtype)
    cos_sin = torch.randint(-128, 129, (100, rope_dim)) / 128

    def run(kernels, device):
        q, k, v = replace(inputs, qkv=inputs.qkv.clone()).split(device, dtype)
        kv = inputs.kv.to(device, copy=True)
        rope, slots = (ids(positions, device), cos_sin.to(device)), ids(inputs.slots, device)
        kernels.rope_and_write_kv(q, k, v, *rope, kv, slots, step.kv_scales)
        kernels.rope(alone := replace(inputs, qkv=inputs.qkv.clone()).split(device, dtype)[0], *rope)
        return q, kv, alone

    for actual, expected in zip(run(triton_kernels(device, dtype), device), run(REFERENCE, "cpu"), strict=True):
        assert_same_bits(actual, expected)


def check_fp8_conversions(device, dtype, by_bits=True):
    """Writes every 16-bit pattern, so every tie, subnormal and overflow, and reads back every FP8 number."""
    card = read_card(torch.device(device))
    kernels = TritonKernels(torch.device(device), dtype, card=card._replace(arch=80) if by_bits else card)
    patterns = torch.arange(-(2**15), 2**15).short().view(dtype if dtype.itemsize == 2 else torch.float16)
    values = patterns.to(dtype).view(16, 16, 256)
    kv = torch.empty(1, 1, 16, 16, 256, dtype=FP8, device=device)
    kernels.write_kv(values.to(device), None, kv, ids(range(16), device))
    written, is_nan = kv[0, 0].transpose(0, 1).cpu().float(), ~values.isfinite()
    assert torch.equal(written.isnan(), is_nan)
    assert_same_bits(written[~is_nan], values[~is_nan].clamp(-448, 448).to(FP8).float())

    # Attention to a single key returns its value.
    inputs = build_inputs(Step(decodes=(1,), dim=128, group=1, fp8=True), dtype)
    numbers = torch.arange(256).byte().view(FP8).float().nan_to_num().view(1, 2, 128)
    batch = inputs.batch(device)
    REFERENCE.write_kv(torch.zeros_like(numbers), numbers, inputs.kv, batch.slots.cpu())
    out = attend(kernels, inputs.split(device, dtype)[0], inputs.kv.to(device), batch, inputs.step.spec)
    assert torch.equal(out.cpu().float(), numbers)
    REFERENCE.write_kv(torch.zeros_like(numbers), numbers + math.nan, inputs.kv, batch.slots.cpu())
    out = attend(kernels, inputs.split(device, dtype)[0], inputs.kv.to(device), batch, inputs.step.spec)
    assert out.isnan().all()


def check_padded_decodes(device, dtype, step, num_sms):
    """Rows that pad a graph's bucket have a length of 0 or 1, and share one slot of a scratch page."""
    kernels = triton_kernels(device, dtype, replace(step, num_sms=num_sms))
    inputs = build_inputs(replace(step, decodes=(170, 1, 1, 1), prefills=()), dtype)
    inputs.seq_lens[2:], inputs.rows[2:], inputs.slots[2:] = [0, 0], [inputs.rows[1]] * 2, [inputs.slots[1]] * 2
    q, k, v = inputs.split(device, dtype)
    kv, batch = inputs.kv.to(device), replace(inputs.batch(device), is_graphed=True)
    kernels.write_kv(k, v, kv, batch.slots)
    out = attend(kernels, q, kv, batch, step.spec)

    first = replace(inputs, query_lens=[1], seq_lens=inputs.seq_lens[:1], rows=inputs.rows[:1]).batch("cpu")
    expected = REFERENCE.attention(q[:1].cpu().double(), kv.cpu().double(), first, step.spec)
    torch.testing.assert_close(out[:1].cpu().double(), expected, atol=TOLERANCE[dtype], rtol=0)
    assert out[1].isfinite().all()
    assert not out[2:].any()


def check_spoilt_neighbours(device, dtype, step, poison, backend="triton"):
    """Every other sequence is `poison`, and so is every unwritten slot. The rest must come out bit for bit the same."""
    kernels, inputs = select_kernels(backend, torch.device(device), dtype), build_inputs(step, dtype)
    is_spoilt = (torch.arange(len(inputs.rows)) % 2 == 0).repeat_interleave(torch.tensor(inputs.query_lens))

    def run(unwritten):
        q, k, v = inputs.split(device, dtype)
        kv, batch = inputs.kv.float().nan_to_num(unwritten).to(device, inputs.kv.dtype), inputs.batch(device)
        kernels.write_kv(k, v, kv, batch.slots)
        return attend(kernels, q, kv, batch, step.spec).cpu()

    expected = run(0.0)
    inputs.qkv[is_spoilt, step.kv_heads * step.group :] = poison  # The queries stay finite, so the pool must carry it.
    out = run(poison)
    assert_same_bits(out[~is_spoilt], expected[~is_spoilt])
    assert not out[is_spoilt].isfinite().all(-1).any()


def sparse_empty(shape, dtype, device):
    """On the CPU, only the parts that are touched cost memory."""
    if device != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)
