"""Checks that replaying a graph or a recording gives what running its kernels does. `kernels.py` checks the kernels."""

import random

import torch
from torch import Tensor

from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk
from spillover.workers.rank.check.compare import compare
from spillover.workers.rank.graphs import DecodeGraphs
from spillover.workers.setup import Setup

_NUM_PAGES = 4
_NUM_TOKENS = 64
# Both runs use the same kernels and shapes, but a library may round differently in a graph, and every layer adds to it.
_SLACK = 5
_REMEDY = "pass --disable-cuda-graph"


def check_replays(setup: Setup, model: Decoder, graphs: DecodeGraphs, device_kv: Tensor) -> None:
    """Runs decodes both replayed and eagerly, on other tokens, positions and pages than were captured.

    It leaves zeros in the pages that it used.
    """
    scratch_page = device_kv.shape[1] - 1
    pages = range(scratch_page)[-_NUM_PAGES:]
    used = device_kv[:, pages.start : pages.stop]
    noise = torch.Generator(setup.device).manual_seed(0)
    cached = torch.randn(used.shape[1:], generator=noise, device=setup.device).to(used.dtype)
    rng = random.Random(0)
    tokens = _finite_tokens(setup, model, rng)
    kind = "CUDA graph" if setup.device.type == "cuda" else "recording"
    # On a CPU a step costs too much to try every size, and size 2 makes the same calls as larger sizes.
    for size in graphs.sizes if setup.device.type == "cuda" else graphs.sizes[:2]:
        chunks = _decodes(setup, size - (size > 2), pages, tokens, rng)  # Above 2, one row is left as padding.
        used.copy_(cached)
        hidden = graphs.replay(chunks, size)[: len(chunks)].to("cpu", copy=True)  # The next step reuses its buffers.
        written = used.clone()
        used.copy_(cached)
        expected = graphs.run_eagerly(chunks, size)[: len(chunks)].cpu()
        compare(f"the output of the {kind} for a batch of {size}", hidden, expected, _REMEDY, _SLACK)
        if not torch.equal(written.view(torch.uint8), used.view(torch.uint8)):
            compare(f"the KV from the {kind} for a batch of {size}", written, used, _REMEDY, _SLACK)
    device_kv[:, pages.start :].view(torch.uint8).zero_()


def _finite_tokens(setup: Setup, model: Decoder, rng: random.Random) -> list[int]:
    """Random tokens with finite embeddings. One with NaN would make both results NaN, and hide any difference."""
    tokens = rng.choices(range(setup.spec.architecture.vocab_size), k=_NUM_TOKENS)
    ids = torch.tensor(tokens, dtype=torch.int32, device=setup.device)
    return ids[model.embedding.embed(ids).isfinite().all(1)].tolist() or tokens


def _decodes(setup: Setup, count: int, pages: range, tokens: list[int], rng: random.Random) -> list[Chunk]:
    """Up to `count` sequences, which read the same few pages in different orders. Each writes a slot of its own."""
    page_size = setup.kv_shape.page_size
    slots = [(page, offset) for page in pages for offset in range(min(page_size, setup.context_length))]
    chunks = []
    for row, (page, offset) in enumerate(rng.sample(slots, min(count, len(slots)))):
        others = [other for other in pages if other != page]
        earlier = rng.sample(others, min(len(others), (setup.context_length - 1 - offset) // page_size))
        chunks.append(Chunk(row, len(earlier) * page_size + offset, [rng.choice(tokens)], 0, [*earlier, page], None))
    return chunks
