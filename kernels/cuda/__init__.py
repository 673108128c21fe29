"""Triton kernels for NVIDIA GPUs from sm_80 on.

No launch reads a tensor on the host, and nothing that changes from step to step selects a compiled variant: such
integers are not specialised, nor is the alignment of metadata, which may be a view at any offset. Offsets into a pool
are 64-bit.
"""
