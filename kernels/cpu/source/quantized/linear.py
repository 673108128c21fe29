"""Linear layers and embeddings on the panels of codes.py. A product has the bits of the float32 one on their values.

A few rows are bound by reading the weights, so their tiles widen the codes themselves. Many rows are bound by the
arithmetic, so a piece of a panel is widened once for them all, into scratch space that stays in the cache.
"""

from typing import Any

from spillover.kernels.cpu.runtime.machine import CPU_FEATURES
from spillover.kernels.cpu.sizes import DEPTH, GROUP_SIZE, HAS_ZEROS, HEADER_BYTES, PANEL_BYTES, TILE_ROWS, WIDTH
from spillover.kernels.cpu.source.jit import Bytes, Floats, Ints, Longs, ceil_div, jit, kernel
from spillover.kernels.cpu.source.matmul import task_of
from spillover.kernels.cpu.source.quantized.codes import ROUND_STEPS, Codes, sizes_of, widen
from spillover.kernels.cpu.source.simd import scratch
from spillover.kernels.cpu.source.team import Team, reject, tasks
from spillover.kernels.cpu.source.tile import NUM_STREAMS, WIDE_ROWS, Rows, product, spaced

# The most rows that leave registers for a second panel's scales. AVX-512's hold sixteen vectors, and the others' eight.
PAIRED_ROWS = WIDE_ROWS if "+avx512f" in CPU_FEATURES else 1
DIRECT_ROWS = 3 * TILE_ROWS  # the most rows whose tiles widen for themselves
BLOCK_ROWS = 32 * TILE_ROWS  # that share the cost of widening
PIECE_DEPTH = 256  # A widened piece stays in the L1 cache.
GROUP_PANELS = 16  # Their sums for a block of rows stay in the L2 cache, with a piece of its inputs.


@jit
def multiply(
    out: Floats, out_stride: int, x: Floats, panels: Any, layout: Longs, bias: Floats, num_rows: int, num_panels: int
) -> None:
    """out = x [rows, depth] @ panels + bias."""
    depth, size = layout[DEPTH], layout[PANEL_BYTES]
    group = GROUP_PANELS if num_rows > DIRECT_ROWS else 2 if num_rows <= PAIRED_ROWS else 1
    for first in range(0, num_panels, group):
        sums, start = (out + first * WIDTH, out_stride), (bias + first * WIDTH, 0)
        b, count = (panels + first * size, layout, size), min(group, num_panels - first)
        if num_rows > DIRECT_ROWS:
            _product_by_pieces(sums, start, x, b, num_rows, count, depth)
        else:  # The reader of codes prefetches for itself, and ignores these streams.
            product(sums, start, (x, depth), b, spaced(panels, 0, 0), num_rows, count, depth)


