"""Causal paged attention, which reads the pool in place. This file cuts a step into tasks; `segments.py` computes them.

A *run* is adjacent sequences of which each continues the last on the same row, as a draft does. Its keys are read
once for them all. A task is a block of a run's queries for one KV head. If that is too much of the step for one
thread, the block's segments are split into *parts*, whose softmax states wait in the workspace for the last task.
"""

from typing import NamedTuple

from spillover.kernels.cpu.sizes import SEGMENT_KEYS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.segments import BLOCK_QUERIES, Block, Layer, attend, merge, seen_by, write_out
from spillover.kernels.cpu.source.simd import scratch
from spillover.kernels.cpu.source.team import Team, finish_task, reject, tasks

TASKS_PER_THREAD = 3  # Segments are split only to reach this many.


class _Step(NamedTuple):
    out: Floats
    q: Floats
    sinks: Floats
    kv: Floats
    head_stride: int
    kv_heads: int
    num_seqs: int
    query_starts: Ints
    seq_lens: Ints
    rows: Ints
    page_table: Ints
    max_pages: int
    workspace: Floats  # for each run that is split, [KV head, query, segment, state]
    capacity: int


class _Run(NamedTuple):
    """Its sequences, tasks and share of the workspace begin where those of the run before it end."""

    end_seq: int
    end_task: int
    end_floats: int
    first_float: int
    first_token: int
    num_queries: int  # for each KV head
    context: int
    first_segment: int
    num_segments: int
    num_blocks: int  # for each KV head
    num_parts: int


@jit
def _no_run() -> _Run:
    return _Run(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1)


@jit
def _next_run(step: _Step, layer: Layer, last: _Run, part_segments: int) -> _Run:
    starts, lengths, end = step.query_starts, step.seq_lens, last.end_seq + 1
    while end < step.num_seqs and step.rows[end] == step.rows[end - 1]:
        if lengths[end] - lengths[end - 1] != starts[end + 1] - starts[end]:
            break
        end += 1
    tokens = starts[end] - starts[last.end_seq]
    context, num_queries = lengths[end - 1] - tokens, tokens * layer.group
    first_segment = max(0, context + 1 - layer.window) // SEGMENT_KEYS
    num_segments = ceil_div(lengths[end - 1], SEGMENT_KEYS) - first_segment
    num_blocks, num_floats = ceil_div(num_queries, BLOCK_QUERIES), step.kv_heads * num_queries * num_segments
    num_floats *= layer.state_size
    is_split = 0 < part_segments < num_segments and last.end_floats + num_floats <= step.capacity
    num_parts = ceil_div(num_segments, part_segments) if is_split else 1
    return _Run(
        end_seq=end,
        end_task=last.end_task + step.kv_heads * num_blocks * num_parts,
        end_floats=last.end_floats + (num_floats if is_split else 0),
        first_float=last.end_floats,
        first_token=starts[end] - tokens,
        num_queries=num_queries,
        context=context,
        first_segment=first_segment,
        num_segments=num_segments,
        num_blocks=num_blocks,
        num_parts=num_parts,
    )


@jit
def _block(step: _Step, layer: Layer, run: _Run, number: int) -> tuple[Block, Floats]:
    """One of the run's blocks, and where its states are if the run is split."""
    kv_head, index = divmod(number, run.num_blocks)
    first, head = index * BLOCK_QUERIES, kv_head * layer.group
    block = Block(
        q=step.q + (run.first_token * layer.q_stride + head * layer.dim),
        out=step.out + (run.first_token * layer.out_stride + head * layer.value_dim),
        sinks=step.sinks + head,
        context=run.context,
        first=first,
        num_queries=min(BLOCK_QUERIES, run.num_queries - first),
        keys=step.kv + kv_head * step.head_stride,
        pages=step.page_table + step.rows[run.end_seq - 1] * step.max_pages,
    )
    first_state = (kv_head * run.num_queries + first) * run.num_segments
    return block, step.workspace + (run.first_float + first_state * layer.state_size)


@jit
def _part_start(run: _Run, part: int) -> int:
    return run.first_segment + ceil_div(run.num_segments * part, run.num_parts)


