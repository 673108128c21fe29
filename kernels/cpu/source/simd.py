"""A vector of `WIDTH` float32 values for compiled code. Its operators work lane by lane and broadcast scalars.

A vector spans a few registers, and is one row of the tile in `tile.py`. It is a plain LLVM vector, so the same source
is right on any CPU; only its sizes depend on the host. Every operation rounds as it is written: the compiler neither
fuses nor reorders them, so the same source gives the same bits wherever it is inlined.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from spillover.kernels.cpu.runtime.machine import CPU_FEATURES, TRIPLE
from spillover.kernels.cpu.sizes import CACHE_LINE_BYTES, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Pointer, emit_call, jit, primitive

I32, F32 = ir.IntType(32), ir.FloatType()
VECTOR = ir.VectorType(F32, WIDTH)
HAS_FMA = "+fma" in CPU_FEATURES.split(",") or TRIPLE.startswith("aarch64")
_CONVERTS_HALVES = "+f16c" in CPU_FEATURES.split(",") or TRIPLE.startswith("aarch64")
TRANSPOSED_ROWS, TRANSPOSED_COLUMNS = 8, 4


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("spillover.vector")
register_model(VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, VECTOR))


# Emitters: these run at compile time, on LLVM values.


def emit_load(builder: Any, pointer: Any, type_: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, type_.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_splat(builder: Any, scalar: Any, num_lanes: int = WIDTH) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, num_lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, num_lanes)(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if not HAS_FMA:
        return builder.fadd(builder.fmul(a, b), c)
    return emit_call(builder, f"llvm.fma.v{WIDTH}f32" if a.type == VECTOR else "llvm.fma.f32", a.type, a, b, c)


def emit_widen_halves(builder: Any, halves: Any) -> Any:
    """Widens the bits of float16s. For a CPU that cannot, LLVM would call a library that kernels do not have."""
    if _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), WIDTH)), VECTOR)
    words = ir.VectorType(I32, WIDTH)
    moved = builder.and_(builder.shl(builder.sext(halves, words), words(13)), words(0x8FFFE000))
    is_special = builder.icmp_unsigned("==", builder.and_(moved, words(0x0F800000)), words(0x0F800000))
    moved = builder.select(is_special, builder.or_(moved, words(0x7F800000)), moved)
    return builder.fmul(builder.bitcast(moved, VECTOR), VECTOR(2.0**112))


def emit_load_halves(builder: Any, pointer: Any) -> Any:
    return emit_widen_halves(builder, emit_load(builder, pointer, ir.VectorType(ir.IntType(16), WIDTH)))


def emit_prefetch(builder: Any, pointer: Any, num_bytes: int, is_kept: bool = True) -> None:
    """A prefetch never faults, so the pointer may be out of bounds. A line that is not kept is soon evicted."""
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    for offset in range(0, num_bytes, CACHE_LINE_BYTES):
        line = builder.gep(start, [I32(offset)])
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3 if is_kept else 0), I32(1))


def _emit_exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n exp(r), where n = round(x / ln 2) leaves |r| small enough for a short Taylor series."""
    real = x.type
    whole = ir.VectorType(I32, WIDTH) if real == VECTOR else I32
    for comparison, limit in ((">", real(88.0)), ("<", real(-88.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    # Floats near 1.5 * 2^23 are integers, so adding that rounds. It leaves in the low bits the biased exponent of 2^n,
    # which at the lower limit is that of zero.
    rounder = real(1.5 * 2**23 + 127)
    rounded = emit_multiply_add(builder, x, real(1 / math.log(2)), rounder)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, whole), whole(23)), real)
    n, r = builder.fsub(rounded, rounder), x
    for part in (355 / 512, math.log(2) - 355 / 512):  # the first part of ln 2 is so short that its product is exact
        r = emit_multiply_add(builder, n, real(-part), r)
    series = real(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = emit_multiply_add(builder, series, r, real(1 / math.factorial(degree)))
    return builder.fmul(series, power)


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        value if type_ == vector else emit_splat(builder, context.cast(builder, value, type_, types.float32))
        for type_, value in zip(signature.args, args, strict=True)
    ]


def _define_operator(function: Any, instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return vector if left == vector and (right == vector or isinstance(right, types.Number)) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, args))

    type_callable(function)(lambda context: typer)
    lower_builtin(function, VectorType, types.Any)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


