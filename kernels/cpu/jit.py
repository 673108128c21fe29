"""Compiles a Python function over raw pointers into a kernel, and runs it without the GIL on a team of threads.

Every thread of a team runs the same function and takes numbered `tasks` until none is left, so a slow core does less.

The threads are torch's own, reached through its OpenMP runtime. Numba's `prange` may start a second pool that spins
against torch's, and its fallback layer aborts the process when two engines enter it at once.
"""

import ctypes
import functools
import hashlib
import inspect
import operator
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = numba.core.codegen.get_host_cpu_features()

# No flag here lets the compiler assume that values are finite: attention masks with -inf, and a NaN should show.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


def jit(function: Function) -> Function:
    """Lets compiled code call `function`."""
    return cast(Function, register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Defines an operation in LLVM IR: `typer` maps argument types to a signature and a function that emits it."""
    return cast(Callable[..., Any], intrinsic(typer))


class Pointer(types.CPointer):  # type: ignore[misc]
    """A pointer with C's arithmetic."""


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)  # type: ignore[untyped-decorator]
def _type_offset(context: Any) -> Any:
    return lambda left, right: left if isinstance(left, Pointer) and isinstance(right, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)  # type: ignore[untyped-decorator]
def _emit_offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


# A kernel's annotations are its C signature. The first parameter is the team; Python passes pointers as integers.
Team: TypeAlias = Any
Bytes: TypeAlias = Annotated[Any, Pointer(types.uint8)]
Ints: TypeAlias = Annotated[Any, Pointer(types.int32)]
Floats: TypeAlias = Annotated[Any, Pointer(types.float32)]
Bfloats: TypeAlias = Annotated[Any, Pointer(types.uint16)]


class _Tasks(types.SimpleIteratorType):  # type: ignore[misc]
    """Holds the address of the team's counter, and the number of tasks."""


_WORD = ir.IntType(64)
_TASKS = ir.LiteralStructType([_WORD.as_pointer(), _WORD])
register_model(_Tasks)(lambda manager, type_: models.PrimitiveModel(manager, type_, _TASKS))


@lower_builtin("iternext", _Tasks)  # type: ignore[untyped-decorator]
@iternext_impl(RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def _emit_claim(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    counter, count = cgutils.unpack_tuple(builder, args[0], 2)
    task = builder.atomic_rmw("add", counter, _WORD(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, count))
    result.yield_(task)


@primitive
def tasks(typing: Any, team: Any, count: Any) -> Any:
    """Like `range(count)`, but each number goes to one thread only, the first to ask. One such loop per kernel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_struct(builder, [builder.bitcast(args[0], _WORD.as_pointer()), args[1]])

    return _Tasks("spillover.tasks", types.int64)(team, types.int64), emit


@primitive
def reject(typing: Any, team: Any) -> Any:
    """Makes the call raise IndexError. Kernels check the indices that lie in tensors, which is slow from Python."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(_WORD(1), builder.gep(builder.bitcast(args[0], _WORD.as_pointer()), [_WORD(1)]))

    return types.none(team), emit


@jit
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def _find_openmp() -> Callable[..., None] | None:
    try:
        # A lookup in a library also searches those it links to, so this is the very runtime that torch uses.
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        warnings.warn("This build of torch has no OpenMP runtime: the CPU kernels will use one thread", stacklevel=1)
        return None
    parallel.restype = None
    return parallel


_run_team = _find_openmp()


@functools.cache
def _build_id() -> str:
    """Numba dates a cached function by its own file alone, but a kernel also holds code from the files it calls."""
    digest = hashlib.sha256(f"{binding.get_process_triple()} {numba.config.CPU_NAME} {CPU_FEATURES}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def compile_kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Compiles the `@jit` function `body(team, *args)`, or loads it from disk. Returns `run(num_threads, *args)`."""
    annotations = [parameter.annotation for parameter in inspect.signature(body).parameters.values()][1:]
    scalars = {int: types.int64, float: types.float64}
    # OpenMP hands its threads one pointer. It leads to 8-byte words: the next task, the rejection flag, the arguments.
    fields = [types.int64, types.int64, *(scalars.get(hint) or hint.__metadata__[0] for hint in annotations)]
    pack = struct.Struct("16x" + "".join("d" if hint is float else "q" for hint in annotations)).pack_into
    new_team = ctypes.c_int64 * len(fields)

    def entry(team: Team) -> None:
        body(team, *team[0][2:])

    entry.__qualname__ = f"{body.__name__}_{_build_id()}"  # names the cache file
    signature = types.void(types.CPointer(types.Tuple(fields)))
    try:
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
    except (RuntimeError, OSError):  # nowhere to write the cache
        compiled = numba.cfunc(signature, **_OPTIONS)(entry)
    run_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)

    def run(num_threads: int, *args: float) -> None:
        team = new_team()
        pack(team, 0, *args)
        if num_threads > 1 and _run_team:
            _run_team(run_alone, team, num_threads, 0)
        else:
            run_alone(team)
        if team[1]:
            raise IndexError(f"{body.__name__}: an index is out of range")

    run.__dict__["compiled"] = compiled  # owns the machine code
    return run
