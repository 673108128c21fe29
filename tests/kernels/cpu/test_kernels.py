"""Each CPU kernel against the reference."""

import dataclasses
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from spillover.kernels.cpu import attention, matmul
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, AttentionSpec

pytestmark = pytest.mark.quick

reference = TorchKernels(torch.device("cpu"), torch.float32)


def with_threads(count):
    """However many cores there are."""
    with mock.patch("torch.get_num_threads", return_value=count):
        return CpuKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def kernels():
    return with_threads(3)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def strided_heads(tokens, heads, dim):
    """Heads in the middle of a wider row, as in a fused QKV projection."""
    return torch.randn(tokens, heads + 3, dim)[:, 1 : heads + 1]


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (64, 32), (101, 37), (259, 2100)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_matches_for_any_number_of_tokens(kernels, dtype, width, depth, has_bias):
    weight = (torch.randn(width, depth + 2) / depth**0.5).to(dtype)[:, 1:-1]
    bias = torch.randn(width).to(dtype) if has_bias else None
    actual, expected = kernels.linear(weight, bias), reference.linear(weight, bias)
    for tokens in [*range(10), 75]:
        x = torch.randn(tokens, depth + 5)[:, :depth]
        assert_close(actual(x), expected(x), rtol=1e-5, atol=2e-5)
        assert actual(x).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_linear_accepts_an_empty_shard(kernels, shape):
    assert_identical(kernels.linear(torch.ones(shape))(torch.ones(3, shape[1])), torch.zeros(3, shape[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_of_16_bits_stays_so_and_is_widened_exactly(kernels, dtype):
    weight = (torch.randn(64, 40) * torch.logspace(-8, 4, 40)).to(dtype)  # Some are subnormal in float16.
    look_up, layer = kernels.tied_embedding(weight)
    assert layer._panels.nbytes == weight.nbytes
    assert torch.equal(layer(torch.eye(40)), weight.float().T)
    assert_identical(look_up(ints(range(64))), weight.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("width", "depth"), [(96, 9), (700, 200), (330, 1301)])
def test_linear_gives_a_token_the_same_bits_in_any_batch_on_any_threads(kernels, dtype, width, depth):
    weight, bias, x = torch.randn(width, depth).to(dtype), torch.randn(width), torch.randn(150, depth)
    expected, layer = with_threads(1).linear(weight, bias)(x), kernels.linear(weight, bias)
    for tokens in [*range(1, 20), 49, 150]:
        assert_identical(layer(x[-tokens:]), expected[-tokens:])


def test_packed_weights_do_not_overlap_within_or_across_buffers(kernels, monkeypatch):
    monkeypatch.setattr(matmul, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(kernels, "_packer", matmul.Packer())
    weights = [torch.randn(32, depth) for depth in (5, 9, 30, 100, 1, 7)]
    for weight, layer in zip(weights, list(map(kernels.linear, weights)), strict=True):
        assert_identical(layer(torch.eye(weight.shape[1])), weight.T)


@pytest.mark.parametrize(("tokens", "hidden"), [(0, 32), (1, 576), (3, 7), (50, 100)])
def test_add_rms_norm_matches_and_updates_the_residual(kernels, tokens, hidden):
    x, residual, weight = torch.randn(tokens, hidden), torch.randn(tokens, hidden), torch.randn(hidden)
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(x, expected_residual, weight, 0.01)
    assert_close(kernels.add_rms_norm(x, residual, weight, 0.01), expected)
    assert_identical(residual, expected_residual)


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 1536), (3, 5), (50, 99)])
def test_silu_mul_matches(kernels, tokens, width):
    gate_up = 4 * torch.randn(tokens, 2 * width)
    assert_close(kernels.silu_mul(gate_up), reference.silu_mul(gate_up))


def test_silu_is_accurate_over_the_whole_range_and_keeps_nan(kernels):
    gate = torch.cat([torch.linspace(-120, 120, 20001), torch.tensor([-1e4, 1e30, torch.nan])])
    gate_up = torch.cat([gate, torch.ones_like(gate)])[None]
    expected = reference.silu_mul(gate_up.double()).float()
    assert_close(kernels.silu_mul(gate_up), expected, rtol=4e-7, atol=1e-30, equal_nan=True)
    assert not kernels.silu_mul(torch.tensor([[torch.inf, 1.0]])).isfinite()


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 12, 64), (5, 1, 8), (40, 3, 24)])
@pytest.mark.parametrize("plain_dim", [0, 5])
def test_rope_rotates_only_its_view(kernels, tokens, heads, dim, plain_dim):
    actual = torch.randn(tokens, heads + 2, plain_dim + dim)
    expected = actual.clone()
    positions, cos_sin = torch.randint(100, (tokens,), dtype=torch.int32), torch.randn(100, dim)
    kernels.rope(actual[:, 1:-1], positions, cos_sin)
    reference.rope(expected[:, 1:-1], positions, cos_sin)
    assert_close(actual, expected)