@jit
def _run_task(step: _Step, layer: Layer, run: _Run, countdown: int, own_states: Floats) -> None:
    """The first part merges its states as it goes, into the place of the first. Later parts keep theirs apart."""
    number, part = divmod(countdown, run.num_parts)
    block, states = _block(step, layer, run, number)
    first, size = _part_start(run, part), layer.state_size
    is_whole, is_first_part = run.num_parts == 1, part == 0
    in_workspace = states + (first - run.first_segment) * size, run.num_segments * size
    target = (own_states, size) if is_whole else in_workspace
    attend(layer, block, first, _part_start(run, part + 1), target, is_first_part)
    if is_whole:
        for row in range(block.num_queries):
            write_out(layer, block, row, own_states + row * size)


@jit
def _join_parts(step: _Step, layer: Layer, run: _Run) -> None:
    second_part = _part_start(run, 1)
    for number in range(step.kv_heads * run.num_blocks):
        block, states = _block(step, layer, run, number)
        for row in range(block.num_queries):
            state, (start, end) = states + row * run.num_segments * layer.state_size, seen_by(layer, block, row)
            for segment in range(max(second_part, start // SEGMENT_KEYS), ceil_div(end, SEGMENT_KEYS)):
                merge(layer, state, state + (segment - run.first_segment) * layer.state_size)
            write_out(layer, block, row, state)


@jit
def _run_step(team: Team, step: _Step, layer: Layer, num_threads: int) -> None:
    run, work = _no_run(), 0
    while run.end_seq < step.num_seqs:
        run = _next_run(step, layer, run, 0)
        work += step.kv_heads * run.num_blocks * run.num_segments
    part_segments = ceil_div(work, TASKS_PER_THREAD * num_threads) if num_threads > 1 else 0
    run = _no_run()
    while run.end_seq < step.num_seqs:
        run = _next_run(step, layer, run, part_segments)
    num_tasks, has_parts = run.end_task, run.end_floats > 0

    run, own_states, is_last = _no_run(), scratch(BLOCK_QUERIES * layer.state_size), False
    for task in tasks(team, num_tasks):
        while task >= run.end_task:
            run = _next_run(step, layer, run, part_segments)
        _run_task(step, layer, run, run.end_task - 1 - task, own_states)  # The last queries see the most keys.
        is_last = has_parts and finish_task(team) == num_tasks

    run = _no_run()
    while is_last and run.end_seq < step.num_seqs:
        run = _next_run(step, layer, run, part_segments)
        if run.num_parts > 1:
            _join_parts(step, layer, run)


@jit
def _all_below(pages: Ints, count: int, limit: int) -> bool:
    valid = True
    for i in range(count):
        valid &= 0 <= pages[i] < limit
    return valid


@kernel
def attention(
    team: Team,
    out: Floats,
    q: Floats,
    q_stride: int,
    num_tokens: int,
    group: int,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: Floats,
    has_sinks: int,
    kv: Floats,
    plane_stride: int,
    head_stride: int,
    num_pages: int,
    planes: int,
    kv_heads: int,
    page_size: int,
    dim: int,
    value_dim: int,
    num_seqs: int,
    query_starts: Ints,
    seq_lens: Ints,
    rows: Ints,
    page_table: Ints,
    max_rows: int,
    max_pages: int,
    workspace: Floats,
    capacity: int,
    num_threads: int,
) -> None:
    for seq in range(num_seqs):
        start, stop, seq_len, row = query_starts[seq], query_starts[seq + 1], seq_lens[seq], rows[seq]
        if not (
            0 <= start <= stop <= num_tokens
            and stop - start <= seq_len <= max_pages * page_size
            and 0 <= row < max_rows
            and _all_below(page_table + row * max_pages, ceil_div(seq_len, page_size), num_pages)
        ):
            reject(team)
            return
    layer = Layer(
        q_stride=q_stride,
        out_stride=kv_heads * group * value_dim,
        group=group,
        dim=dim,
        value_dim=value_dim,
        scale=scale,
        window=window or max_pages * page_size,
        soft_cap=soft_cap,
        has_sinks=has_sinks,
        values_offset=(planes - 1) * plane_stride,
        page_size=page_size,
        page_stride=planes * plane_stride,
        state_size=(ceil_div(value_dim, WIDTH) + 1) * WIDTH,
    )
    step = _Step(
        out,
        q,
        sinks,
        kv,
        head_stride,
        kv_heads,
        num_seqs,
        query_starts,
        seq_lens,
        rows,
        page_table,
        max_pages,
        workspace,
        capacity,
    )
    _run_step(team, step, layer, num_threads)
