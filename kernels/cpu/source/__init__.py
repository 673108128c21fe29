"""The kernels' source. Only the compiler's process imports it, so that no process that serves pays for Numba.

A file of kernels is named for its wrapper, and is compiled and cached as a whole. It imports no torch. The others are:

segments.py   attention's arithmetic
tile.py       the register-blocked product under `matmul` and `attention`
simd.py       a vector type, sized for the host
team.py       shares a kernel's tasks among threads
float16.py    the kernels for weights in float16
quantized/    the kernels for quantised weights
jit.py        the decorators and pointer types in which kernels are written
"""
