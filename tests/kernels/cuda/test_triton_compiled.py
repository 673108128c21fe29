"""What the Triton backend's launches compile to for real cards, at real shapes, with no GPU.

The backend is called as the engine calls it, on meta tensors. Triton binds, specialises and compiles each launch as it
would on the card; only the launch itself is left out.
"""

import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from spillover.kernels.cuda.attention.paged import Launcher
from spillover.kernels.cuda.attention.tilings import LayerKind, choose_tilings
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.card import A100, KIB
from spillover.kernels.types import AttentionSpec, KVScales
from tests.kernels.cuda.cards import H100, L40S
from tests.kernels.cuda.triton_cases import SCALED, SCALED_LATENT, make_batch
from tests.servers import require

# For kernels whose tiles do not depend on the card. An A100 allows 163 KiB, but sm_86 and sm_89 allow 99.
SHARED_LIMIT_BYTES = {80: 99 * 1024, 90: 227 * 1024}
CARDS = {card.arch: card for card in (A100, L40S, H100)}
NUM_PAGES = 8192
TRAILER_BYTES = 16


@dataclass(frozen=True)
class Model:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    layers: int = 32
    page_size: int = 64
    window: int = 0
    soft_cap: float = 0.0
    value_dim: int = 0  # makes it MLA
    fp8: bool = False
    kv_scales: KVScales | None = None
    has_sinks: bool = False

    @property
    def spec(self):
        sinks = torch.empty(self.heads, device="meta") if self.has_sinks else None
        return AttentionSpec(self.dim**-0.5, self.window, self.soft_cap, self.value_dim, self.kv_scales, sinks)


LLAMA = Model(torch.bfloat16, heads=32, kv_heads=8, dim=128)
GEMMA = Model(torch.bfloat16, heads=16, kv_heads=8, dim=256, layers=42, window=4096, soft_cap=50.0)
GEMMA4 = Model(torch.bfloat16, heads=32, kv_heads=4, dim=512, layers=10)
DEEPSEEK = Model(torch.bfloat16, heads=16, kv_heads=1, dim=576, layers=27, value_dim=512)
MODELS = {
    "Llama-3-8B": LLAMA,
    "Llama-3-8B, pages of 16": replace(LLAMA, page_size=16),
    "SmolLM2-135M": Model(torch.float32, heads=9, kv_heads=3, dim=64, layers=30),
    "Qwen2.5-0.5B": Model(torch.float16, heads=14, kv_heads=2, dim=64, layers=24),
    "Llama-3-8B, FP8": replace(LLAMA, fp8=True),
    "Llama-3-8B, scaled FP8": replace(LLAMA, **SCALED),
    "Qwen3-30B-A3B": replace(LLAMA, kv_heads=4, layers=48),
    "Gemma-2-9B": GEMMA,
    "Gemma-2-9B, FP8": replace(GEMMA, fp8=True),
    "Gemma-2-9B, scaled FP8": replace(GEMMA, **SCALED),
    "gpt-oss": Model(torch.bfloat16, heads=64, kv_heads=8, dim=64, layers=18, has_sinks=True),
    "gpt-oss, a window": Model(torch.bfloat16, heads=64, kv_heads=8, dim=64, layers=18, window=128, has_sinks=True),
    "Gemma-4-31B, full layers": GEMMA4,
    "Gemma-4-31B, full layers, FP8": replace(GEMMA4, fp8=True),
    "Gemma-4-12B, window layers": replace(GEMMA, page_size=16, window=1024, soft_cap=0.0),
    "Qwen3.5-27B": Model(torch.bfloat16, heads=24, kv_heads=4, dim=256, layers=16),
    "DeepSeek-V2-Lite, or V3 at TP 8": DEEPSEEK,
    "DeepSeek-V2-Lite, FP8": replace(DEEPSEEK, fp8=True),
    "DeepSeek-V2-Lite, scaled FP8": replace(DEEPSEEK, **SCALED_LATENT),
    "DeepSeek-V3": replace(DEEPSEEK, heads=128),
}
# Compiling is slow, so the small card and the deterministic tiles get only the models that come near a limit.
WIDE = ["Llama-3-8B", "Gemma-2-9B", "DeepSeek-V2-Lite, or V3 at TP 8"]
BUILDS = [
    *((arch, name, False) for arch in (80, 90) for name in MODELS),
    *((89, name, False) for name in WIDE),
    *((90, name, True) for name in WIDE),
    (80, WIDE[0], True),
    (89, WIDE[2], True),
    (89, "Gemma-4-31B, full layers", False),
]


