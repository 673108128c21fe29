import pytest
import torch

from spillover.kernels.cpu.backend import CpuKernels
from tests.kernels.recurrent import cases
from tests.kernels.recurrent.cases import KERNELS, Layer, Shape

pytestmark = pytest.mark.parametrize("kernel", KERNELS)

# One has several tasks a head, one has rows that end inside a vector, and one has rows shorter than a vector.
SHAPES = Shape(2, 4, 128, 80), Shape(1, 3, 44, 7, taps=3), Shape(2, 2, 4, 16, taps=2)


@pytest.fixture(scope="module")
def kernels():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield CpuKernels(torch.device("cpu"), torch.float32)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_matches_the_reference_and_writes_only_its_targets(kernels, kernel, shape):
    cases.check_against_the_reference(kernels, Layer(kernel, shape, [1, 1, 2, 70, 1, 5]))


@pytest.mark.parametrize("shape", SHAPES)
def test_its_bits_depend_on_neither_batch_nor_chunks(kernels, kernel, shape):
    cases.check_invariance(kernels, Layer(kernel, shape, [1, 20, 9]))


def test_a_nan_stays_in_its_sequence(kernels, kernel):
    cases.check_that_a_nan_stays_in_its_sequence(kernels, Layer(kernel, SHAPES[1], [1, 5, 3]))


def test_a_replay_reads_its_sequences_and_pages_anew(kernels, kernel):
    layer = Layer(kernel, SHAPES[0], [1, 2, 6])
    state, expected_state, batch = layer.fresh_state(), layer.fresh_state(), layer.batch()
    replay = kernels.record(lambda cut: layer.run(kernels, state, batch))
    batch.query_starts[1:3] = torch.tensor([4, 5])
    batch.sources.copy_(layer.sources.flip(0))
    batch.targets.copy_(layer.targets.flip(0))
    assert torch.equal(replay(), layer.run(kernels, expected_state, batch))
    assert torch.equal(state.pool, expected_state.pool)


@pytest.mark.parametrize(("field", "value"), [("sources", -99), ("targets", 99), ("query_starts", 99), ("parts", 3)])
def test_an_index_out_of_range_is_refused(kernels, kernel, field, value):
    layer = Layer(kernel, SHAPES[1], [1, 2])
    batch = layer.batch()
    getattr(layer.state if field == "parts" else batch, field)[-1] = value
    with pytest.raises(IndexError):
        layer.run(kernels, layer.state, batch)
