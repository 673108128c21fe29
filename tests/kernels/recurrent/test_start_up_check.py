from dataclasses import replace

import pytest
import torch

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels
from tests.kernels.recurrent.cases import KERNELS, Layer, Shape, checked

pytestmark = pytest.mark.parametrize("kernel", KERNELS)


def wrong_result(right, inputs, state, batch):
    out = right(*inputs, state, batch)
    out[-1] *= 1.01
    return out


def lost_state(right, inputs, state, batch):
    return right(*inputs, replace(state, pool=state.pool.clone()), batch)


def overwritten_checkpoint(right, inputs, state, batch):
    out = right(*inputs, state, batch)
    state.pool[state.indexes(batch.sources[0])] = state.pool[state.indexes(batch.targets[0])]
    return out


def run_check(kernel, fault=None):
    layer, backend = Layer(kernel, Shape(2, 4, 8, 6), [1, 1, 1, 9, 2]), TorchKernels(torch.device("cpu"), torch.float32)
    layer.state.pool.fill_(torch.nan)
    if fault:
        right = getattr(backend, kernel)
        setattr(backend, kernel, lambda *args: fault(right, args[:-2], *args[-2:]))
    return layer.run(checked(backend), layer.state, layer.batch())


def test_a_right_kernel_passes_whatever_the_pool_held(kernel):
    assert run_check(kernel)[3:].isfinite().all()


@pytest.mark.parametrize(
    ("fault", "what"), [(wrong_result, "result"), (lost_state, "state"), (overwritten_checkpoint, "checkpoint")]
)
def test_a_wrong_kernel_fails_the_start(kernel, fault, what):
    with pytest.raises(ConfigError, match=f"'s {what}, in a step, is"):
        run_check(kernel, fault)
