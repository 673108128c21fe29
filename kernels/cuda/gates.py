"""The reference's sigmoid gate, gated norm and squared ReLU. Each computes in float32 and rounds once."""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.rowwise import BLOCK


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
    out = x.new_empty(x.shape)
    num_tokens, num_groups, dim = x.shape
    block_dim = triton.next_power_of_2(dim)
    block_groups = min(triton.next_power_of_2(num_groups), triton.cdiv(BLOCK, block_dim))
    _gated_norm[num_tokens, triton.cdiv(num_groups, block_groups)](
        x,
        gate,
        weight,
        out,
        x.stride(0),
        gate.stride(0),
        eps,
        NUM_GROUPS=num_groups,
        DIM=dim,
        BLOCK_GROUPS=block_groups,
        BLOCK_DIM=block_dim,
        GATES_FIRST=gates_first,
        num_warps=min(max(block_dim // 512, 4), 16),
    )
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    _sigmoid_gate[len(x), triton.cdiv(width, BLOCK)](
        x, gate, out, x.stride(0), gate.stride(0), WIDTH=width, IS_SCALAR=gate.shape[1] == 1, BLOCK=BLOCK
    )
    return out


def squared_relu(x: Tensor) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    _squared_relu[len(x), triton.cdiv(width, BLOCK)](x, out, x.stride(0), WIDTH=width, BLOCK=BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    GATES_FIRST: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    in_token = groups * DIM + dims
    real = (groups < NUM_GROUPS) & (dims < DIM)
    values = tl.load(x + token * x_stride + in_token, mask=real, other=0.0)
    gates = tl.load(gate + token * gate_stride + in_token, mask=real, other=0.0).to(tl.float32)
    wide = values.to(tl.float32)
    gated = wide * gates * tl.sigmoid(gates)
    measured = gated if GATES_FIRST else wide
    scale = tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / DIM + eps)
    result = gated * scale * tl.load(weight + in_token, mask=real, other=0.0)
    tl.store(out + token * (NUM_GROUPS * DIM) + in_token, result.to(values.dtype), mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    IS_SCALAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    values = tl.load(x + token * x_stride + columns, mask=real, other=0.0)
    gates = tl.load(gate + token * gate_stride + (0 * columns if IS_SCALAR else columns), mask=real, other=0.0)
    tl.store(out + token * WIDTH + columns, (values * tl.sigmoid(gates.to(tl.float32))).to(values.dtype), mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def _squared_relu(x: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    values = tl.load(x + token * stride + columns, mask=real, other=0.0)
    wide = values.to(tl.float32)
    tl.store(out + token * WIDTH + columns, tl.where(wide < 0, 0.0, wide * wide).to(values.dtype), mask=real)
