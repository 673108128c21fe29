"""A quantised weight keeps its values however it is cut, merged and stacked."""

import pytest
import torch

from spillover.kernels.quantized import (
    COLUMN_UNIT,
    QuantizedWeight,
    can_concatenate,
    columns_of,
    concatenate,
    stack,
)
from tests.kernels.quantized_cases import KINDS, random_weight

pytestmark = pytest.mark.quick


def test_a_value_is_its_code_less_its_groups_zero_times_its_groups_scale():
    codes, groups = torch.tensor([[1, 2, 15, 0]], dtype=torch.uint8), torch.tensor([1, 0, 1, 0])
    scales, zeros = torch.tensor([[0.5, 10.0]]), torch.tensor([[3, 5]], dtype=torch.uint8)
    weight = QuantizedWeight.of_codes("int4", codes, scales, groups, zeros=zeros)
    assert weight.dequantize().tolist() == [[-40, -0.5, 100, -1.5]]
    assert QuantizedWeight.of_codes("int4", codes, scales, 2).dequantize().tolist() == [[-3.5, -3, 70, -80]]
    floats = QuantizedWeight.of_codes("fp4", codes, scales, 2, row_scales=torch.tensor([2.0]))
    assert floats.dequantize().tolist() == [[0.5, 1, -120, 0]]


@pytest.mark.parametrize("num_inputs", [384, 208, 75])
@pytest.mark.parametrize("kind", KINDS)
def test_any_rows_and_columns_keep_their_values(kind, num_inputs):
    weight = random_weight(kind, 7, num_inputs)
    values, shuffled = weight.dequantize(), torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0))
    assert values.shape == weight.shape == (7, num_inputs)
    for rows in (slice(2, 5), [6, 0, 3]):
        assert torch.equal(weight[rows].dequantize(), values[rows])
    for columns in (slice(0, 64), slice(64, num_inputs), slice(9, 70), shuffled[:40].tolist()):
        part = weight.columns(columns)
        assert torch.equal(part.dequantize(), values[:, columns])
        assert part.depth % COLUMN_UNIT == part.group_size % COLUMN_UNIT == 0
        assert part.scales.shape == (7, -(-part.depth // part.group_size))


def test_a_cut_through_a_group_halves_the_groups_and_needs_no_gather():
    part = random_weight("int4 with zeros", 4, 512).columns(slice(192, 512))
    assert (part.group_size, part.depth, part.order) == (64, 320, None)


def test_whole_groups_in_activation_order_need_no_gather():
    weight = random_weight("int4 in activation order", 4, 128)
    part = weight.columns(weight.order[32:96].tolist())
    assert (part.group_size, part.depth, part.order) == (32, 64, None)


@pytest.mark.parametrize("kind", KINDS)
def test_merged_and_stacked_matrices_keep_their_values(kind):
    first, second = (random_weight(kind, 5, 160, seed) for seed in (1, 2))
    both = stack([first, second])
    assert torch.equal(both.dequantize(), torch.stack([first.dequantize(), second.dequantize()]))
    assert torch.equal(both[1].dequantize(), second.dequantize())
    assert torch.equal(concatenate([first[3:], first[:3]]).dequantize(), first.dequantize().roll(2, 0))
    assert can_concatenate([first, second]) == (first.order is None)
    assert not can_concatenate([first, first.dequantize()])


def test_an_empty_part_is_a_plain_matrix():
    weight = random_weight("int4", 5, 64)
    assert columns_of(weight, slice(64, 64)).shape == torch.Size([5, 0])
    assert concatenate([weight[5:], weight[5:]]).shape == torch.Size([0, 64])
