"""Multi-head latent attention over the paged KV cache, sharded by query head."""

from functools import partial

import torch
from torch import Tensor

from spillover.kernels.quantized import dequantized
from spillover.kernels.types import Linear
from spillover.workers.adapters.layers import Target
from spillover.workers.models.layers.attention import PagedAttention
from spillover.workers.models.layers.basic import Shard, StepInput
from spillover.workers.models.layers.norm import RMSNorm
from spillover.workers.models.layers.sparse import SparseAttention

_DEEPSEEK_EPS = 1e-6  # of the latents' norms in DeepSeek's model, whatever `rms_norm_eps` says


class MLAAttention:
    """Multi-head latent attention. The cache holds one latent for each token.

    Each head's key and value are linear maps of the latent. In the absorbed form they are never computed: the key's map
    is applied to the query, and the value's after attention. A backend that can also expand the latents is given the
    maps, unless adapters add to them. All ranks compute the same latent, and split the query heads.

    With an indexer, no two tokens attend to the same latents, so attention is always in the absorbed form.
    """

    def __init__(self, shard: Shard, layer: int, latent_eps: float = _DEEPSEEK_EPS) -> None:
        architecture, name = shard.architecture, f"model.layers.{layer}.self_attn"
        mla, has_bias = architecture.latent, architecture.attention_bias
        assert mla is not None
        heads = range(architecture.num_heads)[shard.group.part(architecture.num_heads)]

        def whole(layer_name: str, rows: list[int]) -> Linear:
            return shard.split_by_output([(f"{name}.{layer_name}", len(rows), rows)], has_bias)

        def with_rope_after(size: int) -> list[int]:
            """Row indexes: `size` plain rows, then the RoPE rows, de-interleaved because the kernels rotate halves."""
            rope = list(range(size, size + mla.rope_dim))
            return [*range(size), *(rope[::2] + rope[1::2] if mla.is_interleaved else rope)]

        self._compress_q: tuple[Linear, RMSNorm] | None = None
        if mla.q_rank:
            norm = RMSNorm(shard, f"{name}.q_a_layernorm", size=mla.q_rank, eps=latent_eps)
            self._compress_q = (whole("q_a_proj", list(range(mla.q_rank))), norm)
        q_name, q_dim = f"{name}.q_b_proj" if mla.q_rank else f"{name}.q_proj", mla.nope_dim + mla.rope_dim
        q_rows = [head * q_dim + row for head in heads for row in with_rope_after(mla.nope_dim)]
        self._q = shard.split_by_output([(q_name, architecture.num_heads * q_dim, q_rows)], False, mla.q_rank)
        self._latent = whole("kv_a_proj_with_mqa", with_rope_after(mla.kv_rank))
        self._latent_norm = RMSNorm(shard, f"{name}.kv_a_layernorm", size=mla.kv_rank, eps=latent_eps)
        self._key_map, self._value_map = _read_head_maps(shard, f"{name}.kv_b_proj", heads)
        self._sparse = SparseAttention(shard, layer) if architecture.indexer else None
        self._attend = PagedAttention(shard, layer)
        self._attend_with_maps: PagedAttention | None = None
        if shard.kernels.expands_latents:
            attend = partial(
                shard.kernels.latent_attention, keys=self._key_map.matrices, values=self._value_map.matrices
            )
            self._attend_with_maps = PagedAttention(shard, layer, attend)
        values = slice(heads.start * mla.value_dim, heads.stop * mla.value_dim)
        self._out = shard.split_by_input(f"{name}.o_proj", architecture.num_heads * mla.value_dim, values, has_bias)
        self._mla = mla
        self._group = shard.group

    def __call__(self, x: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        mla = self._mla
        compressed = x if self._compress_q is None else self._compress_q[1](self._compress_q[0](x))
        q = self._q(compressed).unflatten(1, (-1, mla.nope_dim + mla.rope_dim))
        latent, k_rope = self._latent(x).split_with_sizes([mla.kv_rank, mla.rope_dim], 1)
        key_parts = [self._latent_norm(latent), k_rope]
        if self._sparse is None:
            values = self._attend_to_all(q, torch.cat(key_parts, dim=1).unsqueeze(1), cos_sin, step)
        else:
            values = self._value_map(self._sparse(x, compressed, self._absorbed(q), key_parts, cos_sin, step))
        return self._group.sum(self._out(values.flatten(1)))

    def _attend_to_all(self, q: Tensor, k: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        if self._attend_with_maps is None or self._key_map.lora.is_active or self._value_map.lora.is_active:
            return self._value_map(self._attend(self._absorbed(q), k, None, cos_sin, step))
        return self._attend_with_maps(q, k, None, cos_sin, step)

    def _absorbed(self, q: Tensor) -> Tensor:
        """[tokens, heads, rank + rope dim]"""
        q_nope, q_rope = q.split_with_sizes([self._mla.nope_dim, self._mla.rope_dim], 2)
        return torch.cat([self._key_map(q_nope), q_rope], dim=2)


class _HeadMap:
    """[tokens, heads, in] -> [tokens, heads, out], by a matrix for each head."""

    def __init__(self, shard: Shard, matrices: Tensor, targets: list[Target]) -> None:
        num_heads, depth, width = matrices.shape
        if shard.kernels.expands_latents:  # Then both forms share one copy.
            matrices = self.matrices = matrices.to(shard.kernels.device, shard.kernels.dtype).contiguous()
        self._product = shard.kernels.head_map(matrices)
        self.lora = shard.lora(targets, depth, [width], "heads", num_heads)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._product(x)
        if self.lora.is_active:
            out = out.contiguous()
            self.lora.add(out.flatten(0, 1), x.flatten(0, 1))
        return out


def _read_head_maps(shard: Shard, name: str, heads: range) -> tuple[_HeadMap, _HeadMap]:
    """The maps of a query to the latent's space, which is the transpose of the key's, and of a latent to its value.

    They are dequantised, since the first runs across the quantised groups. They are a small part of a layer.
    """
    mla = shard.architecture.latent
    assert mla is not None
    dim = mla.nope_dim + mla.value_dim
    shape = (shard.architecture.num_heads * dim, mla.kv_rank)
    weight = dequantized(shard.matrices.read(name, shape, slice(heads.start * dim, heads.stop * dim)))
    keys, values = weight.reshape(len(heads), dim, -1).split([mla.nope_dim, mla.value_dim], dim=1)

    def targets(start: int, end: int, is_transposed: bool) -> list[Target]:
        blocks = enumerate(slice(head * dim + start, head * dim + end) for head in heads)
        return [Target(name, shape, rows, member=member, is_transposed=is_transposed) for member, rows in blocks]

    key_map = _HeadMap(shard, keys, targets(0, mla.nope_dim, is_transposed=True))
    return key_map, _HeadMap(shard, values.mT, targets(mla.nope_dim, dim, is_transposed=False))
