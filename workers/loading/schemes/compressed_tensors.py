"""The config of compressed-tensors, in which each of several groups gives a layout to the layers that it targets."""

from spillover.workers.loading.schemes.config import EMBEDDINGS, LayerSet, Layout, QuantizationConfig, Rule
from spillover.workers.loading.schemes.settings import Settings, Size

# The element and the stored tensors tell these apart, so a format is only checked.
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_CLASSES = {"Linear": f"(?!{EMBEDDINGS})", "Embedding": EMBEDDINGS}
_OF_CALIBRATION = "observer observer_kwargs"


def read_compressed_tensors(settings: Settings) -> QuantizationConfig:
    if (sparsity := settings.inner("sparsity_config")) is not None:
        sparsity.choose("format", ["dense"])  # Pruned weights that are stored whole are like any others.
    if (transforms := settings.inner("transform_config")) is not None:
        transforms.refuse_others()
    kv_strategy = None if (cache := settings.inner("kv_cache_scheme")) is None else _kv_strategy(cache)

    layouts: dict[str, Layout] = {}
    for group in settings.each_inner("config_groups").values():
        targets, inputs = group.get("targets", list[str]), group.inner("input_activations")
        if (weights := group.inner("weights")) is not None:
            group.choose("format", _FORMATS, settings.choose("format", _FORMATS))
            fp8_inputs = inputs is not None and inputs.get("type", str, "") == "float" and _bits(inputs) == 8
            layouts |= dict.fromkeys(targets, _layout(weights, fp8_inputs))
        group.refuse_others("format output_activations")

    skipped = _layers(settings.get("ignore", list[str], []))
    settings.refuse_others("format global_compression_ratio provider quantization_status version")
    return QuantizationConfig("compressed-tensors", _rules(layouts), skipped, kv_strategy)


def _layout(weights: Settings, fp8_inputs: bool) -> Layout:
    is_float, bits = weights.choose("type", ["int", "float"], "int") == "float", _bits(weights)
    weights.choose("num_bits", [4, 8], 8)
    group_size = weights.group_size("group_size", 0)
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    strategy = weights.choose("strategy", strategies, "group" if group_size else "tensor")
    if strategy.endswith("group") != bool(group_size):
        raise weights.refusal("group_size", f"its strategy is {strategy}")
    rows, columns = weights.get("block_structure", tuple[Size, Size]) if strategy == "block" else (1, group_size)
    has_zeros = not weights.get("symmetric", bool, True)
    is_reordered = weights.choose("actorder", [False, True, "group", "dynamic", "weight", "static"], False)
    scale_dtype = weights.get("scale_dtype", str, "").removeprefix("torch.")
    weights.refuse_others(f"{_OF_CALIBRATION} zp_dtype")

    if is_float and has_zeros:
        raise weights.refusal("symmetric", "floats have no zero points")
    if is_float and bits == 4:
        if (strategy, group_size) not in (("tensor_group", 16), ("group", 32)):
            raise weights.refusal("group_size", "supported: NVFP4's tensor_group of 16, and MXFP4's group of 32")
        return Layout("nvfp4" if group_size == 16 else "mxfp4", "fp4", group_size)
    if strategy == "tensor_group" or (strategy == "block" and has_zeros):
        raise weights.refusal("strategy", f"its weights are {'float' if is_float else 'int'}{bits}")
    if scale_dtype not in ("", "float32", "float16", "bfloat16"):
        raise weights.refusal("scale_dtype")
    if is_float:
        return Layout("bytes", "fp8", columns, rows, fp8_inputs=fp8_inputs)
    by_group = is_reordered in (True, "group", "dynamic") and strategy == "group"
    return Layout("words", "int4" if bits == 4 else "int8", columns, rows, has_zeros, by_group)


def _bits(arguments: Settings) -> int:
    return int(arguments.get("num_bits", int, 8))


def _kv_strategy(cache: Settings) -> str:
    cache.choose("type", ["float"])
    cache.choose("num_bits", [8], 8)
    strategy = cache.choose("strategy", ["tensor", "attn_head"], "tensor")
    cache.choose("symmetric", [True], True)
    cache.refuse_others(f"{_OF_CALIBRATION} scale_dtype zp_dtype")
    return strategy


def _rules(layouts: dict[str, Layout]) -> tuple[Rule, ...]:
    """In the library's order: a layer's name comes first, then the patterns as they sort, and then its class."""
    patterns = sorted(target for target in layouts if target.startswith("re:"))
    classes = [target for target in layouts if target in _CLASSES]
    names: dict[Layout, list[str]] = {}
    for target in sorted(layouts.keys() - {*patterns, *classes}):
        names.setdefault(layouts[target], []).append(target)
    by_name = [(_layers(targets), layout) for layout, targets in names.items()]
    return (*by_name, *((_layers([target]), layouts[target]) for target in patterns + classes))


def _layers(targets: list[str]) -> LayerSet:
    patterns = {each: each[3:] if each.startswith("re:") else _CLASSES.get(each) for each in targets}
    names = frozenset(target for target, pattern in patterns.items() if pattern is None)
    return LayerSet(names) | LayerSet.matching(*(pattern for pattern in patterns.values() if pattern is not None))
