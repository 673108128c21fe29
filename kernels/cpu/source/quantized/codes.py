"""A quantised weight's panels, and the reader that widens them in registers to the very floats of `dequantize`.

A panel holds WIDTH rows, one in each lane, and is one stream of bytes:

    fp4 only     float32 [WIDTH]                        the row scales
    each group   16 or 32 bits [WIDTH]                  its *header*: the scales,
                 uint8 [WIDTH]                          and the zeros, if there are any
                 words [columns / codes a word, WIDTH]  a word holds adjacent codes of a row, from its low bits up

Integers have words of 32 bits, and floats of 16. The element is fixed at compile time. The rest of the layout is read
from the words that sizes.py names, and matters only once in a group.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from spillover.kernels.cpu.sizes import (
    BFLOAT16,
    FLOAT16,
    GROUP_SIZE,
    HAS_ZEROS,
    HEADER_BYTES,
    PANEL_BYTES,
    SCALE_TYPE,
    WIDTH,
)
from spillover.kernels.cpu.source.jit import Pointer, primitive
from spillover.kernels.cpu.source.simd import I32, VECTOR, emit_load, emit_prefetch, emit_store, emit_widen_halves
from spillover.kernels.cpu.source.tile import DROPS_WEIGHTS, Steps

ROUND_STEPS = 8  # the body of the reader's loop, which is a whole number of any element's words
PREFETCH_BYTES = 4096  # ahead in each panel; at half of this, 4-bit rows wait for memory

_BYTES, _HALVES, _WORDS = (ir.VectorType(ir.IntType(bits), WIDTH) for bits in (8, 16, 32))


class CodesPointer(Pointer):
    """Points into panels. Its type names their element, and so gives `tile.product` its reader."""

    def __init__(self, element: str) -> None:
        super().__init__(types.uint8)
        self.name = element
        self.bits = int(element[-1])
        self.is_float = element.startswith("fp")
        self.word = _HALVES if self.is_float else _WORDS
        self.first_group = 4 * WIDTH if element == "fp4" else 0  # its offset in a panel

    @property
    def key(self) -> str:
        return self.name

    def read(self, builder: Any, b: Any, ahead: Any, depth: Any, shape: tuple[int, int]) -> Steps:
        """`b` is the first panel, the layout and the stride between panels. A tile reads its panels from the start."""
        panel, layout, stride = cgutils.unpack_tuple(builder, b)
        panels = [builder.gep(panel, [builder.mul(stride, stride.type(vector))]) for vector in range(shape[1])]
        return _Reader(self, builder, panels, layout, shape[0]).steps(depth.type(0), depth)


register_model(CodesPointer)(models.PointerModel)
Codes: TypeAlias = Annotated[Any, CodesPointer]


class _Reader:
    """Emits a loop over some columns of adjacent panels, for a tile of `num_rows`. With none, it does not prefetch."""

    def __init__(self, element: CodesPointer, builder: Any, panels: list[Any], layout: Any, num_rows: int) -> None:
        self._element = element
        self._builder = builder
        self._panels = panels
        self._num_rows = num_rows
        self._layout = [builder.load(builder.gep(layout, [I32(word)])) for word in range(PANEL_BYTES + 1)]
        self._column_bytes = WIDTH * element.bits // 8

    def steps(self, first: Any, end: Any) -> Steps:
        builder, index, add, mul = self._builder, first.type, self._builder.add, self._builder.mul
        size, header_bytes = self._layout[GROUP_SIZE], self._layout[HEADER_BYTES]
        end_group = builder.udiv(add(end, builder.sub(size, index(1))), size)
        with cgutils.for_range(builder, end_group, start=builder.udiv(first, size)) as groups:
            column = mul(groups.index, size)
            headers = add(index(self._element.first_group), mul(groups.index, header_bytes))
            header = add(headers, mul(column, index(self._column_bytes)))
            wideners = [self._open_group(panel, builder.gep(panel, [header])) for panel in self._panels]
            self._prefetch(header, 2 * WIDTH)  # Rounds cover a group's codes, and this the gap between two groups.
            start = builder.select(builder.icmp_signed("<", column, first), first, column)
            stop = builder.select(builder.icmp_signed("<", add(column, size), end), add(column, size), end)
            with cgutils.for_range_slice(builder, start, stop, index(ROUND_STEPS)) as (step, _):
                offset = add(add(headers, header_bytes), mul(step, index(self._column_bytes)))
                self._prefetch(offset, ROUND_STEPS * self._column_bytes)
                for place in range(ROUND_STEPS):
                    yield add(step, index(place)), partial(self._load, wideners, offset, place)

    def _prefetch(self, offset: Any, num_bytes: int) -> None:
        """Past the end of its panel, each stream goes on in the one that the next tile will read in its place."""
        if not self._num_rows:
            return
        builder, panel_bytes = self._builder, self._layout[PANEL_BYTES]
        ahead = builder.add(offset, offset.type(PREFETCH_BYTES))
        skipped = builder.add(ahead, builder.mul(panel_bytes, offset.type(len(self._panels) - 1)))
        ahead = builder.select(builder.icmp_signed("<", ahead, panel_bytes), ahead, skipped)
        for panel in self._panels:
            emit_prefetch(builder, builder.gep(panel, [ahead]), num_bytes, self._num_rows > 1 or not DROPS_WEIGHTS)

    def _load(self, wideners: list[Callable[[Any, int], Any]], offset: Any, place: int, vector: int) -> Any:
        builder, element = self._builder, self._element
        word_bits = element.word.element.width
        word, shift = divmod(place * element.bits, word_bits)
        pointer = builder.gep(self._panels[vector], [builder.add(offset, offset.type(word * WIDTH * word_bits // 8))])
        return wideners[vector](emit_load(builder, pointer, element.word), shift)

    def _open_group(self, panel: Any, header: Any) -> Callable[[Any, int], Any]:
        """Reads a header. Returns what makes weights of the codes that lie at some bit of a vector of words."""
        builder, element = self._builder, self._element
        scales = self._load_scales(header)
        if element.is_float:
            if element.first_group:
                scales = builder.fmul(scales, emit_load(builder, panel))
            # The code is read as a float16, whose exponent has a larger bias. This is exact for scales below 2^114.
            scales = builder.fmul(scales, VECTOR(2.0 ** (8 if element.bits == 8 else 14)))
            return lambda words, shift: builder.fmul(_emit_small_floats(builder, words, shift, element.bits), scales)
        # A code is masked into the mantissa of a power of two, at which its last bit is worth one. That plus its zero
        # is then subtracted. One row is bound by this work, so it spends registers to let two codes share each shift.
        zeros = self._load_zeros(header)
        places = (0, element.bits) if self._num_rows == 1 else (0,)
        powers = {place: _WORDS(127 + 23 - place << 23) for place in places}
        bases = {place: builder.or_(builder.shl(zeros, _WORDS(place)), powers[place]) for place in places}

        def widen(words: Any, shift: int) -> Any:
            place = shift % (len(places) * element.bits)
            codes = builder.and_(builder.lshr(words, _WORDS(shift - place)), _WORDS((1 << element.bits) - 1 << place))
            values, base = (builder.bitcast(each, VECTOR) for each in (builder.or_(codes, powers[place]), bases[place]))
            return builder.fmul(builder.fsub(values, base), scales)

        return widen

    def _load_scales(self, header: Any) -> Any:
        builder, scale_type = self._builder, self._layout[SCALE_TYPE]
        scales = cgutils.alloca_once(builder, VECTOR)
        with builder.if_else(builder.icmp_signed("==", scale_type, scale_type.type(FLOAT16))) as (half, other):
            with half:
                builder.store(emit_widen_halves(builder, emit_load(builder, header, _HALVES)), scales)
            with other, builder.if_else(builder.icmp_signed("==", scale_type, scale_type.type(BFLOAT16))) as cases:
                with cases[0]:
                    bits = builder.shl(builder.zext(emit_load(builder, header, _HALVES), _WORDS), _WORDS(16))
                    builder.store(builder.bitcast(bits, VECTOR), scales)
                with cases[1]:
                    builder.store(emit_load(builder, header), scales)
        return builder.load(scales)

    def _load_zeros(self, header: Any) -> Any:
        builder, header_bytes, has_zeros = self._builder, self._layout[HEADER_BYTES], self._layout[HAS_ZEROS]
        zeros = cgutils.alloca_once(builder, _WORDS)
        builder.store(_WORDS(1 << self._element.bits - 1), zeros)
        with builder.if_then(cgutils.is_true(builder, has_zeros)):
            stored = emit_load(builder, builder.gep(header, [builder.sub(header_bytes, has_zeros.type(WIDTH))]), _BYTES)
            builder.store(builder.zext(stored, _WORDS), zeros)
        return builder.load(zeros)


def _emit_small_floats(builder: Any, words: Any, shift: int, bits: int) -> Any:
    """Moves a code's fields to where a float16 has them, which keeps its subnormals exact."""
    gap = 1 if bits == 8 else 3  # the exponent's bits that the code lacks
    spread = builder.ashr(builder.shl(words, _HALVES(16 - bits - shift)), _HALVES(gap))
    halves = builder.and_(spread, _HALVES(0x8000 | (1 << bits - 1) - 1 << 16 - bits - gap))
    if bits == 8:  # Only NaN's code carries into the exponent's top bit, which makes a NaN of the float16.
        halves = builder.or_(halves, builder.and_(builder.add(halves, _HALVES(0x80)), _HALVES(0x4000)))
    return emit_widen_halves(builder, halves)


@primitive
def widen(typing: Any, target: Any, panel: Any, layout: Any, first: Any, end: Any) -> Any:
    """Writes a panel's columns from `first` to `end`, both multiples of ROUND_STEPS, to `target` [columns, WIDTH]."""
    element = panel

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, panel, layout, first, end = args
        for step, load in _Reader(element, builder, [panel], layout, 0).steps(first, end):
            emit_store(builder, builder.gep(target, [builder.mul(builder.sub(step, first), step.type(WIDTH))]), load(0))

    return types.none(target, panel, layout, types.int64, types.int64), emit


@primitive
def sizes_of(typing: Any, panels: Any) -> Any:
    """The bits of a code, the bytes of a word, and the offset of a panel's first group."""
    sizes, result = (panels.bits, panels.word.element.width // 8, panels.first_group), types.UniTuple(types.int64, 3)
    return result(panels), lambda context, builder, _, args: context.get_constant_generic(builder, result, sizes)
