"""Float32 kernels for the CPU, compiled by Numba so that no C compiler is needed.

backend.py     `CpuKernels`, which delegates to a wrapper for each family of kernels
attention.py, experts.py, lora.py, matmul.py, pages.py, quantized.py, recurrent.py, rowwise.py, sampling.py, sparse.py
               the wrappers, which check tensors and hand their addresses to the kernels
addresses.py   the checks that the wrappers share
sizes.py       the sizes on which wrappers and kernels must agree
source/        the kernels themselves, which only the compiler's process imports
compiler.py    that process, which turns one file of source/ into machine code
runtime/       loads their machine code, runs it on several threads, and replays whole steps
"""
