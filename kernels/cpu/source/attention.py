"""Causal paged attention, which reads the pool in place. This file cuts a step into tasks; `segments.py` computes them.

A *span* is adjacent sequences of which each continues the last on the same row, as a draft does. It runs as one, so its
keys are read once. A task is a block of a span's queries for one KV head. If that is too much of the step for one
thread, the block's segments are split into *parts*, whose records wait in the workspace until the last task ends.
"""

from typing import NamedTuple

from spillover.kernels.cpu.sizes import SEGMENT_KEYS, WIDTH
from spillover.kernels.cpu.source.jit import Floats, Ints, ceil_div, jit, kernel
from spillover.kernels.cpu.source.segments import BLOCK_QUERIES, Block, Layer, attend, fold, seen_by, write_out
from spillover.kernels.cpu.source.simd import scratch
from spillover.kernels.cpu.source.team import Team, finish_task, reject, tasks

TASKS_PER_THREAD = 3  # Segments are split only to reach this many.


class _Step(NamedTuple):
    out: Floats
    q: Floats
    kv: Floats
    kv_heads: int
    num_seqs: int
    query_starts: Ints
    seq_lens: Ints
    rows: Ints
    page_table: Ints
    max_pages: int
    workspace: Floats  # for each span that is split, [KV head, query, segment, record]
    capacity: int


class _Span(NamedTuple):
    """Its sequences, tasks and share of the workspace begin where those of the span before it end."""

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
def _no_span() -> _Span:
    return _Span(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1)


@jit
def _next_span(step: _Step, layer: Layer, last: _Span, part_segments: int) -> _Span:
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
    num_floats *= layer.record_size
    is_split = 0 < part_segments < num_segments and last.end_floats + num_floats <= step.capacity
    num_parts = ceil_div(num_segments, part_segments) if is_split else 1
    return _Span(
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
def _block(step: _Step, layer: Layer, span: _Span, number: int) -> tuple[Block, Floats]:
    """One of the span's blocks, and where its records are if the span is split."""
    kv_head, index = divmod(number, span.num_blocks)
    first, head = index * BLOCK_QUERIES, kv_head * layer.group
    block = Block(
        q=step.q + (span.first_token * layer.q_stride + head * layer.dim),
        out=step.out + (span.first_token * layer.out_stride + head * layer.value_dim),
        context=span.context,
        first=first,
        num_queries=min(BLOCK_QUERIES, span.num_queries - first),
        keys=step.kv + kv_head * layer.page_size * layer.dim,
        pages=step.page_table + step.rows[span.end_seq - 1] * step.max_pages,
    )
    first_record = (kv_head * span.num_queries + first) * span.num_segments
    return block, step.workspace + (span.first_float + first_record * layer.record_size)


@jit
def _part_start(span: _Span, part: int) -> int:
    return span.first_segment + ceil_div(span.num_segments * part, span.num_parts)


@jit
def _run_task(step: _Step, layer: Layer, span: _Span, countdown: int, own_records: Floats) -> None:
    """The first part folds its records as it goes, into the place of the first."""
    number, part = divmod(countdown, span.num_parts)
    block, records = _block(step, layer, span, number)
    first, size = _part_start(span, part), layer.record_size
    in_workspace = records + (first - span.first_segment) * size, span.num_segments * size
    is_whole = span.num_parts == 1
    attend(
        layer, block, first, _part_start(span, part + 1), (own_records, size) if is_whole else in_workspace, not part
    )
    for row in range(block.num_queries if is_whole else 0):
        write_out(layer, block, row, own_records + row * size)


@jit
def _join_parts(step: _Step, layer: Layer, span: _Span) -> None:
    second_part = _part_start(span, 1)
    for number in range(step.kv_heads * span.num_blocks):
        block, records = _block(step, layer, span, number)
        for row in range(block.num_queries):
            record, (start, end) = records + row * span.num_segments * layer.record_size, seen_by(layer, block, row)
            for segment in range(max(second_part, start // SEGMENT_KEYS), ceil_div(end, SEGMENT_KEYS)):
                fold(layer, record, record + (segment - span.first_segment) * layer.record_size)
            write_out(layer, block, row, record)


@jit
def _run(team: Team, step: _Step, layer: Layer, num_threads: int) -> None:
    span, work = _no_span(), 0
    while span.end_seq < step.num_seqs:
        span = _next_span(step, layer, span, 0)
        work += step.kv_heads * span.num_blocks * span.num_segments
    part_segments = ceil_div(work, TASKS_PER_THREAD * num_threads) if num_threads > 1 else 0
    span = _no_span()
    while span.end_seq < step.num_seqs:
        span = _next_span(step, layer, span, part_segments)
    num_tasks, has_parts = span.end_task, span.end_floats > 0

    span, own_records, is_last = _no_span(), scratch(BLOCK_QUERIES * layer.record_size), False
    for task in tasks(team, num_tasks):
        while task >= span.end_task:
            span = _next_span(step, layer, span, part_segments)
        _run_task(step, layer, span, span.end_task - 1 - task, own_records)  # The last queries see the most keys.
        is_last = has_parts and finish_task(team) == num_tasks

    span = _no_span()
    while is_last and span.end_seq < step.num_seqs:
        span = _next_span(step, layer, span, part_segments)
        if span.num_parts > 1:
            _join_parts(step, layer, span)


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
    kv: Floats,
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
    plane_size = kv_heads * page_size * dim
    layer = Layer(
        q_stride=q_stride,
        out_stride=kv_heads * group * value_dim,
        group=group,
        dim=dim,
        value_dim=value_dim,
        scale=scale,
        window=window or max_pages * page_size,
        soft_cap=soft_cap,
        values_offset=(planes - 1) * plane_size,
        page_size=page_size,
        page_stride=planes * plane_size,
        record_size=(ceil_div(value_dim, WIDTH) + 1) * WIDTH,
    )
    step = _Step(
        out, q, kv, kv_heads, num_seqs, query_starts, seq_lens, rows, page_table, max_pages, workspace, capacity
    )
    _run(team, step, layer, num_threads)
