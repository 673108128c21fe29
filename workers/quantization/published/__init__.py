"""Reads quantised checkpoints as they are published. workers/loading/schemes has read their configs.

scheme.py          a checkpoint's config as a `Scheme`, without torch
weight_format.py   decides by a layer's tensors whether it is quantised, and picks its reader
readers.py         one short function for each layout
tensors.py         the tensors of one matrix, checked as they are read
"""
