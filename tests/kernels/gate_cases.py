"""Checks of the hybrid models' row-wise kernels against the reference, for any backend."""

import torch

from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
EPS = 1e-2  # large enough to be missed
# Tokens, groups and their size.
SHAPES = {"one value": (2, 1, 1), "odd sizes": (37, 3, 21), "Qwen3-Next": (3, 32, 128), "Nano-9B-v2": (2, 8, 1280)}
KERNELS = {
    "norm, then gate": lambda kernels, x, gate, weight: kernels.gated_rms_norm(x, gate, weight, EPS, False),
    "gate, then norm": lambda kernels, x, gate, weight: kernels.gated_rms_norm(x, gate, weight, EPS, True),
    "a gate for each value": lambda kernels, x, gate, weight: kernels.sigmoid_gate(x.flatten(1), gate.flatten(1)),
    "a gate for each token": lambda kernels, x, gate, weight: kernels.sigmoid_gate(x.flatten(1), gate[:, 0, :1]),
    "squared ReLU": lambda kernels, x, gate, weight: kernels.activation("relu2")(x.flatten(1).clone()),
}


def check(device, backend, dtype, shape):
    """The gate is a view between NaNs, so that a stray read shows. A token alone must get the same bits."""
    device = torch.device(device)
    kernels, reference = select_kernels(backend, device, dtype), TorchKernels(device, torch.float32)
    x, values, weights = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    gate = x.new_full((shape[0], shape[1] + 2, shape[2]), torch.nan)[:, 1:-1].copy_(4 * values)
    gate[0, 0, 0], gate[1, 0, 0], x[-1, -1, -1] = -200, 200, torch.nan
    weight = weights[0].float()
    for name, run in KERNELS.items():
        actual, expected = run(kernels, x, gate, weight), run(reference, x.float(), gate.float(), weight)
        bound = TOLERANCE[dtype]
        torch.testing.assert_close(actual.float(), expected, atol=bound, rtol=bound, equal_nan=True, msg=name)
        assert (actual.dtype, actual.is_contiguous()) == (dtype, True), name
        assert torch.equal(run(kernels, x[:1], gate[:1], weight), actual[:1]), name
