"""Qwen3.5, dense or MoE: its decoder under Qwen3-VL's tower, which here has no deep stack."""

from dataclasses import replace
from typing import Any

from spillover.workers.models.qwen import qwen3_5_text, qwen3_vl
from spillover.workers.models.spec import Architecture, require

block, rename = qwen3_5_text.block, qwen3_5_text.rename
image_format, image_encoder = qwen3_vl.image_format, qwen3_vl.image_encoder


def describe(config: Any) -> Architecture:
    require(config.vision_config, "deepstack_visual_indexes", [], None)
    return replace(qwen3_5_text.describe_text(config.text_config), vision=qwen3_vl.describe_tower(config))
