"""What the kernels for quantised weights compile to for real cards, at real shapes, with no GPU.

The tensors are on the meta device, where any torch operation that reads a value on the host fails.
"""

import re
from dataclasses import replace

import pytest
import torch

from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.quantized.widen import MAX_SMALL_BATCH
from spillover.kernels.moe import ExpertBiases, ExpertSpec
from spillover.workers.rank.check.layers import PACKED_BATCHES
from tests.kernels.cuda import test_triton_compiled as compiled
from tests.kernels.cuda.quantized.cases import BY_BLOCK, BY_ROW, SHUFFLED, weight_of
from tests.kernels.cuda.test_triton_layers_compiled import empty, listing_launches

card = compiled.card

LLAMA_QKV, LLAMA_DOWN, LLAMA_HEAD, DEEPSEEK_KV = (6144, 4096), (4096, 14336), (128256, 4096), (576, 7168)
QWEN, DEEPSEEK, MIXTRAL = (128, 8, 2048, 768), (256, 8, 7168, 256), (8, 2, 4096, 14336)  # experts, k, hidden, width


def backend(arch, dtype=torch.bfloat16, is_batch_invariant=False):
    return TritonKernels(torch.device("meta"), dtype, is_batch_invariant, compiled.CARDS[arch])


def large_weight(kind, *shape):
    """One row of the kind, repeated on the meta device."""
    *rows, depth = shape
    row = weight_of(kind, 1, depth)
    names = [name for name in ("codes", "scales", "zeros", "row_scales") if getattr(row, name) is not None]
    parts = {name: empty(*rows, *getattr(row, name).shape[1:], dtype=getattr(row, name).dtype) for name in names}
    return replace(row, order=None if row.order is None else empty(*rows[:-1], depth, dtype=torch.int32), **parts)


def run_layer(kernels, kind, shape, token_counts):
    layer = kernels.linear(large_weight(kind, *shape), empty(shape[0]))
    return [layer(empty(count, shape[1], dtype=kernels.dtype)) for count in token_counts]


def run_experts(kernels, kind, sizes, token_counts):
    count, k, hidden, width = sizes
    layer = kernels.experts(large_weight(kind, count, 2 * width, hidden), large_weight(kind, count, hidden, width))
    for each in token_counts:
        layer(empty(each, hidden), empty(each, k, dtype=torch.int32), empty(each, k, dtype=torch.float32))


def binaries(card):
    return set().union(*card.variants.values())


def assert_sound(card, folder, kind, name):
    """Nothing spills, and each product reads ahead and runs on tensor cores, in FP8 where it should."""
    for kernel in binaries(card):
        usage = compiled.resource_usage(kernel, folder)
        assert usage["STACK"] == usage["LOCAL"] == 0, kernel.name
        assert kernel.metadata.shared <= (227 if card.arch == 90 else 99) * 1024, kernel.name
    for kernel in card.variants[name]:
        products = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)\S+", kernel.asm["ptx"])
        assert {"e4m3" in each for each in products} == {kind in (BY_BLOCK, BY_ROW) and card.arch >= 89}
        assert "cp.async.cg" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("card", "kind", "shape"),
    [
        (80, SHUFFLED, LLAMA_DOWN),
        (80, BY_BLOCK, DEEPSEEK_KV),
        (80, "int8 by group", LLAMA_HEAD),
        (89, BY_ROW, LLAMA_QKV),
        (90, "int4 with zeros", LLAMA_QKV),
        (90, "nvfp4", LLAMA_DOWN),
        (90, BY_ROW, LLAMA_DOWN),
        (90, BY_BLOCK, DEEPSEEK_KV),
    ],
    indirect=["card"],
)
def test_a_layer_fits_the_card_and_the_start_up_check_runs_every_binary(card, kind, shape, tmp_path):
    run_layer(backend(card.arch), kind, shape, PACKED_BATCHES)
    checked = binaries(card)
    run_layer(backend(card.arch), kind, shape, [*range(1, 70), 127, 128, 129, 512, 1000, 8191, 8192])
    assert binaries(card) == checked
    assert_sound(card, tmp_path, kind, "_packed_matmul")


