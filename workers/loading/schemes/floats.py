"""The configs of `fp8`, `fbgemm_fp8` and `mxfp4`, each of which has one layout for the whole model."""

from spillover.workers.loading.schemes.config import EMBEDDINGS, EVERY_LAYER, HEAD, LayerSet, Layout, QuantizationConfig
from spillover.workers.loading.schemes.settings import Settings, Size


def read_fp8(settings: Settings) -> QuantizationConfig:
    for key in ("fmt", "format"):
        settings.choose(key, ["e4m3", "float8_e4m3fn"], "e4m3")
    settings.choose("activation_scheme", ["dynamic", "static"], "dynamic")
    settings.choose("scale_fmt", ["float", "ue8m0"], "float")
    settings.choose("expert_dtype", ["fp8"], "fp8")
    kv_strategy = "tensor" if settings.choose("kv_cache_scheme", ["static", "none"], "none") == "static" else None
    rows, columns = settings.get("weight_block_size", tuple[Size, Size], (1, 0))
    layout = Layout("bytes", "fp8", columns, rows, fp8_inputs=True, scale_bytes=4)
    has_embeddings = settings.get("modules_to_convert", list[str], [])
    skipped = _skipped(settings) | LayerSet.matching(HEAD, *([] if has_embeddings else [EMBEDDINGS]))
    settings.refuse_others("activation_dtype dequantize provider")
    return QuantizationConfig("fp8", ((LayerSet.matching(EVERY_LAYER), layout),), skipped, kv_strategy)


def read_fbgemm_fp8(settings: Settings) -> QuantizationConfig:
    layout = Layout("bytes", "fp8", fp8_inputs=True, scale_bytes=4)
    skipped = _skipped(settings) | LayerSet.matching(HEAD, EMBEDDINGS)
    settings.refuse_others("activation_scale_ub")
    return QuantizationConfig("fbgemm_fp8", ((LayerSet.matching(EVERY_LAYER), layout),), skipped)


def read_mxfp4(settings: Settings) -> QuantizationConfig:
    skipped = _skipped(settings)
    settings.refuse_others("dequantize")
    return QuantizationConfig("mxfp4", ((LayerSet.listed(["experts"]), Layout("mxfp4", "fp4", 32)),), skipped)


def _skipped(settings: Settings) -> LayerSet:
    keys = "modules_to_not_convert", "ignored_layers"
    return LayerSet.listed([entry for key in keys for entry in settings.get(key, list[str], [])])
