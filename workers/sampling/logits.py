"""Changes logits before a token is drawn: bias, penalties, tokens to avoid, and a grammar's mask, in that order.

The penalty counts live on the device and are updated as each token is drawn, so the next step can be issued before the
host knows that token. A row's counts are rebuilt from the request's tokens whenever a chunk has a `RowSetup`.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from spillover.workers.messages import Sampling
from spillover.workers.plans import Chunk, RowSetup
from spillover.workers.sampling.sampler import upload

_AVOIDED = -1e30  # This is finite, so that an avoided token still wins where a mask allows no other.


class LogitsProcessor:
    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        # [rows, vocabulary]: twice a token's count in the output, plus 1 if it is in the prompt. Made on first use.
        self._seen: Tensor | None = None
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # by row: tokens and amounts

    def apply(self, logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """Returns a changed copy of `logits`, which is [chunks, vocabulary]. Every one of the chunks samples."""
        logits = logits.to(torch.float32, copy=True)
        biased: list[int] = []
        avoided: list[int] = []  # indexes into the flattened logits
        for index, chunk in enumerate(chunks):
            if (processing := chunk.processing) is None:
                continue
            if processing.setup is not None:
                self._set_up(chunk, processing.setup, logits)
            if processing.is_biased:
                biased.append(index)
            avoided += (index * logits.shape[1] + token for token in processing.avoided if token < logits.shape[1])
        if biased:
            self._bias(logits, biased, [chunks[index].row for index in biased])
        if penalised := _penalised(chunks):
            self._penalise(logits, list(penalised), [chunks[index].row for index in penalised], penalised.values())
        if avoided:
            logits.view(-1).index_fill_(0, upload(avoided, torch.int64, logits), _AVOIDED)
        return logits

    def count(self, tokens: Tensor, chunks: Sequence[Chunk], uncommitted_rows: Container[int]) -> None:
        """Adds the committed tokens to their rows' penalty counts. `tokens` is [chunks]."""
        kept = [index for index in _penalised(chunks) if chunks[index].row not in uncommitted_rows]
        if kept:
            assert self._seen is not None
            rows = upload([chunks[index].row for index in kept], torch.int64, tokens)
            self._seen[rows, tokens[upload(kept, torch.int64, tokens)]] += 2

    def _set_up(self, chunk: Chunk, setup: RowSetup, logits: Tensor) -> None:
        assert chunk.sampling is not None
        self._biases[chunk.row] = (
            upload(list(setup.logit_bias), torch.int64, logits),
            upload(list(setup.logit_bias.values()), torch.float32, logits),
        )
        if chunk.sampling.is_penalised:
            if self._seen is None:
                self._seen = logits.new_empty(self._num_rows, logits.shape[1], dtype=torch.int32)
            seen, output = self._seen[chunk.row].zero_(), upload(setup.output, torch.int64, logits)
            seen.index_fill_(0, upload(setup.prompt, torch.int64, logits), 1)
            seen.index_add_(0, output, torch.full_like(output, 2, dtype=torch.int32))

    def _bias(self, logits: Tensor, indexes: list[int], rows: list[int]) -> None:
        tokens, amounts = zip(*(self._biases[row] for row in rows), strict=True)
        starts = upload([index * logits.shape[1] for index in indexes], torch.int64, logits)
        sizes, flat = upload([len(each) for each in tokens], torch.int64, logits), torch.cat(tokens)
        logits.view(-1).index_add_(0, flat + starts.repeat_interleave(sizes, output_size=len(flat)), torch.cat(amounts))

    def _penalise(self, logits: Tensor, indexes: list[int], rows: list[int], params: Iterable[Sampling]) -> None:
        assert self._seen is not None
        index, seen = upload(indexes, torch.int64, logits), self._seen[upload(rows, torch.int64, logits)]
        amounts = [each for p in params for each in (p.repetition_penalty, p.presence_penalty, p.frequency_penalty)]
        repetition, presence, frequency = upload(amounts, torch.float32, logits).view(-1, 3).split(1, dim=1)
        scores = logits[index]
        scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        logits[index] = scores - presence * (seen > 1) - frequency * (seen >> 1)


def apply_masks(logits: Tensor, chunks: Sequence[Chunk], masks: Mapping[int, bytes]) -> None:
    """Masks `logits` in place. `masks` is keyed by row, and is copied to the device as packed bits."""
    if not (indexes := [index for index, chunk in enumerate(chunks) if chunk.row in masks]):
        return
    packed = torch.empty(len(indexes), -(-logits.shape[1] // 8), dtype=torch.uint8, pin_memory=logits.is_cuda)
    for target, index in zip(packed.numpy(), indexes, strict=True):
        target[:] = np.frombuffer(masks[chunks[index].row], np.uint8, count=len(target))
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    allowed = (packed.to(logits.device, non_blocking=True).unsqueeze(2) >> shifts) & 1
    masked = upload(indexes, torch.int64, logits)
    logits[masked] = logits[masked].masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _penalised(chunks: Sequence[Chunk]) -> dict[int, Sampling]:
    return {
        index: chunk.sampling
        for index, chunk in enumerate(chunks)
        if chunk.processing is not None and chunk.sampling is not None and chunk.sampling.is_penalised
    }
