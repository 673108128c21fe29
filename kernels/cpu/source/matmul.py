"""Linear layers. A weight is packed once into panels [panel, in, WIDTH], which the product reads front to back.

A small batch is bound by reading the weights, so bfloat16 stays bfloat16 in memory; the arithmetic is float32. A core
reads memory half as fast again from several places as from one, so adjacent panels are read side by side.
"""

from typing import Any

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, ceil_div, jit, kernel
from spillover.kernels.cpu.source.team import Team, tasks
from spillover.kernels.cpu.source.tile import WIDE_VECTORS, product

BLOCK_ROWS = 8 * TILE_ROWS  # enough arithmetic per weight to hide the time it takes to read


@jit
def _pace(num_rows: int, depth: int) -> tuple[int, int]:
    """How many rows of its panels one product reads, and how many rows ahead it prefetches."""
    if num_rows == 1:
        return max(depth - 16, 16), 16
    piece = 32 if num_rows == 2 else 128 if num_rows < TILE_ROWS else 576 if num_rows <= 2 * TILE_ROWS else depth
    return piece, piece


@jit
def multiply(
    out: Floats,
    out_stride: int,
    x: Floats,
    panels: Any,
    bias: Floats,
    num_rows: int,
    depth: int,
    first_panel: int,
    end_panel: int,
) -> None:
    """out = x [rows, depth] @ panels + bias, in the columns of a span of panels."""
    size, end = depth * WIDTH, first_panel
    piece, lead = _pace(num_rows, depth)
    for groups_left in range(ceil_div(end_panel - first_panel, WIDE_VECTORS), 0, -1):
        first, end = end, end + ceil_div(end_panel - end, groups_left)
        sums, start = (out + first * WIDTH, out_stride), (bias + first * WIDTH, 0)
        for done in range(0, depth, piece):
            b, count = panels + (first * size + done * WIDTH), min(piece, depth - done)
            ahead = b + lead * WIDTH if done + count < depth else panels + end * size
            product(
                sums, start, (x + done, depth), (b, WIDTH, size), (ahead, WIDTH, size), num_rows, end - first, count
            )
            start = sums


@jit
def _matmul(
    team: Team, out: Floats, x: Floats, panels: Any, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    """A task is a block of rows times a span of panels."""
    width = num_panels * WIDTH
    for task in tasks(team, ceil_div(tokens, BLOCK_ROWS) * spans):
        row, span = task // spans * BLOCK_ROWS, task % spans
        first, end, num_rows = (
            num_panels * span // spans,
            num_panels * (span + 1) // spans,
            min(BLOCK_ROWS, tokens - row),
        )
        multiply(out + row * width, width, x + row * depth, panels, bias, num_rows, depth, first, end)


@kernel
def matmul_float32(
    team: Team, out: Floats, x: Floats, w: Floats, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    _matmul(team, out, x, w, bias, tokens, depth, num_panels, spans)


@kernel
def matmul_bfloat16(
    team: Team, out: Floats, x: Floats, w: Bfloats, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    _matmul(team, out, x, w, bias, tokens, depth, num_panels, spans)
