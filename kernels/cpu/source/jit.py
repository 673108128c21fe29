"""What kernels are written in: Python functions over raw pointers, and primitives in LLVM IR."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

# There is no `fastmath`. With it, a loop's vectors and its remainder could round differently, and so a token's result
# would depend on its place in a batch.
OPTIONS = {"error_model": "numpy"}


def jit(function: Function) -> Function:
    """Lets compiled code call `function`."""
    return cast(Function, register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Lets a wrapper call `function(team, *arguments)`, whose other annotations are its C signature."""
    vars(function)["is_kernel"] = True
    return jit(function)


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Defines an operation in LLVM IR: `typer` maps argument types to a signature and a function that emits it."""
    return cast(Callable[..., Any], intrinsic(typer))


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Calls an LLVM intrinsic or a function of libc."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args)


class Pointer(types.CPointer):  # type: ignore[misc]
    """A pointer with C's arithmetic."""


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)  # type: ignore[untyped-decorator]
def _type_offset(context: Any) -> Any:
    return lambda left, right: left if isinstance(left, Pointer) and isinstance(right, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)  # type: ignore[untyped-decorator]
def _emit_offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


# Python passes pointers as integers.
Bytes: TypeAlias = Annotated[Any, Pointer(types.uint8)]
Ints: TypeAlias = Annotated[Any, Pointer(types.int32)]
Longs: TypeAlias = Annotated[Any, Pointer(types.int64)]
Floats: TypeAlias = Annotated[Any, Pointer(types.float32)]
Bfloats: TypeAlias = Annotated[Any, Pointer(types.uint16)]
Halves: TypeAlias = Annotated[Any, Pointer(types.int16)]  # float16; only the sign of the type tells it from Bfloats


@jit
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
