"""The CPU's kernels for quantised weights, bit for bit against its float32 kernels on the dequantised weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.cpu.matmul import Packer
from spillover.kernels.cpu.quantized import QuantizedPanels
from spillover.kernels.cpu.runtime.launch import deferring_calls
from spillover.kernels.quantized import QuantizedWeight, dequantized
from tests.kernels.cpu.test_layers import CPU, REFERENCE, noise, threads
from tests.kernels.quantized_cases import KINDS, random_stack, random_weight

SCALE_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def kernels():
    with threads(3):
        return CpuKernels(CPU, torch.float32)


def float32_product(kernels, weight, bias, x):
    """Adds in the order of the weight's columns. PADDING picks the column of zeros that is appended."""
    order = slice(-1) if weight.order is None else weight.order
    return kernels.linear(F.pad(weight.dequantize(), (0, 1))[:, order], bias)(F.pad(x, (0, 1))[:, order])


def all_tokens(table):
    return torch.arange(len(table), dtype=torch.int32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "num_inputs"), [(1, 16), (37, 75), (293, 1232)])
def test_a_product_has_the_bits_of_the_float32_one_in_any_batch(kernels, kind, width, num_inputs):
    weight, bias, x = random_weight(kind, width, num_inputs), noise(width), noise(300, num_inputs, seed=1)
    layer, expected = kernels.linear(weight, bias), float32_product(kernels, weight, bias, x)
    torch.testing.assert_close(expected, REFERENCE.linear(weight, bias)(x), atol=5e-5, rtol=5e-5)
    for tokens in [*range(35), 300]:
        assert torch.equal(layer(x[:tokens]), expected[:tokens])


@pytest.mark.parametrize("dtype", SCALE_DTYPES)
@pytest.mark.parametrize("element", ["int8", "int4", "fp8", "fp4"])
def test_every_code_has_its_exact_value_under_any_scale(kernels, element, dtype):
    limit, scales = 1 << int(element[-1]), [1.0, -0.3, 0.0, 3e-7, 6e4, torch.nan]  # 3e-7 is a subnormal float16.
    codes = ((torch.arange(256) + torch.arange(9).view(-1, 1)) % limit).to(torch.uint8).repeat(len(scales), 1)
    scales = torch.tensor(scales).repeat_interleave(9).view(-1, 1).expand(-1, 6).to(dtype)
    zeros = codes[:, -6:].flip(0) if element.startswith("int") else None
    for each in (None, zeros):
        table = QuantizedWeight.of_codes(element, codes, scales, 48, zeros=each)
        found = kernels.embedding(table)(all_tokens(table))
        torch.testing.assert_close(found, table.dequantize(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_nan_code_reaches_its_output_and_no_other(kernels, tokens):
    weight = random_weight("fp8 by block", 40, 256)
    weight.codes[3, 200], weight.codes[39, 7] = 0x7F, 0xFF
    is_nan = kernels.linear(weight)(noise(tokens, 256)).isnan()
    assert is_nan.nonzero().tolist() == [[token, row] for token in range(tokens) for row in (3, 39)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hidden", [75, 1232])
def test_a_tied_embedding_is_read_from_the_packed_head(kernels, kind, hidden):
    table, x = random_weight(kind, 75, hidden), noise(3, hidden)
    expected, logits = table.dequantize(), float32_product(kernels, table, None, x)
    look_up, head = kernels.tied_embedding(table)
    for tensor in (table.codes, table.scales, table.zeros, table.row_scales, table.order):
        if tensor is not None:
            tensor.zero_()  # Nothing may still refer to it.
    assert torch.equal(look_up(all_tokens(table).flip(0)), expected.flip(0))
    assert torch.equal(head(x), logits)
    for token in (-1, 75):
        with pytest.raises(IndexError):
            look_up(torch.tensor([token], dtype=torch.int32))


@pytest.mark.parametrize(
    "kinds", [("int4 in activation order", "nvfp4"), ("mxfp4", None), (None, "int4 in activation order")], ids=str
)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(37, 40, 25), (350, 304, 144)])
def test_experts_of_two_kinds_are_right_in_any_batch(kernels, kinds, tokens, hidden, width):
    stacks = [
        random_stack(kind, 5, *shape) if kind else noise(5, *shape) / shape[1] ** 0.5
        for kind, shape in zip(kinds, [(2 * width, hidden), (hidden, width)], strict=True)
    ]
    weights, chosen = noise(tokens, 5, seed=2).softmax(1).topk(2)
    layer, inputs = kernels.experts(*stacks), (noise(tokens, hidden, seed=3), chosen.int(), weights)
    whole = layer(*inputs)
    torch.testing.assert_close(whole, REFERENCE.experts(*map(dequantized, stacks))(*inputs), atol=2e-5, rtol=2e-5)
    for rows in (slice(0, 1), slice(3, 10), slice(0)):
        assert torch.equal(layer(*(each[rows] for each in inputs)), whole[rows])


def test_a_recording_replays_the_lookup_and_the_reordering_in_native_code(kernels):
    look_up, head = kernels.tied_embedding(random_weight("int4 in activation order", 64, 75))
    ids, calls = torch.tensor([1, 2], dtype=torch.int32), []
    replay = kernels.record(lambda cut: head(look_up(ids)))
    ids += 40
    assert torch.equal(replay(), head(look_up(ids)))
    with deferring_calls(calls.append):
        head(look_up(ids))
    assert len(calls) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_stays_at_its_packed_size(kind):
    weight = random_weight(kind, 64, 1024)
    assert QuantizedPanels(Packer(), weight).nbytes == pytest.approx(weight.nbytes, rel=0.1)


def test_a_weight_whose_parts_do_not_fit_is_refused(kernels):
    weight = random_weight("int4 in activation order", 8, 64)
    for wrong, message in (
        ({"order": weight.order + 1}, "each of 64 inputs once"),
        ({"order": weight.order.clamp(max=5)}, "each of 64 inputs once"),
        ({"order": weight.order.long()}, "expected torch.int32"),
        ({"order": None, "num_inputs": 60}, "each of 60 inputs once"),
        ({"group_size": 16}, r"expected torch.float16 \[8, 4\]"),
        ({"group_size": 40}, "units of 16"),
        ({"scales": weight.scales.double()}, "scales cannot be"),
        ({"zeros": weight.zeros[:4]}, "expected torch.uint8"),
        ({"row_scales": torch.ones(8)}, "no row scales"),
        ({"element": "fp4"}, "no zeros"),
    ):
        with pytest.raises(ValueError, match=message):
            kernels.linear(replace(weight, **wrong))
