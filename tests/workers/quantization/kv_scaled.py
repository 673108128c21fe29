"""Gives a checkpoint KV scales with no library's help, since the GPU suite installs nothing."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def add_kv_scales(folder, target, k_scale=0.03, v_scale=0.05):
    """Copies the checkpoint to `target`. Its layers all get these scales."""
    tensors = load_file(folder / "model.safetensors")
    for attention in [name.removesuffix("o_proj.weight") for name in tensors if name.endswith("o_proj.weight")]:
        tensors |= {f"{attention}k_scale": torch.tensor(k_scale), f"{attention}v_scale": torch.tensor(v_scale)}
    save_file(tensors, shutil.copytree(folder, target) / "model.safetensors")
    return target