@pytest.mark.parametrize("tokens", [1, 40])
def test_mrope_takes_each_frequency_from_its_axis(kernels, tokens):
    positions, cos_sin = torch.randint(100, (3, tokens), dtype=torch.int32), torch.randn(100, 8)
    time, row, column = cos_sin[positions]
    expected = torch.stack([each[:, i] for i, each in enumerate([time, row, column, row] * 2)], dim=1)
    for each in (kernels, reference):
        assert_identical(each.mrope(positions, ints([0, 1, 2, 1]), cos_sin), expected)


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 96), (40, 577)])
def test_a_layer_norm_centres_the_sum(kernels, tokens, hidden):
    x, residual, weight = torch.randn(tokens, hidden) + 30, torch.randn(tokens, hidden), torch.randn(hidden)
    total = residual.clone()
    expected = reference.add_layer_norm(x, total, weight, 1e-2)
    assert_close(kernels.add_layer_norm(x, residual, weight, 1e-2), expected, rtol=1e-4, atol=1e-4)
    assert_identical(residual, total)


@pytest.mark.parametrize(("heads", "page_size", "dim"), [(3, 64, 64), (1, 4, 8), (2, 16, 24)])
@pytest.mark.parametrize("planes", [2, 1], ids=["K and V", "a latent"])
def test_write_kv_touches_only_its_slots(kernels, heads, page_size, dim, planes):
    actual = torch.randn(6, planes, heads, page_size, dim)
    expected = actual.clone()
    k, v, slots = strided_heads(19, heads, dim), torch.randn(19, heads, dim), torch.randperm(6 * page_size)[:19].int()
    kernels.write_kv(k, v if planes == 2 else None, actual, slots)
    reference.write_kv(k, v if planes == 2 else None, expected, slots)
    assert_identical(actual, expected)


