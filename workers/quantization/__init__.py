"""Turns a model's matrices into the weights that kernels take: as a checkpoint packed them, or quantised on load.

scheme.py          what a scheme says of each layer, without torch
weight_format.py   the seam through which a model's layers read their matrices
"""