@pytest.mark.parametrize(
    ("card", "kind", "sizes"),
    [(80, "mxfp4", QWEN), (89, BY_BLOCK, QWEN), (90, SHUFFLED, QWEN), (90, BY_BLOCK, DEEPSEEK)],
    indirect=["card"],
)
def test_experts_fit_the_card_and_compile_once_a_tiling(card, kind, sizes, tmp_path):
    run_experts(backend(card.arch), kind, sizes, [*range(1, 40), 100, 256, 500, 1000, 8191, 8192])
    assert len(card.variants["_grouped_matmul"]) == 2 * 4  # The first of three tilings also serves with no sort.
    assert_sound(card, tmp_path, kind, "_grouped_matmul")


def test_a_deterministic_layer_and_a_lookup_each_run_one_binary_for_any_batch(card, tmp_path):
    kernels = backend(card.arch, is_batch_invariant=True)
    run_layer(kernels, "int8 with zeros", LLAMA_QKV, [1, 16, 17, 300, 8192])
    for count in [1, 16, 17]:
        kernels.embedding(large_weight("int8 by group", *LLAMA_HEAD))(empty(count + 1, dtype=torch.int32)[1:])
    assert {name: len(variants) for name, variants in card.variants.items()} == {"_packed_matmul": 1, "_widen": 1}
    assert_sound(card, tmp_path, "int8 with zeros", "_packed_matmul")


@pytest.mark.parametrize(
    ("kind", "num_tokens", "expected"),
    [
        ("nvfp4", MAX_SMALL_BATCH, ["_packed_matmul", "_sum_parts"]),
        ("nvfp4", MAX_SMALL_BATCH + 1, ["_widen", "addmm.default"]),
        (BY_ROW, MAX_SMALL_BATCH + 1, ["_round_to_fp8", "_scaled_mm.default"]),
        (BY_BLOCK, MAX_SMALL_BATCH + 1, ["_round_to_fp8", "_packed_matmul"]),
    ],
)
def test_a_large_batch_goes_to_torchs_matmuls_where_they_serve(kind, num_tokens, expected):
    layer, x = backend(90).linear(large_weight(kind, *LLAMA_DOWN), empty(4096)), empty(num_tokens, 14336)
    with listing_launches() as launches:
        out = layer(x)
    assert ([name for name, _ in launches], out.shape, out.dtype) == (expected, (num_tokens, 4096), torch.bfloat16)


@pytest.mark.parametrize("shape", [LLAMA_QKV, LLAMA_DOWN, LLAMA_HEAD, (4096, 4096)], ids=str)
def test_one_token_gives_every_sm_several_programs(shape):
    layer, x = backend(90).linear(large_weight("int4", *shape)), empty(1, shape[1])
    with listing_launches() as launches:
        layer(x)
    assert dict(launches)["_packed_matmul"] >= 3 * compiled.CARDS[90].num_sms


@pytest.mark.parametrize(("is_batch_invariant", "num_widened"), [(False, 2), (True, 0)])
def test_heavily_loaded_experts_are_widened_unless_deterministic(is_batch_invariant, num_widened):
    kernels = backend(90, is_batch_invariant=is_batch_invariant)
    with listing_launches() as launches:
        run_experts(kernels, "int4", MIXTRAL, [4 * MAX_SMALL_BATCH, 4 * MAX_SMALL_BATCH + 1])
    assert [name for name, _ in launches].count("_widen") == num_widened


@pytest.mark.parametrize(("card", "width"), [(80, 2880), (90, 736)], indirect=["card"])
def test_gpt_oss_experts_fit_the_card_on_one_rank_or_on_four(card, width, tmp_path):
    stacks = large_weight("mxfp4", 32, 2 * width, 2880), large_weight("mxfp4", 32, 2880, width)
    biases = ExpertBiases(empty(32, 2 * width), empty(32, 2880))
    layer = backend(card.arch).experts(*stacks, ExpertSpec("clamped_swiglu", 7.0), biases)
    for count in (1, 2048, 8192):  # The last is widened.
        layer(empty(count, 2880), empty(count, 4, dtype=torch.int32), empty(count, 4, dtype=torch.float32))
    for kernel in card.variants["_grouped_matmul"]:
        usage = compiled.resource_usage(kernel, tmp_path)
        assert usage["STACK"] == usage["LOCAL"] == 0
        assert kernel.metadata.shared <= compiled.CARDS[card.arch].shared_bytes
