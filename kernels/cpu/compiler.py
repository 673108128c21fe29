"""Turns one file of kernels into an object file that needs only libc. `runtime/cache.py` runs it as

python -m spillover.kernels.cpu.compiler FILE OUTPUT_FD
"""

import ctypes
import gc
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba import types

from spillover.kernels.cpu.runtime.cache import MachineCode, seal, sources
from spillover.kernels.cpu.runtime.calls import HEADER_WORDS, REJECTED
from spillover.kernels.cpu.runtime.machine import target_machine
from spillover.kernels.cpu.source.jit import OPTIONS

# `void kernel(int64 *call)`. Numba's own C wrapper would call Python to report an exception; this one rejects the call.
_ENTRY = """
define void @"kernel.{name}"(ptr %call) {{
  %result = alloca ptr
  %exception = alloca ptr
  %status = call i32 @"{body}"(ptr %result, ptr %exception, ptr %call)
  %has_raised = icmp sgt i32 %status, 0
  br i1 %has_raised, label %reject, label %done
reject:
  %rejected = getelementptr i64, ptr %call, i64 {rejected}
  store i64 1, ptr %rejected
  br label %done
done:
  ret void
}}
"""


def compile_file(file: str) -> MachineCode:
    path, _, element = file.partition("@")
    source = importlib.import_module(f"spillover.kernels.cpu.source.{path}")
    _refuse_unhashed(file)
    ours = (each for each in vars(source).values() if getattr(each, "__module__", None) == source.__name__)
    kernels = {each.__name__: each for each in ours if hasattr(each, "is_kernel")}
    module, *others = (binding.parse_assembly(_lower(body, element)) for body in kernels.values())
    for other in others:
        module.link_in(other)
    machine = target_machine()
    _optimize(module, machine)
    _refuse_missing_symbols(module)
    signatures = {name: "".join("d" if h is float else "q" for h in _hints(body)) for name, body in kernels.items()}
    return MachineCode(machine.emit_object(module), signatures)


def _refuse_unhashed(file: str) -> None:
    """An edit to a module that the cache's key leaves out would leave stale machine code in use."""
    hashed = {f"spillover.kernels.cpu.{name}" for name in sources(file)}
    for name, module in sys.modules.items():
        if name.startswith("spillover.kernels.") and not hasattr(module, "__path__") and name not in hashed:
            raise ImportError(f"kernels must not import {name}, unless as `from spillover.kernels.cpu.MODULE import`")


def _hints(body: Callable[..., None]) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(body).parameters.values()][1:]


def _type(hint: Any, element: str) -> Any:
    """A generic pointer's annotation holds a class, which takes the element that the file is compiled for."""
    type_ = {int: types.int64, float: types.float64}.get(hint) or hint.__metadata__[0]
    return type_(element) if isinstance(type_, type) else type_


def _lower(body: Callable[..., None], element: str) -> str:
    """The LLVM IR of `body(team, *arguments)`, with all that it calls, and its entry."""
    words = [types.int64] * HEADER_WORDS + [_type(hint, element) for hint in _hints(body)]

    def unpack(team: Any) -> None:
        body(team, *team[0][HEADER_WORDS:])

    compiled = numba.cfunc(types.void(types.CPointer(types.Tuple(words))), **OPTIONS)(unpack)
    entry = _ENTRY.format(name=body.__name__, body=compiled.native_name.removeprefix("cfunc."), rejected=REJECTED)
    return str(compiled.inspect_llvm() + entry)


def _optimize(module: Any, machine: Any) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith(("kernel.", "llvm.")):
            value.linkage = "internal"  # What no entry needs is then dropped.
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def _refuse_missing_symbols(module: Any) -> None:
    """LLVM's loader ends its process if a symbol is missing."""
    libm = ctypes.CDLL("libm.so.6")  # It leads to libc too.
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith("llvm.") and not hasattr(libm, value.name):
            raise ImportError(f"a kernel may call only libc and libm, and one needs {value.name}")


if __name__ == "__main__":
    gc.disable()  # This process is short, and makes millions of objects.
    with open(int(sys.argv[2]), "wb") as output:
        output.write(seal(sys.argv[1], compile_file(sys.argv[1])))
    os._exit(0)
