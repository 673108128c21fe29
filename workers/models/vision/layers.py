"""The layers of a vision tower. Attention and MLPs are sharded as the decoder's are, and every rank holds the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spillover.workers.adapters.layers import Target
from spillover.workers.images.formats import ImageFormat
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.vision.patches import Patches, Windows
from spillover.workers.models.vision_spec import VisionConfig

Layer = Callable[[Tensor], Tensor]
Rotate = Callable[[Tensor], None]  # applies RoPE to [patches, heads, dim], in place

# This leaves out cuDNN's attention, which builds a plan for each new size of image.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def vision_of(shard: Shard) -> VisionConfig:
    assert shard.architecture.vision is not None
    return shard.architecture.vision


class PatchEmbedding:
    """Normalises pixels and projects each patch. The checkpoint's convolution has no overlap, so it is a matmul."""

    def __init__(
        self, shard: Shard, image_format: ImageFormat, name: str, *, has_bias: bool, position_table: str = ""
    ) -> None:
        vision, kernels = vision_of(shard), shard.kernels
        size, side, frames = vision.hidden_size, vision.patch_side, [vision.num_frames] * bool(vision.num_frames)
        weight = shard.weights.read(f"{name}.weight", (size, 3, *frames, side, side)).flatten(1)
        bias = shard.weights.read(f"{name}.bias", (size,)) if has_bias else None
        self._project = shard.linear(Target(name, (size, weight.shape[1])), weight, bias)
        self._table = None
        if position_table:
            table = shard.float32(f"{position_table}.weight", vision.position_table_side**2, size)
            self._table = table.view(1, vision.position_table_side, -1, size).permute(0, 3, 1, 2)
        statistics = torch.tensor([image_format.mean, image_format.std], device=kernels.device)
        self._mean, self._std = 255 * statistics[:, :, None, None]
        self._side = side
        self._num_frames = max(1, vision.num_frames)
        self._dtype = kernels.dtype

    def __call__(self, pixels: Tensor, patches: Patches) -> Tensor:
        """uint8 [height, width, 3] -> [patches, hidden]. Pixels past the last whole patch are left out."""
        (rows, columns), side = patches.grid, self._side
        squares = pixels[: rows * side, : columns * side].view(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3)
        values = squares[patches.rows, patches.columns].float().sub_(self._mean).div_(self._std)
        frames = values.to(self._dtype).unsqueeze(2).expand(-1, -1, self._num_frames, -1, -1)
        x = self._project(frames.flatten(1))
        if self._table is not None:
            table = F.interpolate(self._table, patches.grid, mode="bilinear", align_corners=True)
            x += table[0].permute(1, 2, 0)[patches.rows, patches.columns]
        return x


class VisionLayerNorm:
    """LayerNorm with a bias."""

    def __init__(self, shard: Shard, name: str, *, size: int, eps: float) -> None:
        self._weight, self._bias = (
            shard.float32(f"{name}.{each}", size).to(shard.kernels.dtype) for each in ("weight", "bias")
        )
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class VisionAttention:
    """Attention in both directions, within each window. With more ranks than heads, some ranks have none."""

    def __init__(self, shard: Shard, inputs: Sequence[str], output: str) -> None:
        """`inputs` names the projections to queries, keys and values, or the one in which they are fused."""
        vision = vision_of(shard)
        size, dim, heads = vision.hidden_size, vision.head_dim, shard.group.part(vision.num_heads)
        part = slice(heads.start * dim, heads.stop * dim)
        projections = [(name, size, part) for name in inputs]
        if len(inputs) == 1:
            thirds = (slice(first + part.start, first + part.stop) for first in range(0, 3 * size, size))
            projections = [(inputs[0], 3 * size, third) for third in thirds]
        self._qkv = shard.split_by_output(projections, has_bias=True, hidden_size=size)
        self._out = shard.split_by_input(output, size, part, has_bias=True, hidden_size=size)
        self._num_heads = heads.stop - heads.start
        self._dim = dim
        self._group = shard.group

    def __call__(self, x: Tensor, rotate: Rotate | None, windows: Windows) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3 * self._num_heads, self._dim)
        if not self._num_heads:
            return self._group.sum(self._out(qkv.flatten(1)))
        if rotate is not None:
            rotate(qkv[:, : 2 * self._num_heads])
        parts = []
        with sdpa_kernel(_SDPA_BACKENDS):
            for (count, size), part in zip(windows, qkv.split([count * size for count, size in windows]), strict=True):
                q, k, v = part.view(count, size, 3, self._num_heads, self._dim).permute(2, 0, 3, 1, 4)
                parts.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(count * size, -1))
        return self._group.sum(self._out(torch.cat(parts) if len(parts) > 1 else parts[0]))


class VisionMLP:
    def __init__(self, shard: Shard, names: Sequence[str], sizes: tuple[int, int, int], activation: str) -> None:
        """`names` are the up and down projections, after any gate, which must be SiLU's. `sizes` run from in to out."""
        (*inputs, output), (input_size, width, output_size) = names, sizes
        self._down, part = shard.split_by_groups(output, width, True, hidden_size=output_size)
        self._up = shard.split_by_output([(name, width, part) for name in inputs], True, hidden_size=input_size)
        self._activate = shard.kernels.silu_mul if len(inputs) == 2 else shard.kernels.activation(activation)
        self._group = shard.group

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self._down(self._activate(self._up(x))))


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: Layer
    attention: VisionAttention
    mlp_norm: Layer
    mlp: VisionMLP

    def __call__(self, x: Tensor, rotate: Rotate | None, windows: Windows) -> None:
        """Adds to the residual stream `x`, in place."""
        x += self.attention(self.attention_norm(x), rotate, windows)
        x += self.mlp(self.mlp_norm(x))
