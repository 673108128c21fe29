"""Turns a model's matrices into the weights that kernels take: as a checkpoint packed them, or quantised on load.

scheme.py          what a scheme says of each layer, without torch
on_load.py         the schemes of `--quantization`
rounding.py        their arithmetic
published/         the schemes in which checkpoints are published
kv_scales.py       a checkpoint's scales for an FP8 cache
choice.py          picks a rank's format
weight_format.py   the seam through which a model's layers read their matrices
"""
