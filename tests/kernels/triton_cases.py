"""Checks of the Triton backend against the reference, shared by the interpreter's tests and the GPU's.

Everything that a kernel must not read holds NaN, and everything that it must not write is compared afterwards.
"""

import itertools
import math
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import AttentionBatch, AttentionSpec, TorchKernels

REFERENCE = TorchKernels(torch.device("cpu"), torch.float64)
# TF32 errs by about 1e-3, so float32's bound also shows that the products are true float32.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Step:
    decodes: tuple = ()  # sequence lengths
    prefills: tuple = ()  # (cached tokens, query tokens)
    kv_heads: int = 2
    group: int = 4
    dim: int = 64
    page_size: int = 16
    num_sms: int | None = None  # steers the number of splits
    far: bool = False  # the pages lie past element 2**31 of the pool


STEPS = {
    "one token": Step(decodes=(1,), prefills=((0, 1),)),
    "mixed": Step(decodes=(70, 3), prefills=((0, 37), (50, 1), (61, 9))),
    "prefills around tile edges": Step(prefills=((0, 32), (0, 31), (0, 33), (64, 64), (63, 2)), kv_heads=1),
    "many short prefills": Step(decodes=(5,), prefills=tuple((n, n % 3 + 1) for n in range(11)), kv_heads=1),
    "decodes around page edges": Step(decodes=(15, 16, 17, 63, 64, 65), kv_heads=1, num_sms=1),
    "decodes around split edges": Step(decodes=(127, 128, 129, 256, 257), kv_heads=1, num_sms=2),
    "more splits than blocks": Step(decodes=(130,), kv_heads=1, num_sms=132),
    "every split in use": Step(decodes=(2048,), kv_heads=1, group=2, dim=16, page_size=64, num_sms=132),
    "no grouping": Step(decodes=(40,), prefills=((5, 140),), group=1),
    "group of 3": Step(decodes=(90,), prefills=((23, 50),), kv_heads=3, group=3, page_size=64),
    "group of 7": Step(decodes=(33,), prefills=((9, 40),), group=7, dim=128),
    "group wider than a tile": Step(decodes=(70,), prefills=((30, 5),), group=40, dim=16),
    "dim 256": Step(decodes=(50,), prefills=((20, 40),), kv_heads=1, group=2, dim=256),
    "dim 80": Step(decodes=(50,), prefills=((20, 20),), dim=80),
    "dim 6": Step(decodes=(50,), prefills=((20, 20),), dim=6),
    "token wider than a write block": Step(decodes=(9,), prefills=((0, 3),), kv_heads=9, group=1, dim=128),
    "pages of 4": Step(decodes=(67, 4), prefills=((13, 30),), page_size=4),
    "pages of 256": Step(decodes=(300,), prefills=((250, 10),), kv_heads=1, page_size=256),
    "far pages of 4": Step(decodes=(20,), prefills=((10, 9),), page_size=4, far=True),
    "far pages of 64": Step(decodes=(70,), prefills=((60, 9),), page_size=64, far=True),
}


@dataclass(frozen=True)
class Copy:
    num_copied: int = 3
    layers: tuple = (0, 3)  # the range, of 3, to which both pools are sliced
    kv_heads: int = 2
    page_size: int = 16
    dim: int = 64
    trailer_bytes: int = 64


COPIES = {
    "all layers": Copy(),
    "one layer": Copy(layers=(1, 2)),
    "last layers": Copy(layers=(1, 3)),
    "no pages": Copy(num_copied=0),
    "tiny runs and an unaligned trailer": Copy(kv_heads=3, page_size=4, dim=6, trailer_bytes=12),
    "runs longer than a tile": Copy(num_copied=1, layers=(0, 2), page_size=128, dim=80, trailer_bytes=16),
    "more tiles than programs": Copy(num_copied=7, kv_heads=3, page_size=32),
}
MOVEMENTS = ["offload", "load", "clone"]


