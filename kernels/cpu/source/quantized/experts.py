"""The product by member of source/experts.py, on a stack of quantised matrices."""

from typing import Any

from spillover.kernels.cpu.sizes import DEPTH, PANEL_BYTES
from spillover.kernels.cpu.source.experts import COLUMNS, by_member, copy
from spillover.kernels.cpu.source.jit import Floats, Ints, Longs, jit, kernel
from spillover.kernels.cpu.source.quantized.codes import Codes
from spillover.kernels.cpu.source.quantized.linear import multiply, reorder_row
from spillover.kernels.cpu.source.team import Team


@kernel
def product_by_member(
    team: Team,
    out: Floats,
    x: Floats,
    token_stride: int,
    place_stride: int,
    members: Ints,
    members_stride: int,
    tokens: int,
    places: int,
    panels: Codes,
    layout: Longs,
    orders: Ints,  # [members, depth], if `has_order`
    has_order: int,
    num_members: int,
    width: int,
    spans: int,
) -> None:
    inputs = x, token_stride, place_stride, members, members_stride, tokens, places
    stack = panels, layout, orders, has_order
    by_member(team, out, inputs, stack, _copy_input, _multiply, num_members, layout[DEPTH], width, spans)


@jit
def _copy_input(target: Floats, source: Floats, stack: Any, member: int, depth: int) -> None:
    _, _, orders, has_order = stack
    if has_order:
        reorder_row(target, source, orders + member * depth, depth)
    else:
        copy(target, source, depth)


@jit
def _multiply(
    sums: Floats, x: Floats, stack: Any, zeros: Floats, rows: int, depth: int, first: int, count: int
) -> None:
    panels, layout, _, _ = stack
    multiply(sums, COLUMNS, x, panels + first * layout[PANEL_BYTES], layout, zeros, rows, count)
