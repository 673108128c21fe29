"""The wrappers of the per-token kernels: norms, activations and RoPE."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS


def add_rms_norm(helpers: Helpers | None, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _add_norm("rowwise.add_rms_norm", helpers, x, residual, weight, eps)


def add_layer_norm(helpers: Helpers | None, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _add_norm("rowwise.add_layer_norm", helpers, x, residual, weight, eps)


def silu_mul(helpers: Helpers | None, gate_up: Tensor) -> Tensor:
    gate_up = gate_up.contiguous()
    tokens, both = gate_up.shape
    width = both // 2
    source = address(gate_up, (tokens, 2 * width))
    out = gate_up.new_empty(tokens, width)
    kernel("rowwise.silu_mul")(_if_worthwhile(helpers, tokens), out.data_ptr(), source, tokens, width)
    return out


def rope(helpers: Helpers | None, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    tokens, heads, dim = x.shape
    num_positions, rope_dim = cos_sin.shape
    kernel("rowwise.rope")(
        _if_worthwhile(helpers, tokens),
        *address_and_stride(x, (tokens, heads, dim)),
        address(positions, (tokens,), torch.int32),
        address(cos_sin, (num_positions, min(rope_dim, dim) // 2 * 2)),
        *(num_positions, tokens, heads, dim, rope_dim),
    )


def mrope(helpers: Helpers | None, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
    tokens, (num_positions, dim) = positions.shape[1], cos_sin.shape
    out = cos_sin.new_empty(tokens, dim)
    kernel("rowwise.mrope")(
        _if_worthwhile(helpers, tokens),
        out.data_ptr(),
        address(positions, (3, tokens), torch.int32),
        address(axes, (dim // 2,), torch.int32),
        address(cos_sin, (num_positions, dim // 2 * 2)),
        *(num_positions, tokens, dim),
    )
    return out


def _add_norm(name: str, helpers: Helpers | None, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    tokens, hidden = shape = x.shape
    out = torch.empty_like(x)
    inputs = address(x, shape), address(residual, shape), address(weight, (hidden,))
    kernel(name)(_if_worthwhile(helpers, tokens), out.data_ptr(), *inputs, tokens, hidden, eps)
    return out


def _if_worthwhile(helpers: Helpers | None, tokens: int) -> Helpers | None:
    return helpers if tokens > ROWWISE_TASK_TOKENS else None
