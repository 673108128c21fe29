"""The kernels for weights in float16, such as the head of an AWQ or GPTQ checkpoint. Other models never compile them.

Their panels are laid out as float32's are.
"""

from typing import Any

from spillover.kernels.cpu.sizes import ROWWISE_TASK_TOKENS, WIDTH
from spillover.kernels.cpu.source.experts import COLUMNS, by_member, copy_as_is
from spillover.kernels.cpu.source.jit import Floats, Halves, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.matmul import multiply, multiply_all
from spillover.kernels.cpu.source.simd import load_halves, scratch, store
from spillover.kernels.cpu.source.team import Team, reject, tasks


@kernel
def matmul(
    team: Team, out: Floats, x: Floats, w: Halves, bias: Floats, tokens: int, depth: int, num_panels: int, spans: int
) -> None:
    multiply_all(team, out, x, w, bias, tokens, depth, num_panels, spans)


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
    panels: Halves,
    num_members: int,
    depth: int,
    width: int,
    spans: int,
) -> None:
    inputs = x, token_stride, place_stride, members, members_stride, tokens, places
    by_member(team, out, inputs, panels, copy_as_is, _multiply, num_members, depth, width, spans)


@jit
def _multiply(
    sums: Floats, x: Floats, panels: Any, zeros: Floats, rows: int, depth: int, first: int, count: int
) -> None:
    multiply(sums, COLUMNS, x, panels + first * WIDTH * depth, zeros, rows, depth, 0, count)


@kernel
def look_up(team: Team, out: Floats, ids: Ints, panels: Halves, vocab_size: int, tokens: int, hidden: int) -> None:
    lanes = scratch(WIDTH)
    for task in tasks(team, ceil_div(tokens, ROWWISE_TASK_TOKENS)):
        for token in range(task * ROWWISE_TASK_TOKENS, min((task + 1) * ROWWISE_TASK_TOKENS, tokens)):
            if not 0 <= ids[token] < vocab_size:
                reject(team)
                return
            panel, lane = panels + ids[token] // WIDTH * WIDTH * hidden, ids[token] % WIDTH
            for i in range(hidden):
                store(lanes, load_halves(panel + i * WIDTH))
                out[token * hidden + i] = lanes[lane]
