"""Checks a recurrent layer's kernel where the model calls it: its results, and what it leaves in the state's pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spillover.kernels.recurrent import StateArray, StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.workers.rank.check.compare import fill_with_noise

# A state may take tens of megabytes, so only the first and last of a step's sequences are compared.
_SEQUENCES_AT_EACH_END = 2

# One of the kernels, given the inputs that have a row for each token.
Recurrence = Callable[[TorchKernels, Sequence[Tensor], StateArray, StateBatch], Tensor]


def run_on_noise(
    run: Recurrence,
    inputs: Sequence[Tensor],
    state: StateArray,
    batch: StateBatch,
    backend: TorchKernels,
    generator: torch.Generator,
) -> tuple[Tensor, list[tuple[str, Tensor, Tensor]]]:
    """Returns the backend's result, and what to compare: each thing's name, its value and its reference."""
    every, starts = range(len(batch.sources)), batch.query_starts.tolist()
    wide = [fill_with_noise(each, generator) for each in inputs]
    earlier = {}
    for seq in sorted({*every[:_SEQUENCES_AT_EACH_END], *every[-_SEQUENCES_AT_EACH_END:]}):
        earlier[seq] = torch.randn(len(state.parts), state.width, generator=generator, device=backend.device)
        state.pool[state.indexes(batch.sources[seq])] = earlier[seq]
    out, pairs = run(backend, inputs, state, batch), []
    for seq, rows in earlier.items():
        tokens = slice(starts[seq], starts[seq + 1])
        if not torch.equal(batch.sources[seq], batch.targets[seq]):
            pairs.append(("checkpoint", state.pool[state.indexes(batch.sources[seq])], rows.clone()))
        pairs.append(("result", out[tokens], _run_reference(run, [each[tokens] for each in wide], state, rows)))
        # Tensor cores round to the activations' dtype, so the state gets that dtype's tolerance.
        pairs.append(("state", state.pool[state.indexes(batch.targets[seq])].to(backend.dtype), rows))
    return out, pairs


def _run_reference(run: Recurrence, inputs: Sequence[Tensor], like: StateArray, rows: Tensor) -> Tensor:
    """Runs one sequence on a state of its own, which is updated in place."""
    offsets = torch.arange(len(rows), device=rows.device) * like.width
    state = replace(like, pool=rows.view(-1), parts=torch.zeros_like(like.parts), offsets=offsets)
    starts, pages = np.array([0, len(inputs[0])], np.int32), like.parts.new_zeros(1, 1)
    batch = StateBatch(torch.from_numpy(starts), pages, pages, 0)
    return run(TorchKernels(rows.device, torch.float32), inputs, state, batch)
