"""Has AutoRound write GPTQ and AWQ checkpoints and dequantise them. It patches transformers, so it runs as a process.

Its layers compute in float16 as they are. Given their scales in float32, they give the exact weights.
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from tests.workers.quantization.published.checkpoints import Pair, config_of, tensors_of

MIXED = {
    "model.layers.0.self_attn.o_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"group_size": -1},
    "model.layers.1.mlp.down_proj": {"group_size": 32},
    "model.layers.1.self_attn.k_proj": {"bits": 16},
}
# The source, the library's format, the layer that reads it, and the options.
CHECKPOINTS = {
    "awq": ("experts", "auto_awq", None, {"sym": False}),
    "gptq": ("dense", "auto_gptq", qlinear_torch_zp, {"sym": True, "layer_config": MIXED, "quant_lm_head": True}),
    "gptq_experts": ("experts", "auto_gptq", qlinear_torch_zp, {"sym": False}),
    "auto_round": ("dense", "auto_round", qlinear_torch, {"sym": False, "layer_config": MIXED}),
}
ROUND_TO_NEAREST = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "low_cpu_mem_usage": False}


def main(folder):
    for name, (source, stored_as, reader, options) in CHECKPOINTS.items():
        source = folder / source
        rounder = AutoRound(str(source), bits=4, group_size=64, device_map="cpu", **ROUND_TO_NEAREST, **options)
        rounder.quantize_and_save(str(folder / name / "written"), format=stored_as)
        (written,) = {path.parent for path in (folder / name / "written").rglob("*.safetensors")}
        settings, tensors = config_of(written)["quantization_config"], tensors_of(written)
        Pair(folder / name).save(source, settings, tensors, dequantized(tensors, tensors_of(source), reader))
        if name == "gptq_experts":
            tensors = with_shuffled_groups(tensors)
            plain = dequantized(tensors, tensors_of(source), reader)
            Pair(folder / "desc_act").save(source, settings | {"desc_act": True}, tensors, plain)


def with_shuffled_groups(tensors):
    """AutoRound reads `desc_act`, but does not write it. As in GPTQ, the layers of one input share an order.

    One expert keeps its columns in order, as does one that calibration never chose.
    """
    orders = {}
    for name, groups in tensors.items():
        if name.endswith(".g_idx") and ".experts.1." not in name:
            block, matrix, _ = name.rsplit(".", 2)
            key = block, matrix in ("o_proj", "down_proj")
            if key not in orders:
                orders[key] = torch.randperm(len(groups), generator=torch.Generator().manual_seed(len(orders)))
            tensors = tensors | {name: groups[orders[key]]}
    return tensors


def dequantized(tensors, source, reader):
    plain = {}
    for name, original in source.items():
        layer = name.removesuffix(".weight")
        if f"{layer}.qweight" not in tensors:
            plain[name] = tensors[name].float()
            continue
        words, zeros, scales = (tensors[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales"))
        num_inputs = original.shape[1]
        group_size = num_inputs // len(scales)
        if reader is None:
            plain[name] = dequantize_gemm(words, zeros, scales.float(), 4, group_size).T
            continue
        # With a `g_idx`, the library's layer drops the outputs past its number of inputs. So it gets 32 at a time.
        bits, parts = 32 * len(words) // num_inputs, []
        linear = reader.QuantLinear(bits, group_size, num_inputs, 32, bias=False)
        if f"{layer}.g_idx" in tensors:
            linear.g_idx = tensors[f"{layer}.g_idx"]
        for part in zip(words.split(32, 1), zeros.split(bits, 1), scales.float().split(32, 1), strict=True):
            linear.qweight, linear.qzeros, linear.scales = part
            parts.append(linear(torch.eye(num_inputs)).T)
        plain[name] = torch.cat(parts)
    return plain


if __name__ == "__main__":
    main(Path(sys.argv[1]))
