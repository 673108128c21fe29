"""Checks that replaying a graph or a recording gives what running its kernels does. `kernels.py` checks the kernels."""

import random

import torch
from torch import Tensor

from spillover.hicache.groups import Entry
from spillover.hicache.memory.kv_memory import as_words
from spillover.kernels.types import CannotRecordError
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk
from spillover.workers.rank.check.compare import TOLERANCES, compare
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from spillover.workers.rank.graphs.step_graphs import StepGraphs
from spillover.workers.setup import Setup

_NUM_PAGES = 4
_NUM_STATES = 2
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
    """Its steps compute the last tokens of one sequence, which fills the pages before the scratch page in reverse.

    The full group and each part of a window have their own run of those pages, and any states follow them.
    """

    def __init__(self, setup: Setup, model: Decoder, device_kv: Tensor) -> None:
        self._map, self._page_size, self._num_rows = (
            setup.cache_map,
            setup.kv_shape.page_size,
            setup.limits.running_requests,
        )
        room, num_runs = device_kv.shape[1] - 1, 1 + self._map.num_parts_before(len(self._map.windows))
        num_parts = self._map.states.num_parts if self._map.states else 0
        count = min(_NUM_PAGES, -(-setup.context_length // self._page_size), (room - num_parts) // num_runs)
        self._num_kv_pages = count * num_runs
        num_states = num_parts and min(_NUM_STATES, self._num_rows, (room - self._num_kv_pages) // num_parts)
        self.pages = range(room - self._num_kv_pages - num_states * num_parts, room)
        self._runs = [[*self.pages[run * count :][:count][::-1]] for run in range(num_runs)]
        self._states = [[*self.pages[self._num_kv_pages + index :: num_states]] for index in range(num_states)]
        self._length = min(count * self._page_size, setup.context_length)
        self._used = device_kv[:, self.pages.start : self.pages.stop]
        noise = torch.Generator(setup.device).manual_seed(0)
        self._cached = torch.randn(self._used.shape[1:], generator=noise, device=setup.device).to(device_kv.dtype)
        if num_states:
            self._as_states(self._cached[None]).normal_(generator=noise)
        self._rng = random.Random(0)
        self._tokens = _finite_tokens(setup, model, self._rng)
        self._kind = "CUDA graph" if setup.device.type == "cuda" else "recording"

    def decodes(self, graphs: DecodeGraphs, size: int) -> None:
        """If there are more tokens than rows, neighbours share a row, as a draft's do."""
        start, tokens = self._last_tokens(size)
        tokens = tokens[: len(self._states) or None]  # Each needs a state of its own, if the model has one.
        per_row = -(-len(tokens) // self._num_rows)
        chunks = [
            self._chunk(index // per_row, start + index, [token], is_first=index % per_row == 0)
            for index, token in enumerate(tokens)
        ]
        self._compare(graphs, chunks, size, f"the {self._kind} for a batch of {size}")

    def prefill(self, graphs: PiecewiseGraphs, size: int) -> None:
        chunk = self._chunk(0, *self._last_tokens(size), is_first=True)
        self._compare(graphs, [chunk], size, f"the {self._kind}s for a prefill of {size}")

    def _chunk(self, row: int, start: int, tokens: list[int], is_first: bool) -> Chunk:
        """The first chunk of a row names its pages. It advances its state in place."""
        if not is_first:
            return Chunk(row, start, tokens, 0, [], None)
        entries = []
        for group, window in enumerate(self._map.windows):
            runs = self._runs[1 + self._map.num_parts_before(group) :][: window.num_parts]
            entries += [Entry(group, index, [*pages]) for index, pages in enumerate(zip(*runs, strict=True))]
        if self._states:
            indexes = start // self._page_size - 1, (start + len(tokens) - 1) // self._page_size
            entries += [Entry(len(self._map.windows), index, self._states[row]) for index in indexes]
        return Chunk(row, start, tokens, 0, self._runs[0], None, entries=tuple(entries))

    def _as_states(self, used: Tensor) -> Tensor:
        return used[:, self._num_kv_pages :].flatten(4).view(torch.float32)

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
            kv = slice(self._num_kv_pages)
            compare(f"the KV from {what}", written[:, kv], used[:, kv], _REMEDY, _SLACK)
            if self._states:  # They are float32, but are computed from activations that may not be.
                slack = _SLACK * TOLERANCES[hidden.dtype] / TOLERANCES[torch.float32]
                compare(f"the state from {what}", self._as_states(written), self._as_states(used), _REMEDY, slack)


def _finite_tokens(setup: Setup, model: Decoder, rng: random.Random) -> list[int]:
    """Random tokens with finite embeddings. One with NaN would make both results NaN, and hide any difference."""
    tokens = rng.choices(range(setup.spec.architecture.vocab_size), k=_NUM_TOKENS)
    ids = torch.tensor(tokens, dtype=torch.int32, device=setup.device)
    return ids[model.embedding.embed(ids).isfinite().all(1)].tolist() or tokens
