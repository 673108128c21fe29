"""Linear layers. A weight is packed once into panels [panel, in, WIDTH], which the product reads front to back.

A small batch is bound by reading the weights, so bfloat16 stays bfloat16 in memory; the arithmetic is float32. A
*group* of adjacent panels is read side by side, as the product's streams, a *piece* of their depth at a time.
"""

from typing import Any

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, ceil_div, jit, kernel
from spillover.kernels.cpu.source.team import Team, tasks
from spillover.kernels.cpu.source.tile import WIDE_ROWS, WIDE_VECTORS, Ahead, product, spaced

BLOCK_ROWS = 8 * TILE_ROWS  # enough arithmetic per weight to hide the time it takes to read
PACK_DEPTH = 192  # This much of a panel stays in the L1 cache while its columns are written.


@jit
def _blocking(num_rows: int, depth: int) -> tuple[int, int, int]:
    """The most panels in a group, the depth of a piece, and how far ahead it prefetches.

    Memory is fastest when the prefetches stay close to the reads. But every tile of rows must pass over a piece before
    the next begins, and a short piece costs time to load and store the sums, so more rows take a longer piece. A group
    of one panel needs no pieces.
    """
    if num_rows == 1:  # One tile takes it all, so only the prefetch of the next panels needs a piece of its own.
        lead = 256 // WIDTH
        return WIDE_VECTORS, max(depth - lead, lead), lead
    if (num_rows % TILE_ROWS or TILE_ROWS) > WIDE_ROWS:  # Even the last tile is too tall to span two panels.
        return 1, depth, depth
    weights = 512 if num_rows == 2 else 1024 if num_rows < TILE_ROWS else 3072  # of each panel
    piece = weights // WIDTH if num_rows <= 2 * TILE_ROWS else depth
    return WIDE_VECTORS, piece, piece


@jit
def _halves(panel: Any, size: int) -> Ahead:
    """Prefetches a panel as two streams. For tall tiles, that is faster than four.

    If there is only one tile, a stream must move twice as far in a round as a pointer fetches, so each has two.
    """
    back = panel + size // 2
    return (panel, back, panel + WIDTH, back + WIDTH), WIDTH // 2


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
    group, piece, lead = _blocking(num_rows, depth)
    for groups_left in range(ceil_div(end_panel - first_panel, group), 0, -1):
        first, end = end, end + ceil_div(end_panel - end, groups_left)
        sums, start = (out + first * WIDTH, out_stride), (bias + first * WIDTH, 0)
        for done in range(0, depth, piece):
            b, count = panels + (first * size + done * WIDTH), min(piece, depth - done)
            ahead = b + lead * WIDTH if done + count < depth else panels + end * size
            streams = spaced(ahead, size, WIDTH) if group > 1 else _halves(ahead, size)
            product(sums, start, (x + done, depth), (b, WIDTH, size), streams, num_rows, end - first, count)
            start = sums


@jit
def task_of(task: int, tokens: int, num_blocks: int, num_panels: int, spans: int) -> tuple[int, int, int, int]:
    """A task is a block of rows times a span of panels. Returns its first row, its number of rows, and its span."""
    block, span, num_tiles = task // spans, task % spans, ceil_div(tokens, TILE_ROWS)
    row = num_tiles * block // num_blocks * TILE_ROWS
    num_rows = min(num_tiles * (block + 1) // num_blocks * TILE_ROWS, tokens) - row
    return row, num_rows, num_panels * span // spans, num_panels * (span + 1) // spans


@jit
def multiply_all(
    team: Team, out: Floats, x: Floats, panels: Any, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    width, num_blocks = num_panels * WIDTH, ceil_div(tokens, BLOCK_ROWS)
    for task in tasks(team, num_blocks * spans):
        row, num_rows, first, end = task_of(task, tokens, num_blocks, num_panels, spans)
        multiply(out + row * width, width, x + row * depth, panels, bias, num_rows, depth, first, end)


@kernel
def matmul_float32(
    team: Team, out: Floats, x: Floats, w: Floats, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    multiply_all(team, out, x, w, bias, tokens, depth, num_panels, spans)


@kernel
def matmul_bfloat16(
    team: Team, out: Floats, x: Floats, w: Bfloats, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    multiply_all(team, out, x, w, bias, tokens, depth, num_panels, spans)


@kernel
def pack_bfloat16(
    team: Team, panels: Bfloats, weight: Bfloats, width: int, depth: int, row_stride: int, column_stride: int
) -> None:
    """Transposes each WIDTH rows into a panel. Lanes i and i + WIDTH / 2 share a word, for the product to widen."""
    for panel in tasks(team, ceil_div(width, WIDTH)):
        for first in range(0, depth, PACK_DEPTH):
            for lane in range(WIDTH):
                row, place = panel * WIDTH + lane, lane * 2 % WIDTH + lane * 2 // WIDTH
                source, target = weight + row * row_stride, panels + (panel * depth * WIDTH + place)
                for i in range(first, min(first + PACK_DEPTH, depth)):
                    target[i * WIDTH] = source[i * column_stride] if row < width else 0
