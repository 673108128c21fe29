"""Qwen3.5's decoder, dense or MoE, with no tower: Qwen3-Next, whose Gated DeltaNet stores its projections apart."""

from dataclasses import replace
from functools import partial
from typing import Any

from spillover.workers.loading.wrappers import decoder_config
from spillover.workers.models.qwen import qwen2_vl, qwen3_next
from spillover.workers.models.rope import merge_rope_keys
from spillover.workers.models.spec import Architecture, MoEConfig, require

block, rename = partial(qwen3_next.block, is_fused=False), qwen2_vl.rename


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """A model whose tower was dropped may have kept its nested config."""
    return merge_rope_keys(decoder_config(raw), raw) if "text_config" in raw else raw


def describe(config: Any) -> Architecture:
    return replace(describe_text(config), mrope_axes=())  # Text has one position on all of M-RoPE's axes.


def describe_text(text: Any) -> Architecture:
    require(text, "norm_topk_prob", True)
    require(text, "mlp_only_layers", [], None)
    text.rope_parameters.setdefault("mrope_section", [11, 11, 10])
    moe = None
    if text.model_type == "qwen3_5_moe_text":
        moe = MoEConfig(
            layers=tuple(range(text.num_hidden_layers)),
            num_experts=text.num_experts,
            num_chosen=text.num_experts_per_tok,
            width=text.moe_intermediate_size,
            shared_width=text.shared_expert_intermediate_size,
        )
    return qwen3_next.describe_hybrid(text, mrope="interleaved", mixture=moe)
