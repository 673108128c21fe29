"""The wrappers of the per-token kernels: embedding, norms, activations and RoPE."""

import math

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.runtime.launch import Helpers, kernel
from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS

# These activations are `x * sigmoid(a * x + b * x ** 3)`.
SIGMOID_FACTORS = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}


def look_up(helpers: Helpers | None, panels: Tensor, vocab_size: int, ids: Tensor) -> Tensor:
    """Rows of the table that `Packer.pack` made into `panels`."""
    ids, tokens, hidden = ids.contiguous(), len(ids), panels.shape[1]
    out = ids.new_empty(tokens, hidden, dtype=torch.float32)
    kernel("rowwise.look_up")(
        if_worthwhile(helpers, tokens),
        *(out.data_ptr(), address(ids, (tokens,), torch.int32)),
        *(panels.data_ptr(), panels.data_ptr(), panels.dtype is torch.bfloat16),
        *(vocab_size, tokens, hidden),
    )
    return out


def rms_norm(helpers: Helpers | None, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    by_head = x if x.ndim == 3 else x.unsqueeze(1)
    tokens, heads, dim = by_head.shape
    out = x.new_empty(x.shape)
    inputs = *address_and_stride(by_head, (tokens, heads, dim)), address(weight, (dim,))
    kernel("rowwise.rms_norm")(if_worthwhile(helpers, tokens), out.data_ptr(), *inputs, tokens, heads, dim, eps)
    return out


def add_norm(
    helpers: Helpers | None, x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, subtracts_mean: bool
) -> Tensor:
    x = x.contiguous()
    tokens, hidden = shape = x.shape
    out = torch.empty_like(x)
    tensors = out.data_ptr(), address(x, shape), address(residual, shape), address(weight, (hidden,))
    kernel("rowwise.add_norm")(if_worthwhile(helpers, tokens), *tensors, tokens, hidden, eps, subtracts_mean)
    return out


def activate(helpers: Helpers | None, name: str, x: Tensor, *, is_gated: bool = False) -> Tensor:
    """`name` is one of `SIGMOID_FACTORS`. If `is_gated`, `x` holds the gate and then up."""
    x = x.contiguous()
    tokens, width = len(x), x.shape[1] // (1 + is_gated)
    source, out = address(x, (tokens, (1 + is_gated) * width)), x.new_empty(tokens, width)
    kernel("rowwise.activate")(
        if_worthwhile(helpers, tokens), out.data_ptr(), source, tokens, width, is_gated, *SIGMOID_FACTORS[name]
    )
    return out


def soft_cap(helpers: Helpers | None, logits: Tensor, cap: float) -> Tensor:
    logits = logits.contiguous()
    tokens, vocab_size = shape = logits.shape
    out = torch.empty_like(logits)
    kernel("rowwise.soft_cap")(helpers, out.data_ptr(), address(logits, shape), tokens * vocab_size, cap)
    return out


def rope(helpers: Helpers | None, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    tokens, heads, dim = x.shape
    num_positions, rope_dim = cos_sin.shape
    kernel("rowwise.rope")(
        if_worthwhile(helpers, tokens),
        *address_and_stride(x, (tokens, heads, dim)),
        address(positions, (tokens,), torch.int32),
        address(cos_sin, (num_positions, min(rope_dim, dim) // 2 * 2)),
        *(num_positions, tokens, heads, dim, rope_dim),
    )


def mrope(helpers: Helpers | None, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
    tokens, (num_positions, dim) = positions.shape[1], cos_sin.shape
    out = cos_sin.new_empty(tokens, dim)
    kernel("rowwise.mrope")(
        if_worthwhile(helpers, tokens),
        out.data_ptr(),
        address(positions, (3, tokens), torch.int32),
        address(axes, (dim // 2,), torch.int32),
        address(cos_sin, (num_positions, dim // 2 * 2)),
        *(num_positions, tokens, dim),
    )
    return out


def if_worthwhile(helpers: Helpers | None, tokens: int) -> Helpers | None:
    return helpers if tokens > ROWWISE_TASK_TOKENS else None