def triton_kernels(device, dtype):
    return select_kernels("triton", torch.device(device), dtype)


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
        return q, k, v.contiguous()  # so that the token strides of K and V differ

    def batch(self, device, first_page=0):
        return AttentionBatch(
            query_starts=ids(itertools.accumulate(self.query_lens, initial=0), device),
            seq_lens=ids(self.seq_lens, device),
            rows=ids(self.rows, device),
            page_table=(self.page_table + first_page).to(device),
            slots=ids([slot + first_page * self.step.page_size for slot in self.slots], device),
            num_decodes=len(self.step.decodes),
            max_query_len=max(self.query_lens),
            max_seq_len=max(self.seq_lens),
        )


def build_inputs(step, dtype):
    torch.manual_seed(0)
    spans = [(length - 1, 1) for length in step.decodes] + list(step.prefills)
    seq_lens = [cached + new for cached, new in spans]
    page_counts = [-(-length // step.page_size) for length in seq_lens]
    kv = torch.full((sum(page_counts) + 1, 2, step.kv_heads, step.page_size, step.dim), math.nan, dtype=dtype)
    page_table = torch.zeros(len(spans) + 2, max(page_counts) + 3, dtype=torch.int32)
    rows = torch.randperm(len(page_table))[: len(spans)].tolist()
    shuffled = (torch.randperm(len(kv) - 1) + 1).split(page_counts)
    slots = []
    for (cached, new), row, pages in zip(spans, rows, shuffled, strict=True):
        page_table[row, : len(pages)] = pages
        page_table[row, -1] = 2**20  # stale, and outside the pool
        positions = torch.arange(cached + new)
        seq_slots = pages[positions // step.page_size] * step.page_size + positions % step.page_size
        REFERENCE.write_kv(*torch.randn(2, cached, step.kv_heads, step.dim).to(dtype), kv, seq_slots[:cached])
        slots += seq_slots[cached:].tolist()
    qkv = torch.randn(len(slots), step.kv_heads * (step.group + 2), step.dim).to(dtype)
    return Inputs(step, qkv, kv, [new for _, new in spans], seq_lens, rows, page_table, slots)


def check_step(device, dtype, step):
    """Writes a step's K and V, and then attends."""
    kernels = triton_kernels(device, dtype)
    kernels.num_sms = step.num_sms or kernels.num_sms
    inputs = build_inputs(step, dtype)
    scale = AttentionSpec(step.dim**-0.5)

    first_page = 2**31 // inputs.kv[0].numel() + 1 if step.far else 0
    kv = sparse_empty((first_page + len(inputs.kv), *inputs.kv.shape[1:]), dtype, device)
    kv[first_page:] = inputs.kv
    q, k, v = inputs.split(device, dtype)
    batch = inputs.batch(device, first_page)
    kernels.write_kv(k, v, kv, batch.slots)
    out = kernels.attention(q, kv, batch, scale)

    q, k, v = inputs.split("cpu", dtype)
    batch = inputs.batch("cpu")
    REFERENCE.write_kv(k, v, inputs.kv, batch.slots)
    assert_same_bits(kv[first_page:], inputs.kv)
    assert out.dtype == dtype
    assert out.is_contiguous()
    expected = REFERENCE.attention(q.double(), inputs.kv.double(), batch, scale)
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=0)


def check_empty_sequence_gives_zeros(device, dtype, num_sms):
    kernels = triton_kernels(device, dtype)
    kernels.num_sms = num_sms
    inputs = build_inputs(Step(decodes=(9, 9)), dtype)
    batch = inputs.batch(device)
    batch.seq_lens.zero_()
    out = kernels.attention(inputs.split(device, dtype)[0], inputs.kv.to(device), batch, AttentionSpec(1.0))
    assert torch.equal(out, torch.zeros_like(out))


def sparse_empty(shape, dtype, device):
    """On the CPU, only the parts that are touched cost memory."""
    if device != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


@contextmanager
def host_memory(shape, dtype, device):
    """Shared memory that `device` can address, as the host pool is."""
    memory = sparse_empty(shape, dtype, "cpu")
    if device == "cpu":
        yield memory
        return
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    try:
        yield memory
    finally:
        torch.cuda.synchronize()
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))


