"""A product in which each row has its own *member*: one of a stack of matrices, which is an expert's or an MLA head's.

A task is one member times a span of its panels. It looks through all rows for its own, which costs far less than their
products and saves a sort. It multiplies copies of them, so a row's result depends on no other row.
"""

from typing import Any

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.matmul import multiply
from spillover.kernels.cpu.source.simd import fill, scratch, scratch_longs
from spillover.kernels.cpu.source.team import Team, reject, tasks

COPY_BYTES = 1 << 20  # A task copies at most this much of its rows at a time, to its thread's stack.
MAX_ROWS = 16 * TILE_ROWS
COLUMNS = 8 * WIDTH  # that a task multiplies at a time


@kernel
def product_by_member(
    team: Team,
    out: Floats,  # [tokens * places, width]
    x: Floats,  # [tokens, places, depth], by the next two strides
    token_stride: int,
    place_stride: int,
    members: Ints,  # [tokens, places], by the next stride and 1
    members_stride: int,
    tokens: int,
    places: int,
    panels: Floats,
    narrow_panels: Bfloats,  # the same address as `panels`, and read in its place if `is_bfloat16`
    is_bfloat16: int,
    num_members: int,
    depth: int,
    width: int,
    spans: int,
) -> None:
    rows = x, token_stride, place_stride, members, members_stride, tokens, places
    stack = panels, narrow_panels, is_bfloat16
    by_member(team, out, rows, stack, copy_as_is, _multiply, num_members, depth, width, spans)


@jit
def copy_as_is(target: Floats, source: Floats, stack: Any, member: int, depth: int) -> None:
    copy(target, source, depth)


@jit
def _multiply(
    sums: Floats, x: Floats, stack: Any, zeros: Floats, rows: int, depth: int, first: int, count: int
) -> None:
    (panels, narrow_panels, is_bfloat16), start = stack, first * WIDTH * depth
    if is_bfloat16:
        multiply(sums, COLUMNS, x, narrow_panels + start, zeros, rows, depth, 0, count)
    else:
        multiply(sums, COLUMNS, x, panels + start, zeros, rows, depth, 0, count)


@jit
def by_member(
    team: Team,
    out: Floats,
    inputs: Any,  # as in `product_by_member`, from `x` to `places`
    stack: Any,  # the weights, in the form that the next two functions know
    copy_input: Any,  # like `copy_as_is`
    multiply_panels: Any,  # like `_multiply`
    num_members: int,
    depth: int,
    width: int,
    spans: int,
) -> None:
    x, token_stride, place_stride, members, members_stride, tokens, places = inputs
    capacity = max(1, min(MAX_ROWS, COPY_BYTES // (4 * max(1, depth))))
    copies, sums, zeros = scratch(capacity * depth), scratch(capacity * COLUMNS), scratch(COLUMNS)
    rows = scratch_longs(capacity)
    fill(zeros, COLUMNS, 0.0)
    num_panels, num_blocks = ceil_div(width, WIDTH), ceil_div(width, COLUMNS)
    for task in tasks(team, num_members * spans):
        member, span, token = task // spans, task % spans, 0
        while token < tokens:
            num_rows = 0
            while token < tokens and num_rows < capacity:  # A token has each member at most once.
                place = _find(team, members + token * members_stride, places, member, num_members)
                if place >= 0:
                    source = x + (token * token_stride + place * place_stride)
                    copy_input(copies + num_rows * depth, source, stack, member, depth)
                    rows[num_rows] = token * places + place
                    num_rows += 1
                token += 1
            if not num_rows:
                break
            for block in range(num_blocks * span // spans, num_blocks * (span + 1) // spans):
                column = block * COLUMNS
                first, size = member * num_panels + column // WIDTH, min(COLUMNS, width - column)
                multiply_panels(sums, copies, stack, zeros, num_rows, depth, first, ceil_div(size, WIDTH))
                for i in range(num_rows):
                    copy(out + (rows[i] * width + column), sums + i * COLUMNS, size)


@jit
def _find(team: Team, members: Ints, places: int, member: int, num_members: int) -> int:
    """Where a token has this member, or -1. A row that no task would write is rejected."""
    found = count = strays = 0
    for place in range(places):
        found += place if members[place] == member else 0
        count += members[place] == member
        strays += (members[place] < 0) | (members[place] >= num_members)
    if count > 1 or strays:
        reject(team)
    return found if count == 1 else -1


@jit
def copy(target: Floats, source: Floats, size: int) -> None:
    for i in range(size):
        target[i] = source[i]
