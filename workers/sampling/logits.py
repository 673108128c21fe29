"""Changes logits before a token is drawn: bias, penalties, tokens to avoid, and a grammar's mask, in that order.

The penalty counts live on the device and are updated as each token is drawn, so the next step can be issued before the
host knows that token. A row's counts are rebuilt from the request's tokens whenever a chunk has a `RowSetup`. Only
the scheduler knows how much of a draft was accepted, so it names those tokens in the row's next chunk.
"""

from collections.abc import Container, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from spillover.kernels.upload import upload
from spillover.workers.messages import Sampling
from spillover.workers.plans import Chunk, RowSetup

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
            if processing.uncounted:
                self._add_counts(chunk.row, upload(processing.uncounted, logits.device, torch.int64))
            if processing.is_biased:
                biased.append(index)
            avoided += (index * logits.shape[1] + token for token in processing.avoided if token < logits.shape[1])
        if biased:
            self._bias(logits, biased, [chunks[index].row for index in biased])
        if penalised := _penalised(chunks):
            self._penalise(logits, penalised, [chunks[index] for index in penalised])
        if avoided:
            logits.view(-1).index_fill_(0, upload(avoided, logits.device, torch.int64), _AVOIDED)
        return logits

    def count(self, tokens: Tensor, chunks: Sequence[Chunk], missed_mask: Container[int]) -> None:
        """Adds each row's first token to its penalty counts, unless its mask came late. `tokens` is [chunks]."""
        kept = [i for i in _penalised(chunks) if i not in missed_mask and not _drafted_before(chunks[i])]
        if kept:
            assert self._seen is not None
            rows = upload([chunks[index].row for index in kept], tokens.device, torch.int64)
            self._seen[rows, tokens[upload(kept, tokens.device, torch.int64)]] += 2

    def _set_up(self, chunk: Chunk, setup: RowSetup, logits: Tensor) -> None:
        assert chunk.sampling is not None
        self._biases[chunk.row] = (
            upload(list(setup.logit_bias), logits.device, torch.int64),
            upload(list(setup.logit_bias.values()), logits.device, torch.float32),
        )
        if chunk.sampling.is_penalised:
            if self._seen is None:
                self._seen = logits.new_empty(self._num_rows, logits.shape[1], dtype=torch.int32)
            self._seen[chunk.row].zero_().index_fill_(0, upload(setup.prompt, logits.device, torch.int64), 1)
            self._add_counts(chunk.row, upload(setup.output, logits.device, torch.int64))

    def _add_counts(self, row: int, tokens: Tensor) -> None:
        assert self._seen is not None
        _add_twos(self._seen[row], tokens)

    def _bias(self, logits: Tensor, indexes: list[int], rows: list[int]) -> None:
        tokens, amounts = zip(*(self._biases[row] for row in rows), strict=True)
        starts = upload([index * logits.shape[1] for index in indexes], logits.device, torch.int64)
        sizes, flat = upload([len(each) for each in tokens], logits.device, torch.int64), torch.cat(tokens)
        logits.view(-1).index_add_(0, flat + starts.repeat_interleave(sizes, output_size=len(flat)), torch.cat(amounts))

    def _penalise(self, logits: Tensor, penalised: Mapping[int, Sampling], chunks: Sequence[Chunk]) -> None:
        """`penalised` is keyed by the index in `logits` of each of `chunks`."""
        assert self._seen is not None
        index, params = upload(list(penalised), logits.device, torch.int64), penalised.values()
        seen = self._seen.index_select(0, upload([chunk.row for chunk in chunks], logits.device, torch.int64))
        if drafted := [i * seen.shape[1] + t for i, chunk in enumerate(chunks) for t in _drafted_before(chunk)]:
            _add_twos(seen.view(-1), upload(drafted, logits.device, torch.int64))
        amounts = [each for p in params for each in (p.repetition_penalty, p.presence_penalty, p.frequency_penalty)]
        penalties = upload(amounts, logits.device, torch.float32).view(-1, 3)
        # Few tokens have been seen, so a CPU finds them and changes only those. A GPU changes whole rows, because
        # finding them would make the host wait for the stream.
        if not logits.is_cpu:
            logits[index] = _with_penalties(logits[index], seen, penalties.unsqueeze(1))
        else:
            rows, tokens = map(torch.from_numpy, np.divmod(np.flatnonzero(seen.numpy() > 0), seen.shape[1]))
            places = index[rows], tokens
            logits[places] = _with_penalties(logits[places], seen[rows, tokens], penalties[rows])


def apply_masks(logits: Tensor, chunks: Sequence[Chunk], masks: Mapping[int, list[bytes]]) -> set[int]:
    """Masks `logits` in place, from `masks` by row. Returns the indexes of the chunks whose masks did not come."""
    depths = {index: len(_drafted_before(chunk)) for index, chunk in enumerate(chunks) if chunk.is_masked}
    found = {i: masks[chunks[i].row][depth] for i, depth in depths.items() if depth < len(masks.get(chunks[i].row, ()))}
    if not logits.is_cuda:  # One row's temporaries stay in the CPU's cache.
        for index, mask in found.items():
            _mask(logits, {index: mask})
    elif found:
        _mask(logits, found)
    return depths.keys() - found.keys()


def _mask(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """`masks` is keyed by the index in `logits`, and is copied to the device as packed bits."""
    packed = torch.empty(len(masks), -(-logits.shape[1] // 8), dtype=torch.uint8, pin_memory=logits.is_cuda)
    for target, bits in zip(packed.numpy(), masks.values(), strict=True):
        target[:] = np.frombuffer(bits, np.uint8, count=len(target))
    limits = _limits_by_byte(logits.device).index_select(0, packed.to(logits.device, non_blocking=True).flatten().int())
    limits = limits.view(len(masks), -1)[:, : logits.shape[1]]
    masked = upload(list(masks), logits.device, torch.int64)
    logits.index_copy_(0, masked, logits.index_select(0, masked).clamp_(max=limits))


@cache
def _limits_by_byte(device: torch.device) -> Tensor:
    """[256, 8]: inf for each bit that is set, and otherwise -inf. A clamp to these has no branch to mispredict."""
    bits = torch.arange(256, device=device).unsqueeze(1) >> torch.arange(8, device=device)
    return torch.where(bits % 2 == 1, torch.inf, -torch.inf)


def _with_penalties(scores: Tensor, seen: Tensor, penalties: Tensor) -> Tensor:
    repetition, presence, frequency = penalties.unbind(-1)
    scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - presence * (seen > 1) - frequency * (seen >> 1)


def _add_twos(counts: Tensor, indexes: Tensor) -> None:
    counts.index_add_(0, indexes, torch.full_like(indexes, 2, dtype=torch.int32))


def _drafted_before(chunk: Chunk) -> list[int]:
    return [] if chunk.processing is None else chunk.processing.after


def _penalised(chunks: Sequence[Chunk]) -> dict[int, Sampling]:
    return {
        index: chunk.sampling
        for index, chunk in enumerate(chunks)
        if chunk.processing is not None and chunk.sampling is not None and chunk.sampling.is_penalised
    }