@contextmanager
def side_stream(device):
    if device == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def random_bits(shape, dtype):
    """Includes NaNs with payloads and denormals, which a copy must not normalise."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def move(kernels, movement, device_kv, host_kv, device_pages, other_pages):
    if movement == "clone":
        kernels.clone_pages(device_kv, device_pages, other_pages)
    else:
        getattr(kernels, f"{movement}_pages")(device_kv, host_kv, device_pages, other_pages)


def check_copy(device, dtype, copy, movement):
    torch.manual_seed(0)
    num_pages = 2 * copy.num_copied + 1
    page_shape = (3, 2, copy.page_size, copy.dim)
    payload = math.prod(page_shape)
    layers = slice(*copy.layers)
    pages = torch.randperm(num_pages).tolist()

    def run(kernels, device_kv, host, pages_device):
        host_kv = host[..., :payload].unflatten(-1, page_shape)[:, :, layers]
        device_pages, other_pages = ids(pages[1::2], pages_device), ids(pages[2::2], pages_device)
        move(kernels, movement, device_kv[layers], host_kv, device_pages, other_pages)

    expected_kv = random_bits((3, num_pages, 2, copy.kv_heads, copy.page_size, copy.dim), dtype)
    expected_host = random_bits((copy.kv_heads, num_pages + 2, payload + copy.trailer_bytes // dtype.itemsize), dtype)
    device_kv = expected_kv.to(device, copy=True)
    with host_memory(expected_host.shape, dtype, device) as host:
        host.copy_(expected_host)
        as_integers = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
        run(REFERENCE, expected_kv.view(as_integers), expected_host.view(as_integers), "cpu")
        with side_stream(device):
            run(triton_kernels(device, dtype), device_kv, host, device)
        assert_same_bits(host, expected_host)
        assert_same_bits(device_kv, expected_kv)


def check_far_round_trip(device, num_layers, num_heads):
    """Sends the last page of pools of over 2**31 elements through a clone, an offload and a load."""
    dtype, run_shape = torch.float16, (16, 64)
    kernels = triton_kernels(device, dtype)
    last = 2**31 // (num_layers * 2 * num_heads * math.prod(run_shape)) * 8 // 5
    device_kv = sparse_empty((num_layers, last + 1, 2, num_heads, *run_shape), dtype, device)
    page = random_bits(device_kv[:, last].shape, dtype)
    device_kv[:, last] = page
    # An odd trailer makes the kernel count strides in single elements, where they overflow soonest.
    with host_memory((num_heads, last + 1, page.numel() // num_heads + 1), dtype, device) as host:
        host_kv = host[..., :-1].unflatten(-1, (num_layers, 2, *run_shape))
        with side_stream(device):
            kernels.clone_pages(device_kv, ids([last], device), ids([last - 1], device))
            kernels.offload_pages(device_kv, host_kv, ids([last - 1], device), ids([last], device))
            kernels.load_pages(device_kv, host_kv, ids([last - 2], device), ids([last], device))
        assert_same_bits(host_kv[:, last].permute(1, 2, 0, 3, 4), page)
        assert_same_bits(device_kv[:, last - 2], page)


def check_copies_beside_attention(device):
    """The engine's page copies come from threads other than the forward pass's."""
    with ThreadPoolExecutor(2) as threads:
        copies = [threads.submit(check_copy, device, torch.float32, Copy(), movement) for movement in MOVEMENTS]
        check_step(device, torch.float32, STEPS["mixed"])
        for copy in copies:
            copy.result()
