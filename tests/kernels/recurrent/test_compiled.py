"""What the recurrent Triton kernels compile to for real cards, at real shapes, with no GPU."""

import re

import pytest
import torch

from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from tests.kernels.cuda import test_triton_compiled as compiled
from tests.kernels.recurrent.cases import REAL_LAYERS

card = compiled.card
NUM_PARTS, PAGE_STRIDE = 49, 32768

# Compiling is slow, so each card gets the shapes that differ most. A rank's shape only has fewer heads.
BUILDS = [
    (90, "Qwen3-Next", 1),
    (80, "Qwen3.5-27B", 8),
    (89, "Qwen3-Next", 1),
    (90, "Nemotron-H-56B", 8),
    (80, "Nemotron-H-56B", 1),
    (89, "Nemotron Nano 2", 1),
]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_layer(kernels, rule, shape, num_decodes=2, prefills=(300, 7), offset=0):
    """Any torch operation that reads a value on the host fails on these tensors."""
    num_seqs, num_tokens = num_decodes + len(prefills), num_decodes + sum(prefills)
    pages = compiled.ids(num_seqs * NUM_PARTS, offset).view(num_seqs, NUM_PARTS)
    batch = StateBatch(compiled.ids(num_seqs + 1, offset), pages, pages, num_decodes)

    def state(rows, width):
        return StateArray(
            empty(1 << 33), empty(rows, dtype=torch.int32), empty(rows, dtype=torch.int64), width, PAGE_STRIDE
        )

    projection = empty(num_tokens, shape.channels + 2 * shape.heads, dtype=kernels.dtype)
    x, dt, beta = projection.split([shape.channels, shape.heads, shape.heads], 1)
    by_head, bias = empty(shape.heads), empty(shape.channels) if rule == "mamba2" else None
    x = kernels.short_conv(x, empty(shape.channels, shape.taps), bias, state(shape.channels, shape.taps - 1), batch)
    (q, k, v), memory = shape.split(x), state(shape.heads * shape.value_dim, shape.key_dim)
    if rule == "mamba2":
        kernels.mamba2(v, dt, k, q, Decay(by_head, by_head), by_head, memory, batch)
    else:
        kernels.gated_delta_rule(q, k, v, dt, beta, Decay(by_head, by_head), memory, batch)


def backend(card, dtype=torch.bfloat16, is_batch_invariant=False):
    return TritonKernels(torch.device("meta"), dtype, is_batch_invariant, compiled.CARDS[card.arch])


@pytest.mark.parametrize(("card", "name", "tp"), BUILDS, indirect=["card"])
def test_every_kernel_fits_the_card_without_spilling(card, name, tp, tmp_path):
    rule, shape = REAL_LAYERS[name]
    run_layer(backend(card), rule, shape.on_rank(tp))
    assert set(card.variants) == {"_convolve_all", "_convolve_starts", "_scan_tokens", "_prepare_tiles", "_scan_tiles"}
    for kernel in set().union(*card.variants.values()):
        usage = compiled.resource_usage(kernel, tmp_path)
        assert usage["STACK"] == usage["LOCAL"] == 0, kernel.name
        assert kernel.metadata.shared <= compiled.CARDS[card.arch].shared_bytes, kernel.name
        uses_tensor_cores = bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"]))
        assert uses_tensor_cores == kernel.name.endswith("_tiles"), kernel.name
    [decode] = card.variants["_scan_tokens"]
    assert "ld.global.v4.b32" in decode.asm["ptx"], "the state is not read 16 bytes at a time"


@pytest.mark.parametrize("card", [90], indirect=True)
@pytest.mark.parametrize("is_batch_invariant", [False, True])
def test_after_one_mixed_step_no_batch_compiles_again(card, is_batch_invariant):
    kernels = backend(card, is_batch_invariant=is_batch_invariant)
    run_layer(kernels, *REAL_LAYERS["Qwen3-Next"])
    first = {name: set(variants) for name, variants in card.variants.items()}
    assert ("_scan_tiles" in first) != is_batch_invariant
    for offset, (num_decodes, prefills) in enumerate([(1, ()), (256, ()), (0, (8192,)), (3, (2,) * 16), (0, (1,))]):
        run_layer(kernels, *REAL_LAYERS["Qwen3-Next"], num_decodes, prefills, offset)
    assert card.variants == first
