"""Runs compiled kernels, and imports no Numba.

machine.py     the CPU that kernels are compiled for
cache.py       machine code on disk, and the child process that makes what is missing
calls.py       the words in which a call is passed to machine code
launch.py      loads kernels, and calls them on a team of threads
recording.py   replays a step, as a CUDA graph would
"""
