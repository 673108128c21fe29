"""Turns a model's matrices into the weights that kernels take: as a checkpoint packed them, or quantised on load.

A model has one `Scheme`, which gives each layer a `LayerFormat`: how it is held in memory. A published checkpoint also
has a `Layout` for each layer: how its files hold it. A rank's `WeightFormat` reads the layers, as `QuantizedWeight`s.

scheme.py          `Scheme` and `LayerFormat`, which need no torch
weight_format.py   `WeightFormat`, through which a model's layers read their matrices
choice.py          picks a rank's `WeightFormat`, and has the one that quantises on load
on_load.py         the schemes of `--quantization`
rounding.py        their arithmetic
published/         the schemes in which checkpoints are published
kv_scales.py       a checkpoint's scales for an FP8 cache
"""
