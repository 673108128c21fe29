"""Compares a result with its reference, and words the error when they differ."""

import torch
from torch import Tensor

from spillover.errors import ConfigError

# The error allowed, relative to a vector's norm. Each is several times the dtype's rounding error, except that FP8's
# only allows every value to round the other way.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float8_e4m3fn: 0.15}
OTHER_BACKEND = "choose another --attention-backend (torch is the reference)"


def check_failed(finding: str, remedy: str) -> ConfigError:
    return ConfigError(f"the start-up check failed: {finding}. Its KV would be wrong; {remedy}, and report this")


def compare(what: str, actual: Tensor, expected: Tensor, remedy: str = OTHER_BACKEND, slack: float = 1) -> None:
    """Judges each vector along the last dimension, so that one wrong token or head is not lost among the rest.

    Values that are not finite in the reference are left out: they come from the checkpoint, and fail only the
    requests that use them.
    """
    if actual.shape != expected.shape:
        raise check_failed(f"{what} has the shape {list(actual.shape)}, not {list(expected.shape)}", remedy)
    if not actual.numel():
        return
    tolerance, smallest = slack * TOLERANCES[actual.dtype], torch.finfo(actual.dtype).tiny
    expected = expected.float()
    is_finite = expected.isfinite()
    errors = (actual.float() - expected).where(is_finite, 0).norm(dim=-1)
    sizes = expected.where(is_finite, 0).norm(dim=-1)
    floor = sizes.median() / 10 + smallest * actual.shape[-1] ** 0.5  # Cancellation can make a norm tiny.
    if not (error := (errors / (sizes + floor)).max().item()) <= tolerance:
        finding = f"{what} is off by {error:.2%}, where {tolerance:.2%} is allowed"
        raise check_failed(finding if error < torch.inf else f"{what} is not finite", remedy)


def fill_with_noise(tensor: Tensor, generator: torch.Generator, scale: float | Tensor = 1) -> Tensor:
    """Fills the tensor in place, which keeps its strides. Returns a float32 copy for the reference."""
    noise = torch.randn(tensor.shape, generator=generator, device=tensor.device) * scale
    return tensor.copy_(noise).to(torch.float32, copy=True)
