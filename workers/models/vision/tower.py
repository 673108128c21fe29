"""The vision tower that all families share: it turns one tile's pixels into the features of its tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image as Picture
from torch import Tensor

from spillover.kernels.upload import upload
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.vision.layers import Layer, PatchEmbedding, Rotate, VisionBlock, vision_of
from spillover.workers.models.vision.patches import Patches, arrange


class Tower:
    def __init__(
        self, shard: Shard, embedding: PatchEmbedding, blocks: Sequence[VisionBlock], mergers: Sequence[Layer]
    ) -> None:
        """A merger is [patches, hidden] -> [tokens, output]. The first is the last block's, then the deep stack's."""
        self._vision = vision_of(shard)
        self._kernels = shard.kernels
        self._embedding = embedding
        self._blocks = blocks
        self._merger = mergers[0]
        self._deep_stack = dict(zip(self._vision.deep_stack_layers, mergers[1:], strict=True))
        half = self._vision.head_dim // 2
        exponents = torch.arange(0, half, 2).float() / half
        self._frequencies = (1.0 / (self._vision.rope_theta or 1.0) ** exponents).to(shard.kernels.device)

    def __call__(self, tile: Picture, tile_grid: tuple[int, int]) -> Tensor:
        """[levels, tokens, output], alike on all ranks."""
        vision, device = self._vision, self._kernels.device
        patches = arrange(vision, tile_grid, device)
        x = self._embedding(upload(np.array(tile), device), patches)
        rotate = self._rotation(patches) if vision.rope_theta else None
        levels = []
        for layer, block in enumerate(self._blocks):
            block(x, rotate, [(1, len(x))] if layer in vision.full_attention_layers else patches.windows)
            if layer in self._deep_stack:
                levels.append(self._deep_stack[layer](x))
        return torch.stack([self._merger(x), *levels])[:, patches.token_places]

    def _rotation(self, patches: Patches) -> Rotate:
        """Half of a head's frequencies follow the patch's row, and half its column."""
        angles = torch.cat([each[:, None] * self._frequencies for each in (patches.rows, patches.columns)], dim=1)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        indexes = torch.arange(len(cos_sin), dtype=torch.int32, device=cos_sin.device)
        return lambda x: self._kernels.rope(x, indexes, cos_sin)
