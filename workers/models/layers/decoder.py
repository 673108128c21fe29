"""The decoder that all families share: an embedding, a stack of blocks on a residual stream, and a final norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spillover.workers.models.layers.basic import Shard, StepInput
from spillover.workers.models.layers.embedding import VocabEmbedding
from spillover.workers.models.layers.layer_inputs import LayerInputs
from spillover.workers.models.layers.norm import RMSNorm, residual_norm
from spillover.workers.models.rope import rope_table
from spillover.workers.plans import Chunk

# (the previous block's output, the residual stream, the RoPE table, the step) -> this block's output. A block begins by
# adding its input to the residual stream, so that the addition fuses with its norm.
Block = Callable[[Tensor, Tensor, Tensor, StepInput], Tensor]
_Attention = Callable[[Tensor, Tensor, StepInput], Tensor]
_MLP = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class ImageInput:
    """What a step's images give the decoder. The tensors are on the device, and alike on all ranks."""

    indexes: Tensor  # [n] of the step's tokens that are placeholders; a chunk may hold none of its image's
    features: Tensor  # [levels, n, hidden]; level 0 replaces the embeddings, and level i + 1 is added after block i
    positions: Tensor | None  # under M-RoPE, int32 [3, tokens]: the time, row and column of every token of the step


ImageEncoder = Callable[[Sequence[Chunk]], ImageInput]  # It is given all of a step's chunks.


class PreNormBlock:
    def __init__(self, shard: Shard, layer: int, attention: _Attention, mlp: _MLP) -> None:
        self._attention_norm = residual_norm(shard, f"model.layers.{layer}.input_layernorm")
        self._attention = attention
        self._mlp_norm = residual_norm(shard, f"model.layers.{layer}.post_attention_layernorm")
        self._mlp = mlp

    def __call__(self, x: Tensor, residual: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        x = self._attention(self._attention_norm.add_and_norm(x, residual), cos_sin, step)
        return self._mlp(self._mlp_norm.add_and_norm(x, residual))


class SandwichBlock:
    """Normalises each sublayer's output as well as its input."""

    def __init__(self, shard: Shard, layer: int, attention: _Attention, mlp: _MLP, norms: Sequence[str]) -> None:
        """`norms` begins the name of each of the four norms, in the order in which they are applied."""
        self._norms = [RMSNorm(shard, f"model.layers.{layer}.{place}_layernorm") for place in norms]
        self._attention = attention
        self._mlp = mlp

    def __call__(self, x: Tensor, residual: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = after_attention(self._attention(before_attention.add_and_norm(x, residual), cos_sin, step))
        return after_mlp(self._mlp(before_mlp.add_and_norm(x, residual)))


class Decoder:
    def __init__(
        self,
        shard: Shard,
        context_length: int,
        block: Callable[[Shard, int], Block],
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        architecture = shard.architecture
        self.kernels = shard.kernels
        self.adapters = shard.adapters
        self.embedding = VocabEmbedding(shard, "model.embed_tokens", "lm_head")
        self._layer_inputs = LayerInputs(shard) if architecture.layer_input_size else None
        self.blocks = [block(shard, layer) for layer in range(architecture.num_layers)]
        self.image_encoder = image_encoder
        self._norm = residual_norm(shard, "model.norm")
        self._mrope_axes = torch.tensor(architecture.mrope_axes, dtype=torch.int32, device=shard.kernels.device)
        self._cos_sin = rope_table(architecture.rope, architecture.rope_dim, context_length).to(shard.kernels.device)
        if architecture.window_rope is not None:
            dim = architecture.window_head_dim or architecture.head_dim
            table = rope_table(architecture.window_rope, dim, context_length).to(shard.kernels.device)
            for layer, window in enumerate(architecture.windows):
                if window:
                    self.blocks[layer] = _with_rope_table(self.blocks[layer], table)

    def __call__(self, step: StepInput) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        with self.adapters.using(step.adapter_slots):
            return self._run(step)

    def _run(self, step: StepInput) -> Tensor:
        x = self.embedding.embed(step.tokens)
        residual = torch.zeros_like(x)
        if self._layer_inputs is not None:
            step = replace(step, layer_inputs=self._layer_inputs(step.tokens, x))
        if self.image_encoder is not None and any(chunk.images for chunk in step.chunks):
            x = self._run_with_images(x, residual, step, self.image_encoder(step.chunks))
        else:
            for block in self.blocks:
                x = block(x, residual, self._cos_sin, step)
        return self._norm.add_and_norm(x, residual)

    def _run_with_images(self, x: Tensor, residual: Tensor, step: StepInput, images: ImageInput) -> Tensor:
        cos_sin = self._cos_sin
        if images.positions is not None:
            cos_sin = self.kernels.mrope(images.positions, self._mrope_axes, cos_sin)
            step = replace(step, positions=torch.arange(len(x), dtype=torch.int32, device=x.device))
        embeddings, *deep_stack = images.features.to(x.dtype)
        x[images.indexes] = embeddings
        for layer, block in enumerate(self.blocks):
            x = block(x, residual, cos_sin, step)
            if layer < len(deep_stack):
                x.index_add_(0, images.indexes, deep_stack[layer])
        return x


def _with_rope_table(block: Block, cos_sin: Tensor) -> Block:
    return lambda x, residual, _, step: block(x, residual, cos_sin, step)
