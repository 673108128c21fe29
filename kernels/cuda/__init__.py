"""Triton kernels for NVIDIA GPUs from sm_80 on.

No launch reads a tensor's value on the host. Nothing that varies between steps can trigger a recompilation: the kernels
specialise neither on such integers nor on the alignment of metadata, which may be a view at any offset. Offsets into a
pool are 64-bit.
"""
