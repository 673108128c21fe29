"""Rounding a matrix on load: how close it stays, and that its codes depend on nothing but its values."""

import hashlib

import pytest
import torch

from spillover.workers.quantization import rounding
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.quantization.rounding import quantize
from spillover.workers.quantization.scheme import LayerFormat

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
FORMATS = {method: OnLoadScheme(method).format_of("model.layers.0.mlp.up_proj") for method in ("fp8", "int8", "int4")}
FOR_DUMMIES = {"fp4": LayerFormat("fp4", 16), "int4 symmetric": LayerFormat("int4", 128)}
# The largest error, as a share of the largest weight in the row.
ERRORS = {"fp8": 1 / 28, "int8": 1 / 250, "int4": 1 / 14, "fp4": 1 / 5.9, "int4 symmetric": 1 / 13.9}


def matrix(num_inputs=200):
    """Made of whole numbers, so that it is the same in every version of torch. Its rows differ widely in size."""
    numbers = torch.arange(24 * num_inputs).view(24, num_inputs)
    return (numbers * numbers * 7919 % 2003 - 1001) * torch.tensor([[2.0**power] for power in range(-40, 8, 2)])


@pytest.mark.parametrize("num_inputs", [200, 256, 9])
@pytest.mark.parametrize("name", ERRORS)
def test_a_weight_moves_by_half_a_step_at_most(name, num_inputs):
    values, target = matrix(num_inputs), (FORMATS | FOR_DUMMIES)[name]
    weight = quantize(values, target, CPU)
    assert ((weight.dequantize() - values).abs() <= ERRORS[name] * values.abs().amax(1, keepdim=True)).all()
    assert weight.order is not None or weight.nbytes == target.size_bytes(*values.shape)


@pytest.mark.parametrize("method", FORMATS)
def test_a_row_rounds_alike_in_any_block_and_from_any_dtype(method, monkeypatch):
    values = matrix().bfloat16()
    whole = quantize(values, FORMATS[method], CPU).dequantize()
    monkeypatch.setitem(rounding._BLOCK_WEIGHTS, "cpu", 1000)
    assert torch.equal(quantize(values[3:].float(), FORMATS[method], CPU).dequantize(), whole[3:])


@pytest.mark.parametrize("method", FORMATS)
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(method):
    values = torch.zeros(5, 64)
    values[1:, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, -1.0])
    rounded = quantize(values, FORMATS[method], CPU).dequantize()
    assert rounded[:, 3].isfinite().tolist() == [True, False, False, False, True]
    assert rounded[[0, 4]].count_nonzero() == 1


@pytest.mark.parametrize(
    ("method", "digest"), [("fp8", "1b4e6f04efd4"), ("int8", "49be0ab88e39"), ("int4", "87225605cdc1")]
)
def test_the_codes_are_those_of_the_version_in_page_names(method, digest):
    """If this fails, stored pages are of other weights: raise the scheme's version as well as these digests."""
    rounded = quantize(matrix(), FORMATS[method], CPU).dequantize()
    assert hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:12] == digest
    assert OnLoadScheme(method).identity()["version"] == 1
