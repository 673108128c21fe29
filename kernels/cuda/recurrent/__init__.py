"""The kernels of recurrent layers. Each reads and writes the state where it lies in the pool.

conv.py      the short convolution
scan.py      the gated delta rule and Mamba 2, a token at a time: for decodes, float32, and deterministic inference
chunked.py   the same two, 64 tokens at a time on tensor cores: for prefills
shared.py    how a program finds its rows of the state
"""
