"""What the Triton kernels other than attention compile to for real cards, at real shapes, with no GPU.

The tensors are on the meta device, where any torch operation that reads a value on the host fails.
"""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from spillover.kernels.cuda import experts, gates, lora, rowwise
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.card import A100
from spillover.kernels.cuda.mrope import mrope
from spillover.kernels.moe import ExpertSpec
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.kernels.types import LORA_ENTRY_SIZE, LoraWeights, RouterSpec
from tests.kernels.cuda import test_triton_compiled as compiled
from tests.kernels.cuda.cards import H100, L40S

card = compiled.card
on_hopper = pytest.mark.parametrize("card", [90], indirect=True, ids="sm_{}".format)

MIXTURES = {  # experts, k, hidden, width
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "Mixtral-8x7B on three ranks": (8, 2, 4096, 4779),
}
ROUTERS = {  # experts, hidden, whether there is a bias, the rest
    "Qwen3-30B-A3B": (128, 2048, False, RouterSpec(8)),
    "DeepSeek-V3": (256, 7168, True, RouterSpec(8, 8, 4, scale=2.5)),
}
LORAS = {  # depth, widths, members, the dtype of the input
    "Llama-3-8B's QKV": (4096, (4096, 1024, 1024), 1, torch.bfloat16),
    "Llama-3-8B's embedding": (128256, (4096,), 1, torch.int32),
    "Mixtral-8x7B's down on three ranks": (4779, (4096,), 8, torch.bfloat16),
    "SmolLM2-135M's gate and up in float32": (576, (1536, 1536), 1, torch.float32),
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def backend(card=None, dtype=torch.bfloat16, is_batch_invariant=False):
    """For sm_80, it gets the tiles of the cards with the least shared memory."""
    return TritonKernels(torch.device("meta"), dtype, is_batch_invariant, L40S if card and card.arch == 80 else H100)


def run_rows(num_tokens):
    for hidden, width, activate in [(4096, 14336, rowwise.silu_mul), (3584, 14336, rowwise.gelu_mul)]:  # Llama, Gemma
        x, weight = empty(num_tokens, hidden), empty(hidden, dtype=torch.float32)
        rowwise.rms_norm(x, weight, 1e-5)
        rowwise.add_rms_norm(x, x, weight, 1e-5)
        activate(empty(num_tokens, 2 * width))
    for heads in empty(num_tokens, 48, 128).split([32, 8, 8], dim=1)[:2]:  # Qwen3's q and k
        rowwise.rms_norm(heads, empty(128, dtype=torch.float32), 1e-6)
    rowwise.add_layer_norm(*[empty(num_tokens, 6144)] * 2, empty(6144, dtype=torch.float32), 1e-5)  # DBRX
    positions, axes = empty(3, num_tokens, dtype=torch.int32), empty(64, dtype=torch.int32)
    mrope(positions, axes, empty(32768, 128, dtype=torch.float32))  # Qwen2.5-VL


def run_mixture(kernels, name, token_counts, updates=()):
    (num_experts, k, hidden, width), dtype = MIXTURES[name], kernels.dtype
    matrices = empty(num_experts, 2 * width, hidden, dtype=dtype), empty(num_experts, hidden, width, dtype=dtype)
    for count in token_counts:
        routes = empty(count, k, dtype=torch.int32), empty(count, k, dtype=torch.float32)
        kernels.experts(*matrices)(empty(count, hidden, dtype=dtype), *routes, updates)


def build_router(kernels, name, dtype=torch.bfloat16):
    num_experts, hidden, has_bias, spec = ROUTERS[name]
    layer = kernels.router(empty(num_experts, hidden, dtype=dtype), empty(num_experts) if has_bias else None, spec)
    return lambda num_tokens: layer(empty(num_tokens, hidden))


@contextmanager
def listing_launches():
    """Lists each Triton launch, as its name and its number of programs, and each torch operation that computes."""
    launches = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                launches.append((func.__name__, None))
            return func(*args, **kwargs or {})

    def launch(kernel, *args, grid, **kwargs):
        launches.append((kernel.__name__, torch.Size(grid).numel()))

    with mock.patch.object(triton.JITFunction, "run", launch), Listing():
        yield launches


def assert_fits(card, folder):
    for kernel in set().union(*card.variants.values()):
        usage = compiled.resource_usage(kernel, folder)
        assert usage["STACK"] == usage["LOCAL"] == 0, kernel.name
        assert kernel.metadata.shared <= compiled.SHARED_LIMIT_BYTES[card.arch], kernel.name


def uses_tensor_cores(kernel):
    return bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"]))


def test_row_kernels_fit_the_card_and_compile_once_a_shape(card, tmp_path):
    for num_tokens in [1, 3, 16, 8192]:
        run_rows(num_tokens)
    assert {name: len(variants) for name, variants in card.variants.items()} == {"_norm": 7, "_gate": 2, "_mrope": 1}
    assert_fits(card, tmp_path)


def test_the_gates_of_hybrid_models_fit_the_card_and_compile_once_a_shape(card, tmp_path):
    for count in [1, 3, 8192]:
        for groups, dim, gates_first in [(32, 128, False), (8, 1280, True), (8, 2048, True)]:  # Qwen3-Next, Nemotrons
            x, gate = empty(count, groups, dim), empty(count, 3 * groups, dim)[:, :groups]
            gates.gated_rms_norm(x, gate, empty(groups, dim, dtype=torch.float32), 1e-6, gates_first)
        gates.sigmoid_gate(empty(count, 4096), empty(count, 9216)[:, -4096:])
        gates.sigmoid_gate(empty(count, 2048), empty(count, 1))
        gates.squared_relu(empty(count, 15680))
    counts = {name: len(variants) for name, variants in card.variants.items()}
    assert counts == {"_gated_norm": 3, "_sigmoid_gate": 2, "_squared_relu": 1}
    assert_fits(card, tmp_path)


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_fit_the_card_and_compile_once_a_tiling(card, name, tmp_path):
    run_mixture(backend(card), name, [*range(1, 40), 100, 256, 500, 1000, 8191, 8192])
    tilings = experts.PLAIN_TILINGS if MIXTURES[name][-1] % 2 else experts.TILINGS
    assert len(card.variants["_sort_pairs"]) == len(tilings)
    assert len(card.variants["_grouped_matmul"]) == 2 * (len(tilings) + 1)  # The first also serves with no sort.
    assert all(map(uses_tensor_cores, card.variants["_grouped_matmul"]))
    assert_fits(card, tmp_path)


def test_experts_with_no_gate_or_with_gelu_fit_the_card(card, tmp_path):
    for activation, hidden, outputs, width in [("relu2", 2688, 1856, 1856), ("gelu_pytorch_tanh", 2816, 1408, 704)]:
        stacks = empty(128, outputs, hidden), empty(128, hidden, width)  # Nemotron 3 Nano's, and Gemma 4's
        layer = backend(card).experts(*stacks, ExpertSpec(activation))
        for count in (1, 8192):
            layer(empty(count, hidden), empty(count, 6, dtype=torch.int32), empty(count, 6, dtype=torch.float32))
    assert_fits(card, tmp_path)


def test_minimax_m2s_norms_across_ranks_fit_the_card_and_compile_once_a_shape(card, tmp_path):
    for count in (1, 2, 8191):
        means = empty(2, count + count % 2, dtype=torch.float32)[:, :count]
        for x, mean in zip(empty(count, 4096).split([3072, 512, 512], dim=1), means, strict=False):  # on two ranks
            rowwise.mean_squares(x, mean, 2 * x.shape[1])
            rowwise.rms_norm_by(x, mean, empty(x.shape[1], dtype=torch.float32), 1e-6)
    assert {name: len(each) for name, each in card.variants.items()} == {"_mean_squares": 2, "_norm_by": 2}
    assert_fits(card, tmp_path)


def test_experts_read_their_weights_ahead_of_the_products(card):
    run_mixture(backend(card), "Qwen3-30B-A3B", [1, 500, 8192])
    assert ["cp.async.cg" in kernel.asm["ptx"] for kernel in card.variants["_grouped_matmul"]] == [True] * 6


def test_float32_experts_fit_the_card_without_tensor_cores(card, tmp_path):
    run_mixture(backend(card, torch.float32), "DeepSeek-V2-Lite", [1, 8192])
    assert [uses_tensor_cores(kernel) for kernel in card.variants["_grouped_matmul"]] == [False] * 4
    assert_fits(card, tmp_path)


@pytest.mark.parametrize("name", LORAS)
def test_lora_fits_the_card_and_compiles_once_a_tiling_for_any_slots(card, name, tmp_path):
    depth, widths, members, input_dtype = LORAS[name]
    dtype = input_dtype if input_dtype.is_floating_point else torch.bfloat16
    for num_rows, num_slots, max_rank in [(1, 1, 8), (16, 8, 16), (512, 3, 256), (513, 16, 64), (8192, 8, 17)]:
        index = empty(num_slots, members, len(widths), LORA_ENTRY_SIZE, dtype=torch.int64)
        weights = LoraWeights(empty(num_slots, max_rank << 20, dtype=dtype), index, depth, widths, max_rank)
        x = empty(num_rows, depth, dtype=dtype) if input_dtype == dtype else empty(num_rows, dtype=input_dtype)
        rows = lora.group_rows(empty(num_rows, dtype=torch.int32), num_slots * members, False)
        lora.add_lora(empty(num_rows, sum(widths), dtype=dtype), x, rows, weights, False)
    counts = {name: len(variants) for name, variants in card.variants.items()}
    assert counts == {"_sort_pairs": 2, "_shrink": 2, "_expand": 2}
    assert [uses_tensor_cores(kernel) for kernel in card.variants["_expand"]] == [dtype != torch.float32] * 2
    if "QKV" in name:  # The compiler must see that the slots' matrices are aligned, or it reads a value at a time.
        ptx = [kernel.asm["ptx"] for kernel in card.variants["_shrink"] | card.variants["_expand"]]
        assert not any(re.search(r"(ld|st)\.global\.b16", each) for each in ptx)
    assert_fits(card, tmp_path)


def test_experts_with_adapters_fit_the_card(card, tmp_path):
    run_mixture(backend(card), "Qwen3-30B-A3B", [1, 8192], [lambda *_: None] * 2)
    assert len(card.variants["_grouped_matmul"]) == 4
    assert_fits(card, tmp_path)


def test_a_card_with_more_shared_memory_gets_larger_tiles_for_experts():
    matrices = empty(8, 28672, 4096), empty(8, 4096, 14336)
    tilings = [experts.pick_tiling(*matrices, 8192, each, False) for each in (L40S, A100, H100)]
    assert [each.shared_bytes // 1024 for each in tilings] == [96, 120, 192]


@pytest.mark.parametrize(("card", "name"), list(zip((80, 90), ROUTERS, strict=True)), indirect=["card"])
def test_a_router_fits_the_card_and_compiles_once_a_tiling(card, name, tmp_path):
    for num_tokens in [1, 3, 16, 256, 257, 8192]:
        build_router(backend(card), name)(num_tokens)
    assert {name: len(variants) for name, variants in card.variants.items()} == {"_matmul": 2, "_route": 1}
    assert all(map(uses_tensor_cores, card.variants["_matmul"]))
    assert_fits(card, tmp_path)


@on_hopper
def test_a_router_that_is_stored_in_float32_stays_so(card, tmp_path):
    for num_tokens in [1, 8192]:
        build_router(backend(card), "DeepSeek-V3", torch.float32)(num_tokens)
    assert not any(map(uses_tensor_cores, card.variants["_matmul"]))
    assert_fits(card, tmp_path)


@pytest.mark.parametrize(("name", "unfused"), [("Qwen3-30B-A3B", 9), ("DeepSeek-V3", 17)])
def test_routing_takes_two_launches(name, unfused):
    for kernels, expected in [(backend(), 2), (TorchKernels(torch.device("meta"), torch.bfloat16), unfused)]:
        route = build_router(kernels, name)
        with listing_launches() as launches:
            route(1)
        assert len(launches) == expected


@pytest.mark.parametrize(("num_tokens", "sorts"), [(1, []), (16, []), (17, ["_sort_pairs"])])
def test_experts_take_three_launches_and_a_sort_for_a_larger_batch(num_tokens, sorts):
    with listing_launches() as launches:
        run_mixture(backend(), "Qwen3-30B-A3B", [num_tokens])
    assert [name for name, _ in launches] == [*sorts, "_grouped_matmul", "_grouped_matmul", "_sum_terms"]


def test_a_deterministic_layer_runs_one_binary_for_any_batch_or_on_hopper_one_of_two(card, tmp_path):
    kernels = backend(card, is_batch_invariant=True)
    for count in [1, 16, 17, 300, 8192]:
        kernels.linear(empty(6144, 4096), empty(6144))(empty(count, 4096))
        kernels.linear(empty(128256, 4096))(empty(count, 4096))
        kernels.head_map(empty(16, 128, 512))(empty(count, 16, 192)[..., :128])
        build_router(kernels, "Qwen3-30B-A3B")(count)
        run_mixture(kernels, "Qwen3-30B-A3B", [count])
    counts = {name: len(variants) for name, variants in card.variants.items()}
    # The experts' two products each have two binaries, which differ only in how they find their rows.
    assert counts.pop("_matmul") == (7 if card.arch == 90 else 4)
    assert counts == {"_route": 1, "_sort_pairs": 1, "_grouped_matmul": 4, "_sum_terms": 1}
    assert all(uses_tensor_cores(each) for each in card.variants["_matmul"])
    # A head is one step deep, so only that product reads nothing ahead.
    assert sum("cp.async.cg" not in each.asm["ptx"] for each in card.variants["_matmul"]) == 1
    assert_fits(card, tmp_path)


@pytest.mark.parametrize(("vocab_size", "dtype"), [(128256, torch.bfloat16), (262208, torch.float32)], ids=str)
def test_the_sampler_fits_the_card_and_compiles_once_a_vocabulary(card, vocab_size, dtype, tmp_path):
    for count, fields in [(1, {"temperature": 0}), (3, {"top_k": 1}), (16, {"top_p": 0.5}), (256, {})]:
        logits = empty(count, vocab_size, dtype=dtype)
        tokens = backend(card).sample(logits, [RowSampling(count, count, **fields)] * count)
        backend(card).logprobs(logits, tokens, count % 17)
    counts = {name: len(variants) for name, variants in card.variants.items()}
    assert counts == {"_summarise": 2, "_draw": 1, "_logprobs": 1}
    assert_fits(card, tmp_path)


def test_the_sampler_takes_one_upload_and_two_launches_and_spreads_one_row_over_the_card():
    with listing_launches() as launches:
        tokens = backend().sample(empty(1, 128256), [RowSampling(0, 0, top_k=20, top_p=0.8, min_p=0.1)])
        backend().logprobs(empty(1, 128256), tokens, 20)
    assert launches == [
        ("_to_copy.default", None),
        ("_summarise", 126),
        ("_draw", 1),
        ("_summarise", 126),
        ("_logprobs", 1),
    ]


def run_host_copies(kernels):
    device_kv, host_kv, pages = empty(32, 99, 2, 8, 64, 128), empty(8, 99, 32, 2, 64, 128), empty(50, dtype=torch.int32)
    kernels.load_pages(device_kv, host_kv, pages, pages)
    kernels.offload_pages(device_kv, host_kv, pages, pages)


def test_a_load_holds_four_sms_and_an_offload_two():
    with listing_launches() as launches:
        run_host_copies(backend())
    assert launches == [("_copy_planes", 4), ("_copy_planes", 2)]


def test_a_copy_has_64_kib_in_flight_on_each_sm(card):
    run_host_copies(backend(card))
    for kernel in card.variants["_copy_planes"]:
        before_any_store = kernel.asm["ptx"].partition("st.global")[0]
        assert before_any_store.count("ld.global.v4.b32") * 16 * 32 * kernel.metadata.num_warps == 64 * 1024
