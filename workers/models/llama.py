"""Llama, and the models published in its format."""

import torch
from torch import Tensor

from spillover.workers.models.layers import AddNorm, Attention, Embedding, GatedMLP, Shard, StepInput
from spillover.workers.models.spec import rope_table


class Block:
    def __init__(self, shard: Shard, layer: int, cos_sin: Tensor) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = AddNorm(shard, f"{name}.input_layernorm")
        self.attention = Attention(shard, f"{name}.self_attn", layer, cos_sin)
        self.mlp_norm = AddNorm(shard, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(shard, f"{name}.mlp")

    def __call__(self, x: Tensor, residual: Tensor, step: StepInput) -> Tensor:
        x = self.attention(self.attention_norm(x, residual), step)
        return self.mlp(self.mlp_norm(x, residual))


class Llama:
    def __init__(self, shard: Shard, context_length: int) -> None:
        cos_sin = rope_table(shard.architecture, context_length).to(shard.kernels.device)
        self.embedding = Embedding(shard, "model.embed_tokens.weight", "lm_head.weight")
        self.blocks = [Block(shard, layer, cos_sin) for layer in range(shard.architecture.num_layers)]
        self.norm = AddNorm(shard, "model.norm")

    def __call__(self, step: StepInput) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        x = self.embedding.embed(step.tokens)
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x = block(x, residual, step)
        return self.norm(x, residual)
