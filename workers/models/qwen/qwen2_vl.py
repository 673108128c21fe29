"""Qwen2-VL: Qwen2 with M-RoPE, and a tower that takes an image as one tile near its own size, with RoPE in 2D."""

import re
from collections.abc import Callable
from typing import Any

from spillover.errors import ConfigError
from spillover.kernels.reference import ACTIVATIONS
from spillover.workers.images.formats import ImageFormat
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import ImageEncoder
from spillover.workers.models.qwen import qwen2
from spillover.workers.models.spec import Architecture, describe_decoder, read_windows, require
from spillover.workers.models.vision.encoder import TileEncoder
from spillover.workers.models.vision.layers import (
    Layer,
    PatchEmbedding,
    VisionAttention,
    VisionBlock,
    VisionLayerNorm,
    VisionMLP,
    vision_of,
)
from spillover.workers.models.vision.processor import read_qwen_format
from spillover.workers.models.vision.tower import Tower
from spillover.workers.models.vision_spec import VisionConfig

_TOWER_ROPE: dict[str, Any] = {"rope_type": "axial", "rope_theta": 10000.0}

block, image_format = qwen2.block, read_qwen_format


def rename(name: str) -> str:
    return re.sub(r"^(model\.)?language_model\.", "model.", re.sub(r"^model\.visual\.", "visual.", name))


def describe(config: Any) -> Architecture:
    tower = config.vision_config
    vision = describe_tower(config, hidden_size=tower.embed_dim, mlp_size=int(tower.embed_dim * tower.mlp_ratio))
    return describe_text(config.text_config, vision)


def describe_text(text: Any, vision: VisionConfig) -> Architecture:
    require(text, "hidden_act", "silu")
    return describe_decoder(text, mrope="sectioned", windows=read_windows(text), vision=vision)


def describe_tower(config: Any, *, hidden_size: int, **particulars: Any) -> VisionConfig:
    """Reads the fields that all of Qwen's towers share."""
    tower = config.vision_config
    require(tower, "hidden_act", *ACTIVATIONS)
    rope = _TOWER_ROPE | (getattr(tower, "rope_parameters", None) or {})
    if rope != _TOWER_ROPE | {"rope_theta": rope["rope_theta"]}:
        raise ConfigError(f"the vision tower's rope_parameters {rope} are not supported")
    if hidden_size % (4 * tower.num_heads):
        raise ConfigError("the vision tower's head size is not a multiple of 4")
    return VisionConfig(
        num_layers=tower.depth,
        hidden_size=hidden_size,
        num_heads=tower.num_heads,
        mlp_activation=tower.hidden_act,
        patch_side=tower.patch_size,
        num_frames=tower.temporal_patch_size,
        merge_side=tower.spatial_merge_size,
        merger_size=hidden_size * tower.spatial_merge_size**2,
        output_size=config.text_config.hidden_size,
        rope_theta=float(rope["rope_theta"]),
        **particulars,
    )


def image_encoder(
    shard: Shard,
    image_format: ImageFormat,
    norm: Callable[..., Layer] = VisionLayerNorm,
    mlp: tuple[str, ...] = ("fc1", "fc2"),
) -> ImageEncoder:
    vision = vision_of(shard)
    embedding = PatchEmbedding(shard, image_format, "visual.patch_embed.proj", has_bias=False)
    last_norm = norm(shard, "visual.merger.ln_q", size=vision.hidden_size, eps=vision.norm_eps)
    merger = tower_merger(shard, last_norm, "visual.merger.mlp.0", "visual.merger.mlp.2")
    return TileEncoder(shard, image_format, Tower(shard, embedding, tower_blocks(shard, norm, mlp), [merger]))


def tower_blocks(shard: Shard, norm: Callable[..., Layer], mlp: tuple[str, ...]) -> list[VisionBlock]:
    vision = vision_of(shard)
    sizes = (vision.hidden_size, vision.mlp_size, vision.hidden_size)
    return [
        VisionBlock(
            norm(shard, f"{name}.norm1", size=vision.hidden_size, eps=vision.norm_eps),
            VisionAttention(shard, [f"{name}.attn.qkv"], f"{name}.attn.proj"),
            norm(shard, f"{name}.norm2", size=vision.hidden_size, eps=vision.norm_eps),
            VisionMLP(shard, [f"{name}.mlp.{each}" for each in mlp], sizes, vision.mlp_activation),
        )
        for name in (f"visual.blocks.{layer}" for layer in range(vision.num_layers))
    ]


def tower_merger(shard: Shard, norm: Layer, up: str, down: str) -> Layer:
    vision = vision_of(shard)
    mlp = VisionMLP(shard, [up, down], (vision.merged_size, vision.merger_size, vision.output_size), "gelu")
    return lambda x: mlp(norm(x).view(-1, vision.merged_size))
