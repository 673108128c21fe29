"""The LoRA of the reference and of the CPU backend."""

from dataclasses import replace

import pytest
import torch

from spillover.kernels.backends import select_kernels
from spillover.workers.rank.check.lora import lora_weights
from tests.kernels import lora_cases as cases

each_backend = pytest.mark.parametrize("backend", ["torch", "cpu"])


@pytest.fixture
def kernels():
    return select_kernels("cpu", torch.device("cpu"), torch.float32)


@each_backend
@pytest.mark.parametrize("name", cases.CASES)
def test_lora_matches_merged_weights(backend, name):
    cases.check("cpu", backend, torch.float32, cases.CASES[name])


@each_backend
def test_a_row_is_not_spoiled_by_its_neighbours(backend):
    cases.check_neighbours_stay_apart("cpu", backend, torch.float32)


@each_backend
def test_experts_with_an_adapter_match_merged_experts(backend):
    cases.check_adapted_experts("cpu", backend, torch.float32)


@pytest.mark.parametrize("num_rows", [3, 8, 21, 200])
def test_a_cpu_gives_a_row_the_same_bits_alone_and_in_any_batch(kernels, num_rows):
    case = replace(cases.CASES["odd sizes"], inputs=num_rows, widths=(155, 5))
    out, x, groups, pairs = cases.build(kernels, case)

    def run(rows):
        return cases.run(kernels, case, out[rows], x[rows], groups[rows], pairs)

    assert torch.equal(run(slice(None)), torch.cat([run(slice(row, row + 1)) for row in range(num_rows)]))


@pytest.mark.parametrize(("field", "value"), [(0, 10**9), (0, -16), (1, 36), (2, 17), (3, 57)])
def test_a_cpu_refuses_an_index_that_points_outside_its_tensors(kernels, field, value):
    out, x, groups, pairs = cases.build(kernels, cases.CASES["a decode"])
    weights = lora_weights(kernels, pairs)
    weights.index[0, 0, 0, field] = value
    with pytest.raises(IndexError):
        kernels.add_lora(out, x, kernels.group_rows(groups, len(pairs)), weights)


def test_a_cpu_refuses_a_slot_that_does_not_exist(kernels):
    with pytest.raises(IndexError):
        kernels.group_rows(torch.tensor([0, 4], dtype=torch.int32), 4)
