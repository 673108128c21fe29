"""Verifies drafts. A chunk with a draft runs as one decode for each of its tokens, all on the same row.

Every token's KV is written before attention reads any, and each decode sees only the tokens up to its own. So a drafted
token goes through the same kernels and graphs as it would alone. With batch-invariant kernels, it gets the same
logits.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from spillover.workers.plans import Chunk, StepDone, StepPlan


class Draw(NamedTuple):
    """What was sampled after one token."""

    token: int
    packed_logprobs: bytes | None
    is_valid: bool  # False if its grammar's mask did not come
    is_finite: bool


def split_drafts(plan: StepPlan) -> StepPlan:
    if not any(chunk.draft for chunk in plan.chunks):
        return plan
    return replace(plan, chunks=[piece for chunk in plan.chunks for piece in _split(chunk)])


def commit(chunks: Iterable[Chunk], draws: Iterator[Draw], done: StepDone) -> None:
    """Adds to `done` what each chunk commits: its draws, up to the first that differs from its draft.

    `chunks` are those that sample, before they were split. A drafted token that computes NaN ends the draft, and fails
    nothing: if the request did draw that token, its next step meets the NaN again.
    """
    for chunk in chunks:
        first, *later = islice(draws, 1 + len(chunk.draft))
        kept = [first] if first.is_valid else []
        for drafted, draw in zip(chunk.draft, later, strict=True):
            if not (kept and kept[-1].token == drafted and draw.is_valid and draw.is_finite):
                break
            kept.append(draw)
        done.committed.append([draw.token for draw in kept])
        if logprobs := [draw.packed_logprobs for draw in kept if draw.packed_logprobs is not None]:
            done.packed_logprobs[chunk.row] = logprobs


def _split(chunk: Chunk) -> Iterator[Chunk]:
    yield chunk
    for depth, token in enumerate(chunk.draft, 1):
        processing = chunk.processing and replace(chunk.processing, setup=None, uncounted=[], after=chunk.draft[:depth])
        start = chunk.start + len(chunk.tokens) + depth - 1
        yield replace(chunk, start=start, tokens=[token], new_pages=[], processing=processing, draft=[], entries=())