@jit
def _product_by_pieces(out: Rows, start: Rows, x: Floats, b: Any, num_rows: int, num_panels: int, depth: int) -> None:
    """Between pieces the sums lie side by side, because the rows of a wide `out` would evict each other."""
    (panels, layout, size), wide = b, scratch(PIECE_DEPTH * WIDTH)
    partial_sums = scratch(num_panels * num_rows * WIDTH)
    piece = ceil_div(depth, ROUND_STEPS * ceil_div(depth, PIECE_DEPTH)) * ROUND_STEPS
    for done in range(0, depth, piece):
        count = min(piece, depth - done)
        offset, piece_bytes = done * size // depth, count * size // depth  # close enough for a prefetch
        for panel in range(num_panels):
            widen(wide, panels + panel * size, layout, done, done + count)
            kept = partial_sums + panel * num_rows * WIDTH, WIDTH
            before = kept if done else (start[0] + panel * WIDTH, start[1])
            after = kept if done + count < depth else (out[0] + panel * WIDTH, out[1])
            if panel + 1 < num_panels:
                next_piece = (panel + 1) * size + offset
            else:
                next_piece = offset + piece_bytes if done + count < depth else num_panels * size
            streams = spaced(panels + next_piece, piece_bytes // NUM_STREAMS, ceil_div(size, NUM_STREAMS * depth))
            product(after, before, (x + done, depth), (wide, WIDTH, 0), streams, num_rows, 1, count)


@kernel
def matmul(
    team: Team, out: Floats, x: Floats, w: Codes, bias: Floats, tokens: int, layout: Longs, num_panels: int, spans: int
) -> None:
    width, num_blocks = num_panels * WIDTH, ceil_div(tokens, BLOCK_ROWS)
    if tokens > DIRECT_ROWS:  # A long span gains nothing now, and short ones balance the threads.
        spans *= ceil_div(num_panels, spans * GROUP_PANELS)
    for task in tasks(team, num_blocks * spans):
        row, num_rows, first, end = task_of(task, tokens, num_blocks, num_panels, spans)
        sums, panels = out + (row * width + first * WIDTH), w + first * layout[PANEL_BYTES]
        multiply(sums, width, x + row * layout[DEPTH], panels, layout, bias + first * WIDTH, num_rows, end - first)


@jit
def reorder_row(target: Floats, source: Floats, order: Ints, depth: int) -> None:
    for i in range(depth):
        target[i] = source[order[i]] if order[i] >= 0 else 0


@kernel
def reorder(team: Team, out: Floats, x: Floats, order: Ints, tokens: int, num_inputs: int, depth: int) -> None:
    """Puts each token's inputs in the order of a weight's columns."""
    for token in tasks(team, tokens):
        reorder_row(out + token * depth, x + token * num_inputs, order, depth)


@kernel
def look_up(
    team: Team,
    out: Floats,
    ids: Ints,
    panels: Codes,
    layout: Longs,
    order: Ints,
    has_order: int,
    vocab_size: int,
    tokens: int,
    hidden: int,
) -> None:
    """A row shares its cache lines with its whole panel, so widening them all costs little more."""
    depth, wide = layout[DEPTH], scratch(PIECE_DEPTH * WIDTH)
    for token in tasks(team, tokens):
        if not 0 <= ids[token] < vocab_size:
            reject(team)
            return
        panel, lane = panels + ids[token] // WIDTH * layout[PANEL_BYTES], ids[token] % WIDTH
        for first in range(0, depth, PIECE_DEPTH):
            end = min(first + PIECE_DEPTH, depth)
            widen(wide, panel, layout, first, end)
            for column in range(first, end):
                place = order[column] if has_order else column
                if place >= 0:
                    out[token * hidden + place] = wide[(column - first) * WIDTH + lane]


@kernel
def pack(
    team: Team, panels: Codes, layout: Longs, codes: Bytes, scales: Bytes, zeros: Bytes, row_scales: Bytes, width: int
) -> None:
    """Lays out a matrix. The lanes past its last row repeat that row, and their products are dropped."""
    (bits, word_bytes, first_group), depth, group_size = sizes_of(panels), layout[DEPTH], layout[GROUP_SIZE]
    num_groups, scale_bytes = ceil_div(depth, group_size), layout[HEADER_BYTES] // WIDTH - layout[HAS_ZEROS]
    for panel in tasks(team, ceil_div(width, WIDTH)):
        start, row = panels + panel * layout[PANEL_BYTES], panel * WIDTH
        if first_group:
            _interleave(start, row_scales, row, width, 4, 4, 1)
        for group in range(num_groups):
            done, count = group * group_size * bits // 8, min(group_size, depth - group * group_size) * bits // 8
            header = start + (first_group + group * layout[HEADER_BYTES] + done * WIDTH)
            _interleave(header, scales + group * scale_bytes, row, width, num_groups * scale_bytes, scale_bytes, 1)
            if layout[HAS_ZEROS]:
                _interleave(header + WIDTH * scale_bytes, zeros + group, row, width, num_groups, 1, 1)
            words = header + layout[HEADER_BYTES]
            _interleave(words, codes + done, row, width, depth * bits // 8, word_bytes, count // word_bytes)


@jit
def _interleave(target: Any, source: Bytes, row: int, width: int, stride: int, item_bytes: int, count: int) -> None:
    """Transposes `count` items of each of a panel's rows."""
    for lane in range(WIDTH):
        items = source + min(row + lane, width - 1) * stride
        for item in range(count):
            for byte in range(item_bytes):
                target[(item * WIDTH + lane) * item_bytes + byte] = items[item * item_bytes + byte]
