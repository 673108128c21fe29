"""Reads what a checkpoint's config says of its quantisation, and refuses what cannot be served. No torch.

config.py               `QuantizationConfig`, in which every method's settings end: a layout for each layer
methods.py              finds a checkpoint's settings, and lists the methods
settings.py             checks one method's settings, key by key
floats.py               FP8 and MXFP4
integers.py             GPTQ, AWQ and AutoRound
compressed_tensors.py   compressed-tensors
"""
