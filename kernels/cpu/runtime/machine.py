"""The CPU that kernels are compiled for: this one, unless Numba's variables name another."""

import os

from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()


def _features() -> str:
    if "NUMBA_CPU_NAME" in os.environ or "NUMBA_CPU_FEATURES" in os.environ:
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot read them on every system, and then goes by the CPU's name.
        return ""


CPU_FEATURES = _features()


def target_machine() -> binding.TargetMachine:
    """Makes code for LLVM's loader, which may put it at any address. The choices are those of Numba's own loader."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    relocation = "static" if TRIPLE.startswith("x86") else "default"
    target = binding.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, 3, relocation, codemodel="jitdefault", jit=True)
