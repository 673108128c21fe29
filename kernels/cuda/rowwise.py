"""The reference's norms and gated activations. Each reads its input once, computes in float32 and rounds once."""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.moe import CLAMPED_SWIGLU_ALPHA, SWIGLU, ExpertSpec

BLOCK = 1024  # gives each thread of four warps 16 bytes, in a 16-bit dtype
_ALPHA = tl.constexpr(CLAMPED_SWIGLU_ALPHA)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, None, weight, eps)


def mean_squares(x: Tensor, out: Tensor, count: int) -> None:
    _mean_squares[(len(x),)](x, out, x.stride(0), COUNT=count, DIM=x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))


def rms_norm_by(x: Tensor, means: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, dim = x.new_empty(x.shape), x.shape[1]
    _norm_by[len(x), triton.cdiv(dim, BLOCK)](x, means, weight, out, x.stride(0), eps, DIM=dim, BLOCK=BLOCK)
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, residual, weight, eps)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, residual, weight, eps, centres=True)


def silu_mul(gate_up: Tensor) -> Tensor:
    return apply_gate(gate_up, SWIGLU)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return apply_gate(gate_up, ExpertSpec("gelu_pytorch_tanh"))


def apply_gate(gate_up: Tensor, spec: ExpertSpec) -> Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    _gate[len(out), triton.cdiv(width, BLOCK)](
        gate_up, out, gate_up.stride(0), WIDTH=width, ACTIVATION=spec.activation, LIMIT=spec.limit, BLOCK=BLOCK
    )
    return out


def _launch_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, centres: bool = False) -> Tensor:
    out = x.new_empty(x.shape)
    num_heads, dim = x.shape[1:-1].numel(), x.shape[-1]
    block_dim = triton.next_power_of_2(dim)
    block_heads = min(triton.next_power_of_2(num_heads), triton.cdiv(BLOCK, block_dim))
    _norm[len(x), triton.cdiv(num_heads, block_heads)](
        x,
        residual,
        weight,
        out,
        x.stride(0),
        0 if residual is None else residual.stride(0),
        eps,
        NUM_HEADS=num_heads,
        DIM=dim,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
        CENTRES=centres,
        num_warps=min(max(block_dim // 512, 4), 16),
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CENTRES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    in_token = heads * DIM + dims
    real = (heads < NUM_HEADS) & (dims < DIM)
    values = tl.load(x + token * x_stride + in_token, mask=real, other=0.0)
    if residual is not None:
        stream = residual + token * residual_stride + in_token
        values += tl.load(stream, mask=real, other=0.0)  # in the residual's dtype, to normalise what is stored
        # In a short row several threads hold the same value, so all must have loaded before any stores the sum.
        tl.debug_barrier()
        tl.store(stream, values, mask=real)
    wide = values.to(tl.float32)
    if CENTRES:
        wide = tl.where(real, wide - tl.sum(wide, 1, keep_dims=True) / DIM, 0.0)
    scale = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / DIM + eps)
    result = wide * scale * tl.load(weight + dims, mask=dims < DIM, other=0.0)
    tl.store(out + token * (NUM_HEADS * DIM) + in_token, result.to(values.dtype), mask=real)


@triton.jit(do_not_specialize_on_alignment=["out"])  # type: ignore[untyped-decorator]
def _mean_squares(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wide = tl.load(x + token * stride + dims, mask=dims < DIM, other=0.0).to(tl.float32)
    tl.store(out + token, tl.sum(wide * wide) / COUNT)


@triton.jit(do_not_specialize_on_alignment=["means"])  # type: ignore[untyped-decorator]
def _norm_by(
    x: tl.tensor,
    means: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * stride + dims, mask=dims < DIM)
    result = values.to(tl.float32) * tl.rsqrt(tl.load(means + token) + eps) * tl.load(weight + dims, mask=dims < DIM)
    tl.store(out + token * DIM + dims, result.to(values.dtype), mask=dims < DIM)


@triton.jit  # type: ignore[untyped-decorator]
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    source = gate_up + token * stride + columns
    gate, up = tl.load(source, mask=real, other=0.0), tl.load(source + WIDTH, mask=real, other=0.0)
    result = gated(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, LIMIT)
    tl.store(out + token * WIDTH + columns, result.to(up.dtype), mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    logit = gate
    if ACTIVATION == "gelu_pytorch_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), so GELU is SiLU with another argument. The factor is 2 * sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "clamped_swiglu":  # `tl.minimum` and `tl.maximum` would drop a NaN.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        logit, up = gate * _ALPHA, tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return gate * tl.sigmoid(logit) * up
