"""SmolVLM and Idefics3: Llama, and a SigLIP tower that takes an image as square tiles of one size."""

import re
from dataclasses import replace
from typing import Any

from spillover.errors import ConfigError
from spillover.kernels.reference import ACTIVATIONS
from spillover.workers.images.formats import ImageFormat
from spillover.workers.models import llama
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import ImageEncoder
from spillover.workers.models.spec import Architecture, require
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
from spillover.workers.models.vision.processor import read_smolvlm_format
from spillover.workers.models.vision.tower import Tower
from spillover.workers.models.vision_spec import VisionConfig

_TOWER = "model.vision_model"

block, image_format = llama.block, read_smolvlm_format


def rename(name: str) -> str:
    return re.sub(r"^model\.text_model\.", "model.", name)


def describe(config: Any) -> Architecture:
    tower = config.vision_config
    require(config.text_config, "model_type", "llama")
    require(tower, "hidden_act", *ACTIVATIONS)
    if (side := tower.image_size // tower.patch_size) % config.scale_factor:
        raise ConfigError(f"the model's scale_factor {config.scale_factor} does not divide a tile's {side} patches")
    if tower.hidden_size % tower.num_attention_heads:
        raise ConfigError("the vision tower's hidden_size is not a multiple of its num_attention_heads")
    vision = VisionConfig(
        num_layers=tower.num_hidden_layers,
        hidden_size=tower.hidden_size,
        num_heads=tower.num_attention_heads,
        mlp_size=tower.intermediate_size,
        mlp_activation=tower.hidden_act,
        norm_eps=tower.layer_norm_eps,
        patch_side=tower.patch_size,
        merge_side=config.scale_factor,
        output_size=config.text_config.hidden_size,
        position_table_side=side,
    )
    return replace(llama.describe(config.text_config), vision=vision)


def image_encoder(shard: Shard, image_format: ImageFormat) -> ImageEncoder:
    name = f"{_TOWER}.embeddings"
    embedding = PatchEmbedding(
        shard, image_format, f"{name}.patch_embedding", has_bias=True, position_table=f"{name}.position_embedding"
    )
    blocks = [_tower_block(shard, f"{_TOWER}.encoder.layers.{layer}") for layer in range(vision_of(shard).num_layers)]
    return TileEncoder(shard, image_format, Tower(shard, embedding, blocks, [_merger(shard)]))


def _tower_block(shard: Shard, name: str) -> VisionBlock:
    vision = vision_of(shard)
    sizes = (vision.hidden_size, vision.mlp_size, vision.hidden_size)
    return VisionBlock(
        VisionLayerNorm(shard, f"{name}.layer_norm1", size=vision.hidden_size, eps=vision.norm_eps),
        VisionAttention(shard, [f"{name}.self_attn.{each}_proj" for each in "qkv"], f"{name}.self_attn.out_proj"),
        VisionLayerNorm(shard, f"{name}.layer_norm2", size=vision.hidden_size, eps=vision.norm_eps),
        VisionMLP(shard, [f"{name}.mlp.fc1", f"{name}.mlp.fc2"], sizes, vision.mlp_activation),
    )


def _merger(shard: Shard) -> Layer:
    vision, name = vision_of(shard), "model.connector.modality_projection.proj"
    norm = VisionLayerNorm(shard, f"{_TOWER}.post_layernorm", size=vision.hidden_size, eps=vision.norm_eps)
    part = shard.group.part(vision.merged_size)
    project = shard.split_by_input(name, vision.merged_size, part, has_bias=False)
    return lambda x: shard.group.sum(project(norm(x).view(-1, vision.merged_size)[:, part].contiguous()))
