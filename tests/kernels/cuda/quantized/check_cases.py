"""The start-up check of quantised layers, on right kernels and on wrong ones, for the interpreter and the GPU."""

import re
from dataclasses import replace
from functools import partial

import torch

from spillover.errors import ConfigError
from spillover.kernels.moe import SWIGLU
from spillover.workers.config import ReplicaConfig
from spillover.workers.rank.check.layers import CheckedLayers
from spillover.workers.setup import Setup
from tests.kernels.cuda.quantized.cases import BY_BLOCK, SHUFFLED, backend, weight_of

HIDDEN, WIDTH = 144, 160  # Each has two of FP8's blocks.


def nibbles_swapped(weight):
    return replace(weight, codes=weight.codes << 4 | weight.codes >> 4)


def scales_rolled(weight):
    return replace(weight, scales=weight.scales.roll(1, -1))


def slightly_large(weight):
    """The loose check of FP8 experts lets this pass."""
    return replace(weight, scales=weight.scales * 1.06)


def unchanged(weight):
    return weight


# The kind, the kernel, what it does to each weight that it is given, and what the refusal must say.
FAULTS = {
    "nibbles": ("nvfp4", "linear", [nibbles_swapped], "linear layer"),
    "zeros": ("int4 with zeros", "embedding", [partial(replace, zeros=None)], "embedding"),
    "order": (SHUFFLED, "experts", [unchanged, lambda each: replace(each, order=each.order[[0] * 3])], "of experts"),
    "FP8 scales": (BY_BLOCK, "linear", [scales_rolled], "linear layer"),
    "FP8 gate and up": (
        BY_BLOCK,
        "experts",
        [lambda each: replace(each, scales=each.scales * 1.025), unchanged],
        "gate and up",
    ),
    "FP8 down": (BY_BLOCK, "experts", [unchanged, slightly_large], "FP8 product of the experts' down"),
}


def finding(device, folder, dtype, kind, kernel, faults=(), spec=SWIGLU):
    """What the check says of the kernel, or None if it passes. `folder` holds a model with experts."""
    kernels = backend(device, dtype)
    shapes = (
        [(3, (1 + spec.is_gated) * WIDTH, HIDDEN), (3, HIDDEN, WIDTH)] if kernel == "experts" else [(WIDTH, HIDDEN)]
    )
    if faults:
        prepare = getattr(kernels, kernel)
        setattr(
            kernels, kernel, lambda *args: prepare(*(fault(each) for fault, each in zip(faults, args, strict=False)))
        )
    checked = CheckedLayers(kernels, Setup.resolve(ReplicaConfig(model=str(folder), device=device), 0))
    try:
        getattr(checked, kernel)(*(weight_of(kind, *shape) for shape in shapes), *[spec] * (kernel == "experts"))
    except ConfigError as error:
        return str(error)
    return None


def check_refusal(device, folder, name):
    *arguments, expected = FAULTS[name]
    assert re.match(f"the start-up check failed: .*{expected}", str(finding(device, folder, torch.float16, *arguments)))