# Primitives: compiled code calls these, without their first parameter.


@primitive
def load(typing: Any, pointer: Any) -> Any:
    return vector(pointer), lambda context, builder, signature, args: emit_load(builder, *args)


@primitive
def load_halves(typing: Any, pointer: Any) -> Any:
    return vector(pointer), lambda context, builder, signature, args: emit_load_halves(builder, *args)


@primitive
def store(typing: Any, pointer: Any, value: Any) -> Any:
    return types.none(pointer, vector), lambda context, builder, signature, args: emit_store(builder, *args)


@primitive
def splat(typing: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda context, builder, signature, args: emit_splat(builder, *args)


@primitive
def exp(typing: Any, x: Any) -> Any:
    """exp of a vector or a float32, which unlike libm's vectorises. It is zero below -88, and saturates above 88."""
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
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` of vectors or float32s, rounded once on any CPU that can."""
    if vector in (a, b, c):
        return vector(a, b, c), lambda *call: emit_multiply_add(call[1], *_as_vectors(*call))
    return types.float32(*[types.float32] * 3), lambda context, builder, _, args: emit_multiply_add(builder, *args)


def _emit_tree(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines the upper half of the lanes with the lower half, until one lane is left."""
    while (half := x.type.count // 2) > 0:
        lanes = (ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half))
        x = combine(*(builder.shuffle_vector(x, x, each) for each in lanes))
    return builder.extract_element(x, I32(0))


@primitive
def lane_sum(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_tree(builder, args[0], lambda a, b: builder.fadd(a, b))

    return types.float32(vector), emit


@primitive
def lane_max(typing: Any, x: Any) -> Any:
    """The largest lane. A NaN may be passed over."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_tree(builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))

    return types.float32(vector), emit


@primitive
def transpose(typing: Any, target: Any, source: Any, offsets: Any, num_steps: Any, ahead: Any) -> Any:
    """target[i * WIDTH + row] = source[offsets[row] + i], for TRANSPOSED_ROWS rows. It prefetches as much of `ahead`.

    A step takes TRANSPOSED_COLUMNS values of each row. Rows r and r + 4 are loaded into the two halves of a register,
    so that no shuffle crosses between halves, which is slow.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, offsets, num_steps, ahead = args
        index, lanes = num_steps.type, ir.VectorType(I32, 8)

        def at(pointer: Any, step: Any, stride: int, offset: int = 0) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(step, index(stride)), index(offset))])

        def mix(a: Any, b: Any, *half: int) -> Any:
            return builder.shuffle_vector(a, b, lanes([*half, *(lane + 4 for lane in half)]))

        rows = [builder.gep(source, [builder.load(builder.gep(offsets, [index(row)]))]) for row in range(8)]
        with cgutils.for_range(builder, num_steps) as step:
            emit_prefetch(builder, at(ahead, step.index, 32), 128)
            runs = [emit_load(builder, at(row, step.index, 4), ir.VectorType(F32, 4)) for row in rows]
            a, b, c, d = (builder.shuffle_vector(runs[row], runs[row + 4], lanes([*range(8)])) for row in range(4))
            for column in range(4):
                pair = column // 2 * 2
                first, second = (mix(*two, pair, pair + 8, pair + 1, pair + 9) for two in ((a, b), (c, d)))
                low = column % 2 * 2
                value = mix(first, second, low, low + 1, low + 8, low + 9)
                emit_store(builder, at(target, step.index, 4 * WIDTH, column * WIDTH), value)

    return types.none(target, source, offsets, types.int64, ahead), emit


def _define_scratch(element: Any) -> Callable[..., Any]:
    def scratch(typing: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.alloca(context.get_value_type(element), args[0])
            pointer.align = CACHE_LINE_BYTES
            return pointer

        return Pointer(element)(types.int64), emit

    return primitive(scratch)


# Uninitialised numbers on the stack, until the calling function returns.
scratch, scratch_longs = _define_scratch(types.float32), _define_scratch(types.int64)


@jit
def fill(pointer: Floats, count: int, value: float) -> None:
    """`count` is a multiple of WIDTH."""
    for i in range(0, count, WIDTH):
        store(pointer + i, splat(value))
