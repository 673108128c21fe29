"""Checks that replaying a graph or a recording gives what running its kernels does. `kernels.py` checks the kernels."""

import random

import torch
from torch import Tensor

from spillover.kernels.types import CannotRecordError
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk
from spillover.workers.rank.check.compare import compare
from spillover.workers.rank.check.transfers import as_words
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from spillover.workers.rank.graphs.step_graphs import StepGraphs
from spillover.workers.setup import Setup

_NUM_PAGES = 4
_NUM_TOKENS = 64
# Both runs use the same kernels and shapes, but a library may round differently in a graph, and every layer adds to it.
_SLACK = 5
_REMEDY = "pass --disable-cuda-graph"


def check_replays(setup: Setup, model: Decoder, graphs: StepGraphs, device_kv: Tensor) -> None:
    """Runs steps both replayed and eagerly, on other tokens, positions and pages than were captured.

    It leaves zeros in the pages that it used.
    """
    check = _ReplayCheck(setup, model, device_kv)
    if graphs.is_lazy:
        # A step costs a CPU too much to try every size, and two tokens make the same calls as more.
        try:
            check.decodes(graphs.decodes, 1)
        except CannotRecordError as error:
            graphs.give_up(graphs.decodes, error)
        try:
            check.prefill(graphs.pieces, graphs.pieces.sizes[:2][-1])
        except CannotRecordError as error:
            graphs.give_up(graphs.pieces, error)
    else:
        for size in graphs.decodes.sizes:
            check.decodes(graphs.decodes, size)
        for size in graphs.pieces.sizes:
            check.prefill(graphs.pieces, size)
    as_words(device_kv)[:, check.pages.start :].zero_()


class _ReplayCheck:
    """Its steps compute the last tokens of one sequence, which fills the pages before the scratch page in reverse."""

    def __init__(self, setup: Setup, model: Decoder, device_kv: Tensor) -> None:
        page_size = setup.kv_shape.page_size
        self.pages = range(device_kv.shape[1] - 1)[-min(_NUM_PAGES, -(-setup.context_length // page_size)) :]
        self._length = min(len(self.pages) * page_size, setup.context_length)
        self._num_rows = setup.limits.running_requests
        self._used = device_kv[:, self.pages.start : self.pages.stop]
        noise = torch.Generator(setup.device).manual_seed(0)
        self._cached = torch.randn(self._used.shape[1:], generator=noise, device=setup.device).to(device_kv.dtype)
        self._rng = random.Random(0)
        self._tokens = _finite_tokens(setup, model, self._rng)
        self._kind = "CUDA graph" if setup.device.type == "cuda" else "recording"

    def decodes(self, graphs: DecodeGraphs, size: int) -> None:
        """If there are more tokens than rows, neighbours share a row, as a draft's do."""
        start, tokens = self._last_tokens(size)
        per_row = -(-len(tokens) // self._num_rows)
        chunks = [
            Chunk(index // per_row, start + index, [token], 0, [] if index % per_row else [*self.pages[::-1]], None)
            for index, token in enumerate(tokens)
        ]
        self._compare(graphs, chunks, size, f"the {self._kind} for a batch of {size}")

    def prefill(self, graphs: PiecewiseGraphs, size: int) -> None:
        chunk = Chunk(0, *self._last_tokens(size), 0, [*self.pages[::-1]], None)
        self._compare(graphs, [chunk], size, f"the {self._kind}s for a prefill of {size}")

    def _last_tokens(self, size: int) -> tuple[int, list[int]]:
        """Their first position, and their ids. A bucket above 2 is left with some padding."""
        count = min(size - (size > 2), self._length)
        return self._length - count, self._rng.choices(self._tokens, k=count)

    def _compare(self, graphs: DecodeGraphs | PiecewiseGraphs, chunks: list[Chunk], size: int, what: str) -> None:
        used, count = self._used, sum(len(chunk.tokens) for chunk in chunks)
        used.copy_(self._cached)
        hidden = graphs.replay(chunks, size)[:count].to("cpu", copy=True)  # The next step reuses its buffers.
        written = used.clone()
        used.copy_(self._cached)
        compare(f"the output of {what}", hidden, graphs.run_eagerly(chunks, size)[:count].cpu(), _REMEDY, _SLACK)
        if not torch.equal(as_words(written), as_words(used)):
            compare(f"the KV from {what}", written, used, _REMEDY, _SLACK)


def _finite_tokens(setup: Setup, model: Decoder, rng: random.Random) -> list[int]:
    """Random tokens with finite embeddings. One with NaN would make both results NaN, and hide any difference."""
    tokens = rng.choices(range(setup.spec.architecture.vocab_size), k=_NUM_TOKENS)
    ids = torch.tensor(tokens, dtype=torch.int32, device=setup.device)
    return ids[model.embedding.embed(ids).isfinite().all(1)].tolist() or tokens
