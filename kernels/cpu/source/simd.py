"""A vector of `WIDTH` float32 values for compiled code. Its operators work lane by lane and broadcast scalars.

A vector spans a few registers, and is one row of the tile in `tile.py`. It is a plain LLVM vector, so the same source
is right on any CPU; only its sizes depend on the host.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, WIDTH
from spillover.kernels.cpu.source.jit import Pointer, emit_call, primitive

I32, F32 = ir.IntType(32), ir.FloatType()
VECTOR = ir.VectorType(F32, WIDTH)


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("spillover.vector")
register_model(VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, VECTOR))


# Emitters: these run at compile time, on LLVM values.


def emit_load(builder: Any, pointer: Any, type_: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, type_.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(VECTOR(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, WIDTH)(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def emit_prefetch(builder: Any, pointer: Any, num_bytes: int, level: int) -> None:
    """Prefetches into the L1 or L2 cache. A prefetch never faults, so the pointer may be out of bounds."""
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    for offset in range(0, num_bytes, CACHE_LINE_BYTES):
        line = builder.gep(start, [I32(offset)])
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))  # read, data


def _emit_exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n exp(r), where n = round(x / ln 2) leaves |r| small enough for a short Taylor series."""
    real = x.type
    whole = ir.VectorType(I32, WIDTH) if real == VECTOR else I32
    x = builder.select(builder.fcmp_ordered(">", x, real(88.0)), real(88.0), x)
    # Floats near 1.5 * 2^23 are integers, so adding that rounds, and leaves n in the low bits.
    rounder = real(1.5 * 2**23)
    rounded = emit_multiply_add(builder, x, real(1 / math.log(2)), rounder)
    exponent = builder.sub(builder.bitcast(rounded, whole), builder.bitcast(rounder, whole))
    power = builder.bitcast(builder.shl(builder.add(exponent, whole(127)), whole(23)), real)
    n, r = builder.sitofp(exponent, real), x
    for part in (355 / 512, math.log(2) - 355 / 512):  # the first part of ln 2 is so short that its product is exact
        r = emit_multiply_add(builder, n, real(-part), r)
    series = real(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = emit_multiply_add(builder, series, r, real(1 / math.factorial(degree)))
    return builder.select(builder.fcmp_ordered("<", x, real(-87.0)), real(0.0), builder.fmul(series, power))


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        value if type_ == vector else emit_splat(builder, context.cast(builder, value, type_, types.float32))
        for type_, value in zip(signature.args, args, strict=True)
    ]


def _define_operator(function: Any, instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return vector if left == vector and (right == vector or isinstance(right, types.Number)) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, args), flags=["contract"])

    type_callable(function)(lambda context: typer)
    lower_builtin(function, VectorType, types.Any)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


# Primitives: compiled code calls these, without their first parameter.


@primitive
def load(typing: Any, pointer: Any) -> Any:
    return vector(pointer), lambda context, builder, signature, args: emit_load(builder, *args)


@primitive
def store(typing: Any, pointer: Any, value: Any) -> Any:
    return types.none(pointer, vector), lambda context, builder, signature, args: emit_store(builder, *args)


@primitive
def prefetch(typing: Any, pointer: Any) -> Any:
    """Starts to bring one vector into L2, where it does not push out what is being worked on."""
    return types.none(pointer), lambda context, builder, _, args: emit_prefetch(builder, args[0], 4 * WIDTH, level=2)


@primitive
def splat(typing: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda context, builder, signature, args: emit_splat(builder, *args)


@primitive
def exp(typing: Any, x: Any) -> Any:
    """exp of a vector or a float32, which unlike libm's vectorises. It is zero below -87, and saturates above 88."""
    type_ = vector if x == vector else types.float32
    return type_(type_), lambda context, builder, signature, args: _emit_exp(builder, *args)


@primitive
def where_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, then, otherwise = _as_vectors(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return vector(a, b, then, otherwise), emit


@primitive
def lane_sum(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{WIDTH}f32"
        return emit_call(builder, name, F32, F32(-0.0), *args, fastmath=("reassoc",))

    return types.float32(vector), emit


@primitive
def lane_max(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_call(builder, f"llvm.vector.reduce.fmax.v{WIDTH}f32", F32, *args)

    return types.float32(vector), emit


@primitive
def scratch(typing: Any, count: Any) -> Any:
    """Uninitialised floats on the stack, until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.alloca(F32, args[0])
        pointer.align = CACHE_LINE_BYTES
        return pointer

    return Pointer(types.float32)(types.int64), emit
