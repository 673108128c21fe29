"""Linear layers. A weight is packed once into panels [panel, in, WIDTH], which the product reads front to back.

A small batch is bound by reading the weights, so bfloat16 stays bfloat16 in memory; the arithmetic is float32.
"""

from typing import Any

from spillover.kernels.cpu.sizes import TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bfloats, Floats, ceil_div, jit, kernel
from spillover.kernels.cpu.source.team import Team, tasks
from spillover.kernels.cpu.source.tile import product

BLOCK_BYTES = 256 << 10  # of input rows, which stay in a core's L2 cache while the panels pass by
MIN_BLOCK_TILES = 4  # enough arithmetic per weight to hide the time it takes to read
PREFETCH_ROWS = 48  # hardware prefetchers stop at every page boundary


@jit
def _matmul(
    team: Team, out: Floats, x: Floats, panels: Any, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    """out = x [tokens, depth] @ panels + bias. A task is a block of rows times a span of panels."""
    width = num_panels * WIDTH
    block = max(BLOCK_BYTES // (4 * depth * TILE_ROWS), MIN_BLOCK_TILES) * TILE_ROWS
    for task in tasks(team, ceil_div(tokens, block) * spans):
        row, span = task // spans * block, task % spans
        for panel in range(num_panels * span // spans, num_panels * (span + 1) // spans):
            column = panel * WIDTH
            product(
                (out + (row * width + column), width),
                (bias + column, 0),
                (x + row * depth, depth, 1),
                (panels + column * depth, WIDTH),
                min(block, tokens - row),
                depth,
                (panels + (column * depth + PREFETCH_ROWS * WIDTH), 0, WIDTH),
            )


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