@pytest.fixture(params=SHARED_LIMIT_BYTES, ids="sm_{}".format)
def card(request, monkeypatch):
    """Pretends to be a card, and collects each kernel's compiled variants by name."""
    require(not triton.knobs.runtime.interpret, "TRITON_INTERPRET turns the compiler off")
    arch = request.param
    variants = defaultdict(set)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's caches, kept apart from any real device's
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        variants[kernel.__name__].add(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return SimpleNamespace(arch=arch, variants=variants)


def ids(count, offset):
    return torch.empty(offset + count, dtype=torch.int32, device="meta")[offset:]


def device_pool(model):
    shape = (model.layers, NUM_PAGES, 1 if model.value_dim else 2, model.kv_heads, model.page_size, model.dim)
    return torch.empty(shape, dtype=torch.float8_e4m3fn if model.fp8 else model.dtype, device="meta")


def new_kernels(card, model, is_batch_invariant=False):
    return TritonKernels(torch.device("meta"), model.dtype, is_batch_invariant, CARDS[card.arch])


def run_step(kernels, model, spans=((4000, 1), (9, 1), (0, 300), (9000, 32)), offset=0, is_graphed=False):
    """Each of `spans` is a sequence's cached tokens and its new ones."""
    num_tokens, spec = sum(new for _, new in spans), model.spec
    qkv = torch.empty(num_tokens, model.heads + 2 * model.kv_heads, model.dim, dtype=model.dtype, device="meta")
    q, k, v = qkv.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
    seqs = [(row, cached + new, new) for row, (cached, new) in enumerate(spans)]
    batch = make_batch(seqs, torch.empty(0), "meta", is_graphed=is_graphed)
    batch = replace(batch, page_table=ids(512 * 128, offset).view(512, 128), slots=ids(num_tokens, offset))
    kv, cos_sin = device_pool(model)[offset], torch.empty(4096, model.dim - model.value_dim, device="meta")
    kernels.plan_attention(batch)
    if model.value_dim:
        q = q.new_empty(num_tokens, model.heads, 128 + 64)
        kernels.rope_and_write_kv(q, k, None, ids(num_tokens, offset), cos_sin, kv, batch.slots, spec.kv_scales)
        maps = q.new_empty(model.heads, 128, model.value_dim), q.new_empty(model.heads, model.value_dim, 128)
        kernels.latent_attention(q, kv, batch, spec, *maps)
    else:
        kernels.rope_and_write_kv(q, k, v, ids(num_tokens, offset), cos_sin, kv, batch.slots, spec.kv_scales)
        kernels.attention(q, kv, batch, spec)


def run_copies(model, num_pages=5, layers=slice(None), offset=0):
    kernels = TritonKernels(torch.device("meta"), model.dtype)
    pool = device_pool(model)
    page_shape = (model.layers, pool.shape[2], model.page_size, model.dim)
    payload = torch.Size(page_shape).numel()
    host = pool.new_empty(model.kv_heads, 4 * NUM_PAGES, payload + TRAILER_BYTES // pool.element_size())
    device_kv, host_kv = pool[layers], host[..., :payload].unflatten(-1, page_shape)[:, :, layers]
    pages = ids(num_pages, offset)
    kernels.offload_pages(device_kv, host_kv, pages, pages)
    kernels.load_pages(device_kv, host_kv, pages, pages)
    kernels.clone_pages(device_kv, pages, pages)


def constants_of(kernel):
    return {kernel.src.fn.arg_names[index]: value for (index,), value in kernel.src.constants.items()}


def resource_usage(kernel, folder):
    """The cubin's own account, such as {"REG": 128, "STACK": 0, "SHARED": 1024, "LOCAL": 0}."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {name: int(amount) for name, amount in re.findall(r"\b([A-Z]+):(\d+)", report)}


@pytest.mark.parametrize(("card", "name", "is_batch_invariant"), BUILDS, indirect=["card"])
def test_every_kernel_fits_the_card_without_spilling(card, name, is_batch_invariant, tmp_path):
    model, shared_bytes = MODELS[name], CARDS[card.arch].shared_bytes
    run_step(new_kernels(card, model, is_batch_invariant), model)
    run_copies(model)
    assert set(card.variants) - {"_expand"} == {"_rope_and_write_kv", "attend_tiles", "merge_parts", "_copy_planes"}
    assert ("_expand" in card.variants) == (model.value_dim > 0 and not is_batch_invariant)
    for kernel in set().union(*card.variants.values()):
        usage = resource_usage(kernel, tmp_path)
        assert usage["STACK"] == usage["LOCAL"] == 0, kernel.name
        assert kernel.metadata.shared <= shared_bytes, kernel.name

    pool = device_pool(model)[0]
    tilings = choose_tilings(
        CARDS[card.arch], model.dtype, LayerKind.of(pool.new_empty(1, model.heads), pool, model.spec)
    )
    for kernel in card.variants["attend_tiles"]:
        constants = constants_of(kernel)
        rows, num_warps = constants["BLOCK_ROWS"], kernel.metadata.num_warps
        assert "wgmma" not in kernel.asm["ptx"] or rows >= 16 * num_warps, "some warps have no rows of their own"
        if constants["DIM"] == model.dim:  # The plans count on this many at once. An SM reserves 1 KiB for each.
            per_sm = next(each.per_sm for each in tilings[2 * is_batch_invariant :] if each.rows == rows)
            assert per_sm * (kernel.metadata.shared + KIB) <= shared_bytes + KIB
            assert per_sm * num_warps * 32 * resource_usage(kernel, tmp_path)["REG"] <= 65536


@pytest.mark.parametrize("name", [*WIDE, "Llama-3-8B, FP8", "DeepSeek-V2-Lite, FP8"])
def test_a_decode_loads_later_keys_while_it_multiplies(card, name):
    model = MODELS[name]
    run_step(new_kernels(card, model), model)
    [kernel] = [each for each in card.variants["attend_tiles"] if constants_of(each)["SHARES_TASKS"]]
    buffers = rf"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x{model.value_dim or model.dim}x"
    assert min(map(int, re.findall(buffers, kernel.asm["ttgir"]))) >= 2


def test_the_write_and_rope_also_compile_apart(card):
    k, kv = torch.empty(3, 1, DEEPSEEK.dim, dtype=DEEPSEEK.dtype, device="meta"), device_pool(DEEPSEEK)[0]
    TritonKernels(k.device, k.dtype).write_kv(k, None, kv, ids(3, 0))
    q = k.new_empty(3, 8, GEMMA4.dim)
    TritonKernels(k.device, k.dtype).rope(q, ids(3, 0), torch.empty(4096, 128, device="meta"))
    assert set(card.variants) == {"_rope_and_write_kv", "_rope"}


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK], ids=["GQA", "MLA"])
def test_after_one_token_no_batch_shape_or_transfer_size_compiles_again(card, model):
    kernels = new_kernels(card, model)
    run_step(kernels, model, [(0, 1)])
    run_copies(model)
    first = {name: set(variants) for name, variants in card.variants.items()}
    for offset, count in enumerate([1, 3, 16, 256]):
        run_step(kernels, model, [(30000, 1)] * count, offset, is_graphed=True)
        run_step(kernels, model, [(0, count)] * count, offset)
        run_step(kernels, model, [(count, 1), (1000 * count, 32), (1000 * count, 500)], offset)
        run_copies(model, num_pages=count, layers=slice(offset, offset + count), offset=offset)
    assert card.variants == first


@pytest.mark.parametrize("card", [90], indirect=True)
@pytest.mark.parametrize("name", ["Llama-3-8B, scaled FP8", "DeepSeek-V2-Lite, scaled FP8"])
def test_a_layer_with_other_kv_scales_is_neither_compiled_nor_planned_again(card, name, monkeypatch):
    kernels = new_kernels(card, model := MODELS[name])
    run_step(kernels, model)
    first = {name: set(variants) for name, variants in card.variants.items()}
    monkeypatch.setattr(kernels, "plan_attention", lambda batch: None)
    monkeypatch.setattr(Launcher, "plan", lambda *args: pytest.fail("the step was planned again"))
    for scale in (1.0, 16.0):  # Triton would specialise on integers of these values.
        run_step(kernels, replace(model, kv_scales=KVScales(scale, scale)))
    assert card.variants == first


def test_only_16_bit_attention_uses_tensor_cores(card):
    for name, expected in [("Llama-3-8B", True), ("SmolLM2-135M", False)]:
        card.variants.clear()
        run_step(new_kernels(card, MODELS[name]), MODELS[name])
        for kernel in card.variants["attend_tiles"]:
            assert bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"])) == expected, name


def test_pools_are_written_16_bytes_at_a_time_despite_the_trailer(card):
    run_step(new_kernels(card, LLAMA), LLAMA)
    run_copies(LLAMA)
    for kernel in card.variants["_copy_planes"] | card.variants["_rope_and_write_kv"]:
        assert set(re.findall(r"st\.global\S*", kernel.asm["ptx"])) == {"st.global.v4.b32"}, kernel.name
