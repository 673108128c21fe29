"""The input embedding and the LM head, and the check of the copies of them that an adapter may bring."""

from collections.abc import Callable
from functools import partial

import torch
from blake3 import blake3
from torch import Tensor

from spillover.kernels.quantized import Weight
from spillover.kernels.types import Lookup
from spillover.workers.adapters.layers import BaseWeight, Target
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.models.layers.basic import Shard

_ROWS_COMPARED = 4096  # at once, of an embedding
_COLUMNS_COMPARED = 128  # at once, of an LM head


class VocabEmbedding:
    """The input embedding and the LM head, both sharded over the vocabulary."""

    def __init__(self, shard: Shard, input_layer: str, output_layer: str) -> None:
        architecture, kernels = shard.architecture, shard.kernels
        self._group = shard.group
        self._kernels = kernels
        self._vocab_size = architecture.vocab_size
        self._scale = torch.tensor(architecture.embedding_scale, dtype=kernels.dtype).item()  # rounded, as in training
        self._soft_cap = architecture.logit_soft_cap
        self._part = shard.group.part(architecture.vocab_size)
        shape = (architecture.vocab_size, architecture.hidden_size)
        table, head = _read_tables(shard, input_layer, output_layer, shape, self._part)
        self._table, self._head = (
            kernels.tied_embedding(table) if head is table else (kernels.embedding(table), kernels.linear(head))
        )
        self._head_lora = shard.lora([Target(output_layer, shape, self._part)], shape[1], [len(head)])
        self._table_lora = shard.lora([Target(input_layer, (shape[1], shape[0]))], shape[0], [shape[1]], "embedding")
        round_as_head = partial(shard.matrices.convert, output_layer)
        is_table = self._is_table if isinstance(table, Tensor) else self._rounds_to(_digest(table), round_as_head)
        is_head = is_table
        if head is not table:
            is_head = self._is_head if isinstance(head, Tensor) else self._rounds_to(_digest(head), round_as_head)
        shard.adapters.base_weights[input_layer] = BaseWeight(shape, is_table)
        shard.adapters.base_weights[output_layer] = BaseWeight(shape, is_head)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._table_lora.add(look_up_sharded(self._table, tokens, self._part, self._group), tokens)
        return rows if self._scale == 1 else rows * self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._group.concatenate(self._head_lora.add(self._head(hidden), hidden), self._vocab_size)
        return self._kernels.soft_cap(logits, self._soft_cap) if self._soft_cap else logits

    def _rounds_to(self, digest: bytes, convert: Callable[[Tensor], Weight]) -> Callable[[Tensor], bool]:
        """An adapter's copy of a table that was quantised on load must quantise to the same."""
        return lambda saved: _digest(convert(saved[self._part])) == digest

    def _is_table(self, saved: Tensor) -> bool:
        ours = saved[self._part]
        tokens = torch.arange(len(ours), dtype=torch.int32, device=self._kernels.device)
        blocks = zip(ours.split(_ROWS_COMPARED), tokens.split(_ROWS_COMPARED), strict=True)
        return all(_is_copy(rows, self._table(some).cpu()) for rows, some in blocks)

    def _is_head(self, saved: Tensor) -> bool:
        """A backend may have repacked the head, but its product with a one-hot row is exactly one of its columns."""
        identity = torch.eye(saved.shape[1], dtype=self._kernels.dtype, device=self._kernels.device)
        blocks = zip(saved[self._part].split(_COLUMNS_COMPARED, dim=1), identity.split(_COLUMNS_COMPARED), strict=True)
        return all(_is_copy(columns, self._head(one_hot).T.cpu()) for columns, one_hot in blocks)


def look_up_sharded(table: Lookup, tokens: Tensor, part: slice, group: TPGroup) -> Tensor:
    """`table` has this rank's `part` of the vocabulary."""
    if group.size == 1:
        return table(tokens)
    rows = tokens - part.start
    ours = rows.clamp(0, part.stop - part.start - 1)
    # A token in another rank's shard is clamped to an edge row. Mask it, since multiplying by 0 would keep a NaN.
    return group.sum(table(ours).masked_fill((ours != rows).unsqueeze(1), 0))


def _read_tables(
    shard: Shard, input_layer: str, output_layer: str, shape: tuple[int, int], rows: slice
) -> tuple[Weight, Weight]:
    """Follows transformers on tied embeddings: if one is stored it serves as both, and if both are, both are used."""
    matrices = shard.matrices
    if not shard.architecture.tied_embeddings:
        return matrices.read(input_layer, shape, rows), matrices.read(output_layer, shape, rows)
    has_table, has_head = (matrices.has(f"{layer}.weight") for layer in (input_layer, output_layer))
    table = matrices.read(output_layer if has_head and not has_table else input_layer, shape, rows)
    if isinstance(table, Tensor):
        table = matrices.convert(output_layer, table)
    if has_table and has_head and _digest(head := matrices.read(output_layer, shape, rows)) != _digest(table):
        return table, head
    return table, table


def _digest(weight: Weight) -> bytes:
    hasher = blake3()
    for tensor in [weight] if isinstance(weight, Tensor) else weight.tensors:
        hasher.update(str(tensor.dtype).encode()).update(tensor.cpu().view(torch.uint8).numpy().data)
    return hasher.digest()


def _is_copy(saved: Tensor, ours: Tensor) -> bool:
    """The adapter may have been trained in another dtype, so one may be the other's rounding."""
    return torch.equal(saved, ours.to(saved.dtype)) or torch.equal(saved.to(ours.dtype), ours)