def attention_inputs(sequences, heads=4, kv_heads=2, page_size=4, dim=32):
    """`sequences` holds (new tokens, length). Pages and rows are shuffled, and whatever is unused is poisoned."""
    query_lens, seq_lens = zip(*sequences, strict=True)
    page_counts = [-(-length // page_size) for length in seq_lens]
    kv = torch.full((sum(page_counts) + 2, 2, kv_heads, page_size, dim), torch.nan)
    page_table = torch.full((len(sequences) + 1, max(page_counts) + 1), 2**30, dtype=torch.int32)
    rows = torch.randperm(len(page_table))[:-1].int()
    for row, length, pages in zip(rows, seq_lens, torch.randperm(len(kv))[2:].int().split(page_counts), strict=True):
        page_table[row, : len(pages)] = pages
        slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[:length]
        reference.write_kv(*torch.randn(2, length, kv_heads, dim), kv, slots)
    starts = ints([0, *itertools.accumulate(query_lens)])
    batch = AttentionBatch(starts, ints(seq_lens), rows, page_table, ints([]), 0, max(query_lens), max(seq_lens))
    return strided_heads(sum(query_lens), heads, dim), kv, batch


@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size", "dim"),
    [(9, 3, 64, 64), (2, 2, 4, 8), (4, 2, 16, 16), (5, 1, 4, 24), (11, 1, 100, 32), (2, 1, 1, 128)],
)
@pytest.mark.parametrize("scale", [0.1, 3.0], ids=["flat", "peaked"])
def test_attention_matches_on_a_mixed_batch(kernels, heads, kv_heads, page_size, dim, scale):
    sequences = [(1, 1), (1, 64), (1, 65), (1, 203), (70, 70), (8, 150), (1, 7), (2, 2), (33, 128)]
    inputs = attention_inputs(sequences, heads, kv_heads, page_size, dim)
    spec = AttentionSpec(scale)
    assert_close(kernels.attention(*inputs, spec), reference.attention(*inputs, spec), rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize("window", [1, 9, 130])
def test_attention_lets_no_page_behind_the_window_reach_its_result(kernels, window):
    sequences, spec = [(1, 203), (1, 12), (8, 150), (40, 300)], AttentionSpec(0.3, window=window)
    q, kv, batch = attention_inputs(sequences)
    expected, poisoned = reference.attention(q, kv, batch, spec), kv.isnan().flatten(1).all(1).nonzero()[0]
    for row, (new, length) in zip(batch.rows, sequences, strict=True):
        batch.page_table[row, : max(0, length - new + 1 - window) // kv.shape[3]] = poisoned
    for backend in (kernels, reference):
        assert_close(backend.attention(q, kv, batch, spec), expected, rtol=0, atol=1e-4)


LAYERS = {  # heads, KV heads, dim, spec
    "grouped": (9, 3, 64, AttentionSpec(0.3)),
    "one head each": (2, 2, 64, AttentionSpec(0.3)),
    "odd sizes": (5, 1, 42, AttentionSpec(0.3)),
    "a short window": (4, 2, 32, AttentionSpec(0.3, window=3)),
    "a long window": (2, 1, 8, AttentionSpec(0.3, window=290)),
    "a soft cap": (4, 2, 32, AttentionSpec(2.0, window=128, soft_cap=5.0)),
    "sinks": (4, 2, 32, AttentionSpec(0.3, window=290, sinks=torch.tensor([6.0, -200, 200, 1.5]))),
    "MLA": (3, 1, 576, AttentionSpec(0.1, value_dim=512)),
    "MLA with many heads": (70, 1, 24, AttentionSpec(0.3, value_dim=20)),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


def one_sequence(layer, length):
    """Its queries, and its KV [K/V, token, KV head, dim]."""
    heads, kv_heads, dim, spec = LAYERS[layer]
    return torch.randn(length, heads, dim), torch.randn(1 if spec.value_dim else 2, length, kv_heads, dim), spec


def attend(kernels, q, kv, spec, chunks, page_size=16):
    """One step on shuffled pages. A chunk is (row, start, end), and every row holds the same sequence."""
    num_pages, (planes, length, kv_heads, dim) = -(-len(q) // page_size), kv.shape
    pool, pages = torch.full((num_pages, planes, kv_heads, page_size, dim), torch.nan), torch.randperm(num_pages).int()
    slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[:length].int()
    kernels.write_kv(kv[0], kv[1] if planes == 2 else None, pool, slots)
    rows, _, ends = zip(*chunks, strict=True)
    query_starts = ints([0, *itertools.accumulate(end - start for _, start, end in chunks)])
    batch = AttentionBatch(query_starts, ints(ends), ints(rows), pages.repeat(2, 1), ints([]), 0, length, length)
    return kernels.attention(torch.cat([q[start:end] for _, start, end in chunks]), pool, batch, spec)


def as_draft(start, end):
    return [(0, position, position + 1) for position in range(start, end)]


@each_layer
def test_attention_matches_with_a_window_a_soft_cap_or_a_latent(kernels, layer):
    inputs = *one_sequence(layer, 420), [(0, 0, 9), (1, 100, 140), (0, 419, 420), (0, 0, 0), *as_draft(381, 386)]
    assert_close(attend(kernels, *inputs), attend(reference, *inputs), rtol=0, atol=2e-5)


@each_layer
def test_attention_gives_a_query_the_same_bits_in_any_step_on_any_pages_and_threads(layer):
    sequence, rng = one_sequence(layer, 700), random.Random(layer)
    expected = attend(with_threads(1), *sequence, [(0, 0, 700)])
    for _ in range(25):
        chunks = []
        for _ in range(rng.choice([1, 1, 2, 5])):
            size = rng.choice([1, 1, 2, 3, 7, 16, 61])
            start = rng.choice([rng.randrange(700 - size), max(0, 128 * rng.randrange(6) - rng.randrange(size + 1))])
            chunks += as_draft(start, start + size) if rng.random() < 0.5 else [(rng.randrange(2), start, start + size)]
        actual = attend(with_threads(rng.choice([1, 2, 3, 5])), *sequence, chunks, rng.choice([1, 16, 64, 100, 256]))
        assert torch.equal(actual, torch.cat([expected[start:end] for _, start, end in chunks])), chunks


@pytest.mark.parametrize("layer", ["grouped", "odd sizes", "a short window", "MLA"])
@pytest.mark.parametrize("chunks", [[(0, 250, 270)], as_draft(250, 270)], ids=["a prefill", "a draft"])
@pytest.mark.parametrize("plane", [0, -1], ids=["key", "value"])
def test_a_nan_reaches_only_the_tokens_that_attend_to_it(kernels, layer, chunks, plane):
    q, kv, spec = one_sequence(layer, 270)
    expected = attend(kernels, q, kv, spec, chunks)
    kv[plane, 259] = expected[9 : 9 + (spec.window or 11)] = torch.nan
    assert_identical(attend(kernels, q, kv, spec, chunks), expected)


def test_a_context_too_long_for_the_workspace_gets_the_same_bits(kernels, monkeypatch):
    inputs = *one_sequence("odd sizes", 700), [(0, 699, 700), (1, 600, 603)]
    expected = attend(kernels, *inputs)
    for floats in (0, 1000):
        monkeypatch.setattr(attention, "WORKSPACE_FLOATS_PER_THREAD", floats)
        assert_identical(attend(kernels, *inputs), expected)


def pools(dtype=torch.float32):
    """A device pool, a host pool, and the buffer that holds the host pool's pages and their trailers."""
    layers, heads, page_size, dim = 3, 2, 4, 8
    buffer = torch.randn(heads, 7, layers * 2 * page_size * dim + 5).to(dtype)
    host = buffer[..., :-5].unflatten(-1, (layers, 2, page_size, dim))
    return torch.randn(layers, 5, 2, heads, page_size, dim).to(dtype), host, buffer


@pytest.mark.parametrize("method", ["offload_pages", "load_pages"])
@pytest.mark.parametrize("layers", [slice(None), slice(1, 2), slice(1, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_page_copies_spare_trailers_and_other_layers(kernels, method, layers, dtype):
    results = []
    for backend in (kernels, reference):
        torch.manual_seed(0)
        device, host, buffer = pools(dtype)
        getattr(backend, method)(device[layers], host[:, :, layers], ints([4, 0, 2]), ints([1, 6, 3]))
        results.append((device, buffer))
    assert_identical(*results)


@pytest.mark.parametrize(("sources", "targets"), [([], []), ([3, 3, 0], [1, 4, 2]), ([0, 1], [1, 2])])
def test_clone_pages_matches(kernels, sources, targets):
    actual, _, _ = pools()
    expected = actual.clone()
    kernels.clone_pages(actual[1:], ints(sources), ints(targets))
    reference.clone_pages(expected[1:], ints(sources), ints(targets))
    assert_identical(actual, expected)


def test_threads_may_run_kernels_at_the_same_time(kernels):
    layer, x = kernels.linear(torch.randn(256, 64).bfloat16()), torch.randn(40, 64)
    inputs = attention_inputs([(1, 50), (20, 40)])

    def step(_):
        return layer(x), kernels.attention(*inputs, AttentionSpec(0.2))

    with ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(step, range(30))), [step(0)] * 30)


MALFORMED = {
    "linear width": lambda k: k.linear(torch.ones(4, 8))(torch.ones(2, 7)),
    "linear dtype": lambda k: k.linear(torch.ones(4, 8))(torch.ones(2, 8).half()),
    "linear device": lambda k: k.linear(torch.ones(4, 8))(torch.ones(2, 8, device="meta")),
    "strided residual": lambda k: k.add_rms_norm(torch.ones(2, 8), torch.ones(8, 2).T, torch.ones(8), 0.1),
    "short norm weight": lambda k: k.add_rms_norm(torch.ones(2, 8), torch.ones(2, 8), torch.ones(4), 0.1),
    "odd gate_up": lambda k: k.silu_mul(torch.ones(2, 7)),
    "int64 positions": lambda k: k.rope(torch.ones(1, 2, 8), torch.tensor([0]), torch.ones(4, 8)),
    "strided heads": lambda k: k.rope(torch.ones(1, 2, 16)[..., :8], ints([0]), torch.ones(4, 8)),
    "too few slots": lambda k: k.write_kv(*torch.ones(2, 3, 2, 8), pools()[0][0], ints([0])),
    "uneven groups": lambda k: k.attention(*attention_inputs([(1, 5)], heads=3), AttentionSpec(1.0)),
    "long value": lambda k: k.attention(*attention_inputs([(1, 5)]), AttentionSpec(1.0, value_dim=33)),
    "huge head": lambda k: k.attention(*attention_inputs([(1, 5)], dim=2049), AttentionSpec(1.0)),
    "unequal layers": lambda k: k.load_pages(pools()[0][:1], pools()[1], ints([0]), ints([0])),
    "unequal dtypes": lambda k: k.offload_pages(pools()[0], pools(torch.bfloat16)[1], ints([0]), ints([0])),
    "unequal page lists": lambda k: k.clone_pages(pools()[0], ints([0, 1]), ints([2])),
}


@pytest.mark.parametrize("call", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_tensor_raises(kernels, call):
    with pytest.raises(ValueError, match="expected"):
        call(kernels)


OUT_OF_RANGE = {
    "position": lambda k, i: k.rope(torch.ones(1, 2, 8), i, torch.ones(20, 8)),
    "M-RoPE position": lambda k, i: k.mrope(i.repeat(3, 1), ints([0, 1, 2, 0]), torch.ones(20, 8)),
    "slot": lambda k, i: k.write_kv(*torch.ones(2, 1, 2, 8), pools()[0][0], i),
    "source page": lambda k, i: k.offload_pages(*pools()[:2], i, ints([0])),
    "target page": lambda k, i: k.offload_pages(*pools()[:2], ints([0]), i),
}


@pytest.mark.parametrize("call", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_raises(kernels, call, index):
    with pytest.raises(IndexError):
        call(kernels, ints([index]))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("query_starts", [0, 3]),
        ("query_starts", [-1, 1]),
        ("seq_lens", [1]),
        ("seq_lens", [9]),
        ("seq_lens", [99]),
        ("rows", [2]),
        ("page_table", [[-1, 0], [-1, 0]]),
    ],
)
def test_attention_rejects_metadata_that_leads_outside_its_tensors(kernels, field, value):
    q, kv, batch = attention_inputs([(2, 6)])
    with pytest.raises(IndexError):
        kernels.attention(q, kv, dataclasses.replace(batch, **{field: ints(value)}), AttentionSpec(1.0))


def test_a_layer_may_have_only_some_of_the_pools_heads(kernels):
    q, k, v = torch.randn(3, 20, 2, 8)
    table, slots = ints([[2, 0]]), ints([*range(32, 48), *range(4)])
    batch = AttentionBatch(ints([0, 20]), ints([20]), ints([0]), table, slots, 0, 20, 20)

    def run(backend):
        pool = torch.full((3, 2, 7, 16, 8), torch.nan)
        backend.write_kv(k, v, pool[:, :, 3::2], slots)
        return pool, backend.attention(q, pool[:, :, 3::2], batch, AttentionSpec(0.5))

    assert_close(run(kernels), run(reference), equal_nan=True)
    with pytest.raises(ValueError, match="some heads of a contiguous pool"):
        kernels.write_kv(k, v, torch.zeros(3, 2, 2, 32, 8)[:, :, :, ::2], slots)
