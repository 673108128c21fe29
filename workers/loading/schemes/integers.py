"""The configs of GPTQ, AWQ and AutoRound, which pack integers into `qweight`, and have `scales` and `qzeros`."""

import re
from dataclasses import replace
from typing import Literal

from spillover.workers.loading.schemes.config import (
    EMBEDDINGS,
    EVERY_LAYER,
    HEAD,
    TOWERS,
    LayerSet,
    Layout,
    QuantizationConfig,
    Rule,
)
from spillover.workers.loading.schemes.settings import Settings

_Packing = Literal["gptq", "gptq_v2", "awq"]

_AUTO_ROUND_PACKINGS: dict[str, _Packing] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
# These say how the codes were chosen, or which of a library's own kernels to use.
_HARMLESS = """
    act_group_aware amp autoround_version backend batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset disable_exllama do_fuse enable_alg_ext enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input exllama_config fuse_max_seq_len gradient_accumulate_steps hyb_act iters
    low_gpu_mem_usage lr max_input_length meta method minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_to_fuse mse nsamples pack_impl pad_token_id provider quant_block_list
    scale_dtype seqlen to_quant_block_names tokenizer train_bs true_sequential use_cuda_fp16 use_exllama use_quant_input
"""
_OF_ACTIVATIONS = "act_bits act_data_type act_dynamic act_group_size act_sym"


def read_gptq(settings: Settings) -> QuantizationConfig:
    formats: list[_Packing] = ["gptq", "gptq_v2"]
    packing = settings.choose("checkpoint_format", formats, settings.choose("format", formats, "gptq"))
    settings.choose("format", [packing], packing)
    return _config("gptq", settings, Layout(packing, "int4"))


def read_awq(settings: Settings) -> QuantizationConfig:
    for key in ("version", "format", "checkpoint_format"):
        settings.choose(key, ["gemm"], "gemm")
    if settings.get("backend", str, "") == "llm-awq":
        raise settings.refusal("backend", "supported: AutoAWQ's gemm layout")
    return _config("awq", settings, Layout("awq", "int4", has_zeros=settings.get("zero_point", bool, True)))


def read_auto_round(settings: Settings) -> QuantizationConfig:
    packing = _AUTO_ROUND_PACKINGS[settings.choose("packing_format", _AUTO_ROUND_PACKINGS)]
    return _config("auto-round", settings, Layout(packing, "int4"))


def _config(method: str, settings: Settings, base: Layout) -> QuantizationConfig:
    settings.choose("pack_dtype", ["int32"], "int32")
    settings.get("bits", int)
    base = _layout(settings, replace(base, group_size=settings.group_size("group_size")), method)
    rules: list[Rule] = []
    skipped = LayerSet.listed(settings.get("modules_to_not_convert", list[str], []))
    has_head = settings.get("lm_head", bool, False)

    for pattern, inner in settings.each_inner("dynamic").items():  # GPTQModel's exceptions
        if pattern.startswith("-:"):
            skipped |= LayerSet.matching(pattern[2:])
        else:
            rules.append((LayerSet.matching(pattern.removeprefix("+:")), _layout(inner, base, method)))
            inner.refuse_others(_HARMLESS)

    names_by_layout: dict[Layout | None, list[str]] = {}
    for name, inner in settings.each_inner("extra_config").items():  # AutoRound's
        layout = None if inner.get("bits", int, 0) >= 16 else _layout(inner, base, method)
        if layout is not None:
            inner.refuse_others(f"{_HARMLESS} {_OF_ACTIVATIONS}")
            has_head |= name == "lm_head"
        names_by_layout.setdefault(layout, []).append(name)
    skipped |= LayerSet.listed(names_by_layout.pop(None, []))
    rules += [(LayerSet.listed(names), layout) for layout, names in names_by_layout.items() if layout]

    if blocks := settings.get("modules_in_block_to_quantize", list[list[str]], []):
        endings = "|".join(re.escape(name) for block in blocks for name in block)
        skipped |= LayerSet.matching(rf"model\.layers\.(?!.*({endings})$)")
    skipped |= LayerSet.matching(EMBEDDINGS, TOWERS, *([] if has_head else [HEAD]))
    settings.refuse_others(f"{_HARMLESS} {_OF_ACTIVATIONS}")
    return QuantizationConfig(method, (*rules, (LayerSet.matching(EVERY_LAYER), base)), skipped)


def _layout(settings: Settings, base: Layout, method: str) -> Layout:
    """`base` with what these settings change."""
    settings.choose("data_type", ["int"], "int")
    bits = settings.choose("bits", [4] if base.packing == "awq" else [4, 8], 4 if base.element == "int4" else 8)
    group_size = settings.group_size("group_size", base.group_size)
    is_symmetric = settings.get("sym", bool, not base.has_zeros)
    by_activation = settings.get("desc_act", bool, base.is_reordered)
    is_static = settings.get("static_groups", bool, False)  # The groups were fixed before the columns were sorted.
    return replace(
        base,
        element="int4" if bits == 4 else "int8",
        group_size=group_size,
        # transformers writes GPTQ's default `sym` into AWQ's configs too, where only `zero_point` counts.
        has_zeros=base.has_zeros if method == "awq" else not is_symmetric,
        is_reordered=bool(by_activation and not is_static and group_size and base.packing != "awq"),
    )
