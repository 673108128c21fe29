"""The index key's LayerNorm, and RoPE on it and on the indexer's queries, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.sparse import BiasedNorm


def index_key(q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor) -> Tensor:
    out, (num_tokens, num_heads, dim) = k.new_empty(k.shape), q.shape
    _index_key[num_tokens,](
        q, k, out, *norm, positions, cos_sin, q.stride(0), k.stride(0), num_heads, dim, cos_sin.shape[1] // 2
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["positions"])  # type: ignore[untyped-decorator]
def _index_key(
    q: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    PLAIN_DIM: tl.constexpr = DIM - 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    key, target = k + token * k_stride, out + token * DIM
    dims = tl.arange(0, triton.next_power_of_2(DIM))
    values = tl.load(key + dims, mask=dims < DIM, other=0.0).to(tl.float32)
    mean = tl.sum(values) / DIM
    centred = tl.where(dims < DIM, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / DIM + eps)
    plain = _normalised(key, weight, bias, dims, dims < PLAIN_DIM, mean, scale)
    tl.store(target + dims, plain, mask=dims < PLAIN_DIM)

    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    is_pair, columns = pairs < HALF, PLAIN_DIM + pairs
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos, sin = tl.load(angles, mask=is_pair), tl.load(angles + HALF, mask=is_pair)
    first = _normalised(key, weight, bias, columns, is_pair, mean, scale)
    second = _normalised(key, weight, bias, columns + HALF, is_pair, mean, scale)
    tl.store(target + columns, first * cos - second * sin, mask=is_pair)
    tl.store(target + columns + HALF, second * cos + first * sin, mask=is_pair)

    heads = tl.arange(0, triton.next_power_of_2(NUM_HEADS))[:, None]
    queries, real = q + token * q_stride + heads * DIM + columns, (heads < NUM_HEADS) & is_pair
    q_first, q_second = tl.load(queries, mask=real), tl.load(queries + HALF, mask=real)
    tl.debug_barrier()  # In a small block several threads hold one value, so all must have loaded before any stores.
    tl.store(queries, q_first * cos - q_second * sin, mask=real)
    tl.store(queries + HALF, q_second * cos + q_first * sin, mask=real)


@triton.jit  # type: ignore[untyped-decorator]
def _normalised(
    key: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    values = tl.load(key + columns, mask=real).to(tl.float32)
    return (values - mean) * scale * tl.load(weight + columns, mask=real) + tl.load(bias + columns, mask=real)
