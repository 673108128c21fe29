"""Has compressed-tensors write a checkpoint and dequantise it.

transformers fuses a model's experts, where the library cannot reach them. So it gets a bare tree of the checkpoint's
layers. llm-compressor would find each group's range and call `calculate_qparams`, which is done here in its place.
"""

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn

from tests.workers.quantization.published.checkpoints import Pair, config_of

ROUTERS_AND_HEAD = ("lm_head", r"re:.*\.gate$")


def group(preset, targets=("Linear",), **weights):
    """One of the library's presets, with other settings for its weights."""
    scheme = preset_name_to_scheme(preset, list(targets)).model_dump()
    return scheme | {"weights": scheme["weights"] | weights}


@torch.no_grad()
def compress(folder, tensors, groups, ignore=ROUTERS_AND_HEAD, source=None):
    model = _tree({name: tensor for name, tensor in tensors.items() if tensor.ndim == 2})
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    apply_quantization_config(model, config := QuantizationConfig(config_groups=named, ignore=list(ignore)))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        _calibrate(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir(exist_ok=True)
    compressor.update_config(folder)
    # The library spells out the layers that its patterns matched. Published configs have the patterns too.
    settings = config_of(folder)["quantization_config"] | {"ignore": config.ignore}
    stored = {name: each for name, each in tensors.items() if each.ndim != 2}
    stored |= {name: each.clone() for name, each in model.state_dict().items()}

    compressor.decompress_model(model)
    plain = tensors | {f"{name}.weight": _in_float32(name, layer, stored) for name, layer in layers.items()}
    return Pair(folder).save(source, settings, stored, plain)


def _tree(matrices):
    root = nn.Module()
    for name, matrix in matrices.items():
        *path, leaf = name.removesuffix(".weight").split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        layer = nn.Embedding(*matrix.shape) if leaf == "embed_tokens" else nn.Linear(*matrix.shape[::-1], bias=False)
        layer.weight = nn.Parameter(matrix.clone())
        parent.add_module(leaf, layer)
    return root


def _calibrate(layer, arguments):
    weight = layer.weight
    num_rows, num_inputs = weight.shape
    whole = num_rows if arguments.strategy == "tensor" else 1, arguments.group_size or num_inputs
    height, width = arguments.block_structure or whole
    blocks = F.pad(weight, (0, -num_inputs % width, 0, -num_rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    for name, parameter in layer.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.fill_(0.37)
    if (global_scale := getattr(layer, "weight_global_scale", None)) is not None:
        global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    layer.weight_zero_point.copy_(zeros.reshape(layer.weight_zero_point.shape))


def _in_float32(name, layer, stored):
    """The library decompresses FP4 only to bfloat16, which rounds NVFP4. So its two steps are repeated in float32."""
    if (global_scale := stored.get(f"{name}.weight_global_scale")) is None:
        return layer.weight.float()
    values = unpack_fp4_from_uint8(stored[f"{name}.weight_packed"], *layer.weight.shape, dtype=torch.float32)
    scales, arguments = stored[f"{name}.weight_scale"].float(), layer.quantization_scheme.weights
    weight = dequantize(values, scales, args=arguments, global_scale=global_scale)
    torch.testing.assert_close(weight, layer.weight.float(), rtol=0.01, atol=0)
    return weight
