"""Loads kernels and calls them. A kernel runs on a *team*: the calling thread, and any helpers that join in time.

`source/team.py` is the other side of this file, in machine code.
"""

import ctypes
import functools
import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding

from spillover.kernels.cpu.runtime.cache import machine_code
from spillover.kernels.cpu.runtime.calls import ALARM, BOARD_WORDS, HEADER_WORDS, REJECTED
from spillover.kernels.cpu.runtime.machine import target_machine

_END = bytes(8 * HEADER_WORDS)
_DEFERRED: ContextVar[Callable[[bytes], None] | None] = ContextVar("deferred", default=None)


class Helpers:
    """Helper threads that last as long as the process. They serve one call at a time; a second caller runs alone."""

    def __init__(self, count: int) -> None:
        self._words = (ctypes.c_int64 * BOARD_WORDS)()
        self.board = ctypes.addressof(self._words)
        ctypes.CDLL(None).sem_init(ctypes.byref(self._words, 8 * ALARM), 0, 0)
        started = threading.Barrier(count + 1)  # Python's exit aborts the process if a daemon thread is inside torch.
        for number in range(count):
            threading.Thread(target=self._serve, args=(number, started), name=f"kernels-{number}", daemon=True).start()
        started.wait()

    def _serve(self, number: int, started: threading.Barrier) -> None:
        try:
            if number == 0:
                # After each torch operation, OpenMP's threads spin for milliseconds on the cores that the helpers need.
                # They do not if OpenMP has more threads than cores, so run one parallel fill here, which creates a
                # second, idle set.
                torch.ones(1 << 17, device="cpu")
        finally:
            started.wait()
        kernel("team.serve")(None, self.board)


class Kernel:
    """`kernel(helpers, *arguments)` runs it without the GIL. Pointers are passed as integers."""

    def __init__(self, address: int, signature: str) -> None:
        self.address = address
        self._pack = struct.Struct(f"24x3q{signature}").pack
        self._size = HEADER_WORDS + len(signature)

    def __call__(self, helpers: Helpers | None, *arguments: float) -> None:
        call = self._pack(self.address, helpers.board if helpers else 0, self._size, *arguments)
        if (defer := _DEFERRED.get()) is None:
            Program(call)()
        else:
            defer(call)


class Program:
    """Calls that run in order, with no Python between them. It stops at the first that rejects an index."""

    def __init__(self, calls: bytes) -> None:
        self._words = (ctypes.c_int64 * (len(calls) // 8 + HEADER_WORDS)).from_buffer_copy(calls + _END)

    def __call__(self) -> None:
        _play()(self._words)
        if address := self._words[REJECTED]:
            raise IndexError(f"{_names[address]}: an index is out of range")


_names: dict[int, str] = {}  # of the loaded kernels, by address


@functools.cache
def kernel(name: str) -> Kernel:
    """A name such as "rowwise.rope" is a file of source/ and a kernel in it. The first use of a file loads it all."""
    file, _, function = name.rpartition(".")
    return _load(file)[function]


def preload(files: Sequence[str]) -> None:
    """Loads files now. Those that must be compiled are started in this order, on all cores."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(_load, [*files, "team"]))
    _unmap_llvm()


@functools.cache
def helpers_for(num_threads: int) -> Helpers | None:
    """Engines in one process share their helpers, as they share the cores."""
    return Helpers(num_threads - 1) if num_threads > 1 else None


@contextmanager
def deferring_calls(defer: Callable[[bytes], None]) -> Iterator[None]:
    """In this context, this thread's kernel calls are packed for a `Program` and passed to `defer`, instead of run."""
    token = _DEFERRED.set(defer)
    try:
        yield
    finally:
        _DEFERRED.reset(token)


@functools.cache
def _play() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel("team.play").address)


@functools.cache
def _load(file: str) -> dict[str, Kernel]:
    code = machine_code(file)
    loader = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    loader.add_object_file(binding.ObjectFileRef.from_data(code.object_file))
    loader.finalize_object()
    kernels = {name: Kernel(loader.get_function_address(f"kernel.{name}"), s) for name, s in code.signatures.items()}
    loader.detach()  # The code is never freed, since helpers run it until the process ends.
    _names.update({each.address: name for name, each in kernels.items()})
    return kernels


def _unmap_llvm() -> None:
    """Gives back the 30 MiB of LLVM's code that loading touched. Linux maps it again from its file if it is run."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, permissions, *_ = line.split()
            if permissions == "r-xp" and line.endswith("/libllvmlite.so"):
                start, end = (int(address, 16) for address in span.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
