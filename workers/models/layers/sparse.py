"""DeepSeek's sparse attention: an indexer chooses the tokens to which MLA attends. `kernels/sparse.py` defines both.

The indexer's key leads its token's row of the page, so it travels with the latent through every tier. Every rank runs
the whole indexer on the same inputs, and so makes the same choice with no collective.

DeepSeek's own code rotates the indexer's queries and keys by a Hadamard matrix, which changes no score, in order to
round them to FP8. Like transformers, we do neither. We also leave out its constant factors, which change no choice.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from spillover.workers.models.layers.attention import PagedAttention
from spillover.workers.models.layers.basic import Shard, StepInput

_NORM_EPS = 1e-6  # fixed in DeepSeek's model, whatever `rms_norm_eps` says


class Indexer:
    def __init__(self, shard: Shard, layer: int) -> None:
        architecture, name = shard.architecture, f"model.layers.{layer}.self_attn.indexer"
        indexer, mla = architecture.indexer, architecture.latent
        assert indexer is not None
        assert mla is not None
        num_heads, dim = indexer.num_heads, indexer.head_dim
        # The checkpoint rotates a head's first values, and the kernels its last, in halves.
        rope = list(range(mla.rope_dim))
        order = [*range(mla.rope_dim, dim), *(rope[::2] + rope[1::2] if indexer.is_interleaved else rope)]
        q_rows = [head * dim + row for head in range(num_heads) for row in order]
        self._q = shard.split_by_output([(f"{name}.wq_b", num_heads * dim, q_rows)], False, mla.q_rank)
        self._key_and_weights = shard.split_by_output(
            [(f"{name}.wk", dim, order), (f"{name}.weights_proj", num_heads, slice(0, num_heads))], False
        )
        # An FP8 cache divides the whole row by a scale that was calibrated on the latent, and under which this key
        # could saturate. So the norm multiplies the key by that scale first.
        gain = shard.kv_scales[layer].k if shard.kv_scales else 1.0
        weight, bias = (gain * shard.float32(f"{name}.k_norm.{each}", dim)[order] for each in ("weight", "bias"))
        self._norm = weight, bias, _NORM_EPS
        self._sizes = [dim, num_heads]
        self._kernels = shard.kernels

    def __call__(self, x: Tensor, compressed_q: Tensor, cos_sin: Tensor, step: StepInput) -> tuple[Tensor, ...]:
        """The key [tokens, dim], the queries [tokens, heads, dim] and their weights [tokens, heads]."""
        k, weights = self._key_and_weights(x).split_with_sizes(self._sizes, 1)
        q = self._q(compressed_q).unflatten(1, (-1, k.shape[1]))
        return self._kernels.index_key(q, k, self._norm, step.positions, cos_sin), q, weights


class SparseAttention:
    """A layer with no indexer of its own uses the last choice that was made, and has zeros for its key."""

    def __init__(self, shard: Shard, layer: int) -> None:
        indexer = shard.architecture.indexer
        assert indexer is not None
        self._indexer = Indexer(shard, layer) if layer in indexer.layers else None
        if self._indexer is None:  # A config may switch off indexers that the checkpoint has.
            shard.weights.allow_unread_within(f"model.layers.{layer}.self_attn.indexer")
        self._config = indexer
        self._paged = PagedAttention(shard, layer)
        self._layer = layer
        self._kernels = shard.kernels

    def __call__(
        self, x: Tensor, compressed_q: Tensor, q: Tensor, key_parts: Sequence[Tensor], cos_sin: Tensor, step: StepInput
    ) -> Tensor:
        """`q` is MLA's absorbed queries, and `key_parts` are its latent and RoPE part. The result is in latents."""
        if self._indexer is None:
            index_key, inputs = x.new_zeros(len(x), self._config.head_dim), [q]
        else:
            index_key, *index_inputs = self._indexer(x, compressed_q, cos_sin, step)
            inputs = [q, *index_inputs]
        self._paged.write(q, torch.cat([index_key, *key_parts], dim=1).unsqueeze(1), None, cos_sin, step)
        if step.defer_attention is None:
            return self._attend(inputs, step)
        # A piecewise graph hands over one tensor.
        attend = partial(self._attend_packed, [each.shape[1:] for each in inputs])
        return step.defer_attention(attend, self._layer, torch.cat([each.flatten(1) for each in inputs], dim=1))

    def _attend_packed(self, shapes: Sequence[torch.Size], packed: Tensor, step: StepInput) -> Tensor:
        parts = packed.split_with_sizes([shape.numel() for shape in shapes], 1)
        return self._attend([part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)], step)

    def _attend(self, inputs: Sequence[Tensor], step: StepInput) -> Tensor:
        kv = step.kv[self._layer]
        if self._indexer is not None:
            step.choice.clear()  # The last one's memory then serves this one.
            step.choice.append(self._kernels.choose_tokens(inputs[1], inputs[2], kv, step.batch, self._config.top_k))
        return self._kernels.sparse_attention(inputs[0], kv, step.choice[0], self._paged.spec)
