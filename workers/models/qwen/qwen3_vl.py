"""Qwen3-VL: Qwen3 with interleaved M-RoPE. Its tower is Qwen2-VL's, with learnt positions and a deep stack.

The table of positions is interpolated to each image's size. In the *deep stack*, the outputs of some of the tower's
layers are merged too, and added to the image's tokens after each of the decoder's first layers.
"""

import math
from typing import Any

from spillover.errors import ConfigError
from spillover.workers.images.formats import ImageFormat
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import ImageEncoder
from spillover.workers.models.qwen import qwen2_vl, qwen3
from spillover.workers.models.spec import Architecture, describe_decoder, require
from spillover.workers.models.vision.encoder import TileEncoder
from spillover.workers.models.vision.layers import Layer, PatchEmbedding, VisionLayerNorm, vision_of
from spillover.workers.models.vision.tower import Tower
from spillover.workers.models.vision_spec import VisionConfig

block, rename, image_format = qwen3.block, qwen2_vl.rename, qwen2_vl.image_format


def describe(config: Any) -> Architecture:
    text, tower = config.text_config, config.vision_config
    require(text, "hidden_act", "silu")
    deep_stack = list(tower.deepstack_visual_indexes)
    if deep_stack != [layer for layer in range(tower.depth) if layer in deep_stack]:
        raise ConfigError(f"the model's deepstack_visual_indexes {deep_stack} must be layers of its tower, in order")
    vision = describe_tower(config, tuple(deep_stack))
    return describe_decoder(text, mrope="interleaved", attention_bias=text.attention_bias, vision=vision)


def describe_tower(config: Any, deep_stack: tuple[int, ...] = ()) -> VisionConfig:
    tower = config.vision_config
    return qwen2_vl.describe_tower(
        config,
        hidden_size=tower.hidden_size,
        mlp_size=tower.intermediate_size,
        position_table_side=math.isqrt(tower.num_position_embeddings),
        deep_stack_layers=deep_stack,
    )


def image_encoder(shard: Shard, image_format: ImageFormat) -> ImageEncoder:
    vision = vision_of(shard)
    embedding = PatchEmbedding(
        shard, image_format, "visual.patch_embed.proj", has_bias=True, position_table="visual.pos_embed"
    )
    blocks = qwen2_vl.tower_blocks(shard, VisionLayerNorm, ("linear_fc1", "linear_fc2"))
    mergers = [_merger(shard, "visual.merger", vision.hidden_size)]
    for index in range(len(vision.deep_stack_layers)):  # These normalise a token's patches together.
        mergers.append(_merger(shard, f"visual.deepstack_merger_list.{index}", vision.merged_size))
    return TileEncoder(shard, image_format, Tower(shard, embedding, blocks, mergers))


def _merger(shard: Shard, name: str, norm_size: int) -> Layer:
    norm = VisionLayerNorm(shard, f"{name}.norm", size=norm_size, eps=vision_of(shard).norm_eps)
    merger = qwen2_vl.tower_merger(shard, norm, f"{name}.linear_fc1", f"{name}.linear_fc2")
    return lambda x: merger(x.view(-1, norm_size))
