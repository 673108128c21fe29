import gc

import pytest
import torch

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.cpu.runtime import recording
from spillover.kernels.types import CannotRecordError


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.device("cpu"), torch.float32)


def test_a_replay_repeats_kernels_and_torch_in_order_on_new_values(kernels):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 64), torch.randn(50)
    first, second = kernels.linear(torch.randn(100, 64)), kernels.linear(torch.randn(7, 50))  # both padded

    def forward(cut=None):
        hidden = kernels.rms_norm(kernels.silu_mul(first((x * 2).add_(x).mul_(3))), weight, 1e-6)
        return second(kernels.add_rms_norm(hidden, torch.zeros_like(hidden), weight, 1e-6))

    replay = kernels.record(forward)
    gc.collect()
    for _ in range(3):
        x.normal_()
        assert torch.equal(replay(), forward())


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x[:1]),
        lambda x: x * 2 if x[:1] else x,
        lambda x: x[x.to(torch.bool)],
        lambda x: x.sub_(1),
        lambda x: torch.mul(x, 2, out=x),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused_and_kernels_run_again(kernels, forward):
    x = torch.ones(4)
    with pytest.raises(CannotRecordError):
        kernels.record(lambda cut: forward(x))
    assert x.tolist() == [1] * 4
    assert kernels.linear(torch.ones(1, 4))(x[None]).item() == 4


def test_a_replay_checks_its_indexes_each_time(kernels):
    x, positions, cos_sin = torch.ones(1, 1, 8), torch.zeros(1, dtype=torch.int32), torch.ones(4, 8)
    replay = kernels.record(lambda cut: kernels.rope(x, positions, cos_sin))
    positions.fill_(4)
    with pytest.raises(IndexError):
        replay()
    positions.fill_(3)
    replay()


def test_a_cut_runs_plain_python_between_the_kernels_of_each_replay(kernels):
    x, seen, answer = torch.ones(2, 8), torch.zeros(3, 4), torch.zeros(2, 8)

    def forward(cut):
        seen[:2].copy_(kernels.silu_mul(x))
        cut(lambda: answer.fill_(seen[0, 0].item()))
        return kernels.silu_mul(answer)

    replay = kernels.record(forward)
    assert not seen.any()
    for value in (1.0, 2.0):
        x.fill_(value)
        assert torch.equal(replay(), kernels.silu_mul(kernels.silu_mul(x).repeat(1, 2)))


def test_recordings_share_the_memory_of_one_layer_and_still_replay_in_any_order(kernels):
    torch.manual_seed(0)
    layer, pool = kernels.linear(torch.randn(128, 64) / 8), recording.Pool()

    def forward(x):
        for _ in range(30):
            first, second = kernels.silu_mul(layer(x)).chunk(2, dim=1)
            x = torch.cat([second, first], dim=1).clamp(-1, 1) + 0.5
        return x

    inputs = [torch.randn(16, 64) for _ in range(4)]
    replays = [recording.record(lambda cut, x=x: forward(x), pool) for x in inputs]
    assert pool.size_bytes <= 8 * inputs[0].nbytes
    for index in (2, 0, 3, 1, 0):
        assert torch.equal(replays[index](), forward(inputs[index]))


def test_a_replay_stops_at_a_wrong_index_and_names_its_kernel(kernels):
    x, positions, cos_sin = torch.ones(1, 1, 8), torch.full((1,), 4, dtype=torch.int32), torch.ones(4, 8)
    residual, weight = torch.zeros(1, 8), torch.ones(8)

    def forward(cut):
        kernels.add_rms_norm(x[0], residual, weight, 1e-6)
        kernels.rope(x, positions, cos_sin)
        return kernels.add_rms_norm(x[0], residual, weight, 1e-6)

    with pytest.raises(IndexError, match="rope"):
        kernels.record(forward)()
    assert residual.tolist() == [[1] * 8]
